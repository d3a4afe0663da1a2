"""The blocks for one model call and one tool call."""

from abc import abstractmethod
from collections.abc import Callable, Generator
from types import FrameType
from typing import Any, Literal

from ledger.background.outcomes import PendingOutcome
from ledger.background.threads import on_event_loop
from ledger.errors import LedgerError
from ledger.frameworks.signals import signal_of
from ledger.frameworks.tools import running_call_id
from ledger.gate import operations
from ledger.gate.blocks import Block, checked_name
from ledger.gate.call_results import ModelFailure, ModelReply, RecordedError, ToolReturn
from ledger.gate.draft import Draft
from ledger.gate.handle import RunHandle, writer_of
from ledger.gate.paid_tools import Amount, micros_of
from ledger.gate.scope import callers_step
from ledger.log.json_value import JsonValue, to_json
from ledger.prices import BilledUsage, PriceQuery
from ledger.providers.token_estimate import ROUGH_METHOD, rough_tokens
from projections.charges import outcome_of_status
from projections.money import Usage, format_dollars
from projections.requests import ModelRequest


class PendingWrite:
    """In an async block, await this to have the outcome durable before the block ends."""

    def __init__(self, outcome: PendingOutcome | None = None) -> None:
        self._outcome = outcome

    @classmethod
    def of(cls, outcome: PendingOutcome, is_async: bool) -> "PendingWrite":
        """Write the outcome: at once, or from a thread where waiting would block an event loop."""
        if is_async and on_event_loop():
            outcome.start()
            return cls(outcome)
        outcome.wait()
        return cls()

    def __await__(self) -> Generator[Any, None, None]:
        if self._outcome is not None:
            yield from self._outcome.wait_async().__await__()


class _Call(Block):
    """What model calls and tool calls share: admitted on entry, with exactly one outcome."""

    timeout: float | None
    """The seconds that the run's time limits leave for this call, or None."""

    _kind: Literal["model", "tool"]

    def __init__(self, run: RunHandle) -> None:
        self._run = run
        self._step = callers_step(run)
        self._number: int | None = None
        self._outcome: PendingOutcome | None = None

    @abstractmethod
    def _unreported(self, error: BaseException | None) -> PendingOutcome:
        """The outcome of a block that is left without one."""

    def _entered(self, frame: FrameType) -> None:
        if (spans := writer_of(self._run).spans) is not None:
            self._make_current(frame, spans, (self._kind, self._number or 0))

    def _report(
        self, operation: Callable[[Draft], object], about: str | Callable[[], str]
    ) -> PendingOutcome:
        if self._number is None:
            raise LedgerError("this call has not begun; record its outcome inside its `with` block")
        if self._outcome is not None:
            raise LedgerError(
                "this call already has its outcome; open a new block for each attempt"
            )
        self._outcome = writer_of(self._run).report(operation, about)
        return self._outcome

    def _close(self, error: BaseException | None) -> PendingOutcome | None:
        if self._outcome is None:
            return self._unreported(error)
        return self._outcome if self._is_async else None


class ModelCall(_Call):
    """One attempt at a model call. Its worst case is held from entry until its outcome."""

    max_output_tokens: int | None
    """The cap to send the request with: the caller's own, set or lowered by the limits."""

    _kind = "model"
    _admitted: operations.AdmittedCall

    def __init__(
        self,
        run: RunHandle,
        model: str,
        request: object,
        max_output_tokens: int | None,
        input_tokens: int | None,
    ) -> None:
        super().__init__(run)
        for name, count in ("max_output_tokens", max_output_tokens), ("input_tokens", input_tokens):
            if count is not None and (type(count) is not int or count < 0):
                raise ValueError(f"{name} is {count!r}; give a whole number of 0 or more, or None")
        self._price_query = PriceQuery(checked_name("the model", model))
        self._request, self._cap, self._input_tokens = request, max_output_tokens, input_tokens

    def record(self, reply: object, usage: Usage | None = None) -> PendingWrite:
        """Record the answer. Without `usage`, the call is charged its projection."""
        if not isinstance(usage, Usage | None):
            raise TypeError(f"usage is a {type(usage).__name__}; give Usage(input=..., output=...)")
        return PendingWrite.of(self._answer(to_json(reply), usage), self._is_async)

    def failed(self, error: object) -> PendingWrite:
        """Record a refusal, which costs nothing. An SDK's error for a 502 or 504 is ambiguous."""
        status = getattr(error, "status_code", None)
        failure = ModelFailure("refused", RecordedError.of(error))
        if isinstance(status, int) and 100 <= status <= 599:
            failure = failure._replace(
                outcome=outcome_of_status(status, writer_of(self._run).state.started.rules),
                status=int(status),
            )
        return PendingWrite.of(self._failure(failure), self._is_async)

    def _open(self) -> None:
        writer = writer_of(self._run)
        body = writer.splitter.take_apart(self._request)
        input_tokens, method = self._input_tokens, "given"
        if input_tokens is None:
            input_tokens, method = rough_tokens(body.size_bytes), ROUGH_METHOD
        request = ModelRequest(
            model=self._price_query.model,
            input_tokens=input_tokens,
            input_method=method,
            output_cap=self._cap,
            rates=writer.context.prices.held(self._price_query, input_tokens, writer.context.now()),
        )
        provider = writer.context.prices.provider_of(self._price_query)
        self._admitted = writer.commit(
            lambda draft: operations.dispatch(draft, request, body, self._step, provider=provider),
            undo=operations.never_sent,
        )
        self._number, _, self.max_output_tokens, self.timeout = self._admitted

    def _unreported(self, error: BaseException | None) -> PendingOutcome:
        if error is not None:
            return self._failure(ModelFailure("ambiguous", RecordedError.of(error)))
        return self._answer(to_json(None), None)

    def _answer(self, reply: JsonValue, usage: Usage | None) -> PendingOutcome:
        writer = writer_of(self._run)

        def priced() -> ModelReply:
            rates = writer.context.prices.billed(
                self._price_query, BilledUsage(usage), self._admitted.at
            )
            return ModelReply(reply, usage, rates)

        return self._report(
            lambda draft: operations.record_reply(draft, self._admitted.call, priced()),
            lambda: operations.describe_reply(writer.state, self._admitted.call, priced()),
        )

    def _failure(self, failure: ModelFailure) -> PendingOutcome:
        return self._report(
            lambda draft: operations.record_failure(draft, self._admitted.call, failure),
            f"the failure of model call {self._number}",
        )


class ToolCall(_Call):
    """One tool call. It is checked on entry, and its outcome is an observation."""

    _kind = "tool"

    def __init__(self, run: RunHandle, name: str, arguments: object) -> None:
        super().__init__(run)
        self._name, self._arguments = checked_name("the tool's name", name), to_json(arguments)
        self._call_id = running_call_id()

    def record(self, result: object, *, cost: Amount | None = None) -> PendingWrite:
        """Record that the tool succeeded. `cost`, in dollars, is charged in place of its price."""
        return self._finish_at_cost(ToolReturn.success(result), cost)

    def failed(self, error: object, *, cost: Amount | None = None) -> PendingWrite:
        """Record that the tool failed. Without `cost`, it is still charged its price."""
        return self._finish_at_cost(ToolReturn.failure(error), cost)

    def _finish_at_cost(self, returned: ToolReturn, cost: Amount | None) -> PendingWrite:
        if cost is not None:
            returned = returned._replace(stated_micros=micros_of("cost", cost))
        return PendingWrite.of(self._finish(returned), self._is_async)

    def _open(self) -> None:
        def operation(draft: Draft) -> tuple[int, float | None]:
            return self._start(draft), operations.seconds_left(draft)

        def undo(draft: Draft, admitted: tuple[int, float | None], error: BaseException) -> None:
            operations.never_ran(draft, admitted[0], self._arguments, error)

        self._number, self.timeout = writer_of(self._run).commit(operation, undo=undo)

    def _start(self, draft: Draft) -> int:
        name, arguments, approval_state = self._name, self._arguments, draft.state.approval_state
        if approval_state.watches(name):
            draft.require_live()
            if approval_state.needs_grant(name, draft.content.digest(arguments.data)):
                raise LedgerError(
                    f"{name} needs a person's approval in run {draft.run_id}, so it did not run; "
                    "call it as a function with @book.tool"
                )
        return writer_of(self._run).tools.start(draft, name, arguments, self._step, self._call_id)

    def _unreported(self, error: BaseException | None) -> PendingOutcome:
        if error is None:
            return self._finish(ToolReturn.success(None))
        writer, signal = writer_of(self._run), signal_of(error)
        if signal is None or writer.state.started.rules < 2 or writer.state.started.is_driven:
            return self._finish(ToolReturn.failure(error))
        value = to_json(signal.value)
        if signal.means == "returned":
            return self._finish(ToolReturn("tool_result", value, signal.type))
        call, arguments = self._number or 0, self._arguments
        return self._report(
            lambda draft: writer.tools.pause(draft, call, arguments, signal._replace(value=value)),
            f"the pause of tool call {call} to {self._name!r}",
        )

    def _finish(self, returned: ToolReturn) -> PendingOutcome:
        call, run, arguments = self._number or 0, self._run, self._arguments
        stated = returned.stated_micros
        cost = "" if stated is None else f", which cost {format_dollars(stated)}"
        return self._report(
            lambda draft: writer_of(run).tools.finish(draft, call, arguments, returned),
            f"the {returned.outcome} of tool call {call} to {self._name!r}{cost}",
        )
