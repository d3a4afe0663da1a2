"""The blocks around one model call and one tool call."""

from abc import abstractmethod
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from ledger.errors import LedgerError
from ledger.gate import moves
from ledger.gate.background import on_event_loop
from ledger.gate.blocks import Block, checked_name
from ledger.gate.draft import Draft
from ledger.gate.moves import Answer, Failure, Fault
from ledger.gate.outcomes import PendingOutcome
from ledger.gate.scope import callers_step
from ledger.log.snapshots import Snapshot, snapshot
from ledger.prices import Bill, Order
from projections.charging import outcome_of_status
from projections.events import ToolOutcome
from projections.money import Usage
from projections.requests import ModelRequest

if TYPE_CHECKING:
    from ledger.gate.run import Run


class Receipt:
    """In an async block, await this to have the outcome durable before the block ends."""

    def __init__(self, outcome: PendingOutcome | None = None) -> None:
        self._outcome = outcome

    @classmethod
    def of(cls, outcome: PendingOutcome, is_async: bool) -> "Receipt":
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
    timeout: float | None
    """The seconds that the run's time limits leave for this call, or None."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._step = callers_step(run)
        self._number: int | None = None
        self._outcome: PendingOutcome | None = None

    @abstractmethod
    def _unreported(self, error: BaseException | None) -> PendingOutcome:
        """The outcome of a block that is left without one."""

    def _report(
        self, plan: Callable[[Draft], None], about: str | Callable[[], str]
    ) -> PendingOutcome:
        if self._number is None:
            raise LedgerError("this call has not begun; record its outcome inside its `with` block")
        if self._outcome is not None:
            raise LedgerError(
                "this call already has its outcome; open a new block for each attempt"
            )
        self._outcome = self._run._journal.report(plan, about)
        return self._outcome

    def _close(self, error: BaseException | None) -> PendingOutcome | None:
        if self._outcome is None:
            return self._unreported(error)
        return self._outcome if self._is_async else None


class ModelCall(_Call):
    """One attempt at a model call. Its worst case is held from entry until its outcome."""

    max_output_tokens: int | None
    """The cap to send the request with: the caller's own, set or lowered by the limits."""

    _ticket: moves.Ticket

    def __init__(
        self,
        run: "Run",
        model: str,
        request: object,
        max_output_tokens: int | None,
        input_tokens: int | None,
    ) -> None:
        super().__init__(run)
        for name, count in ("max_output_tokens", max_output_tokens), ("input_tokens", input_tokens):
            if count is not None and (type(count) is not int or count < 0):
                raise ValueError(f"{name} is {count!r}; give a whole number of 0 or more, or None")
        self._order = Order(checked_name("the model", model))
        self._request, self._cap, self._input_tokens = request, max_output_tokens, input_tokens

    def record(self, reply: object, usage: Usage | None = None) -> Receipt:
        """Record the answer. Without `usage`, the call is charged its projection."""
        if not isinstance(usage, Usage | None):
            raise TypeError(f"usage is a {type(usage).__name__}; give Usage(input=..., output=...)")
        return Receipt.of(self._answer(snapshot(reply), usage), self._is_async)

    def failed(self, error: object) -> Receipt:
        """Record a refusal, which costs nothing. An SDK's error for a 502 or 504 is ambiguous."""
        status = getattr(error, "status_code", None)
        failure = Failure("refused", Fault.of(error))
        if isinstance(status, int) and 100 <= status <= 599:
            failure = failure._replace(outcome=outcome_of_status(status), status=int(status))
        return Receipt.of(self._failure(failure), self._is_async)

    def _open(self) -> None:
        journal = self._run._journal
        body = journal.splitter.take_apart(self._request)
        input_tokens, method = self._input_tokens, "given"
        if input_tokens is None:
            input_tokens, method = body.size_bytes // 3 + 1, "bytes/3"
        request = ModelRequest(
            model=self._order.model,
            input_tokens=input_tokens,
            input_method=method,
            output_cap=self._cap,
            rates=journal.house.prices.held(self._order, input_tokens, journal.house.now()),
        )
        self._ticket = journal.commit(
            lambda draft: moves.dispatch(draft, request, body, self._step), undo=moves.never_sent
        )
        self._number, _, self.max_output_tokens, self.timeout = self._ticket

    def _unreported(self, error: BaseException | None) -> PendingOutcome:
        if error is not None:
            return self._failure(Failure("ambiguous", Fault.of(error)))
        return self._answer(snapshot(None), None)

    def _answer(self, reply: Snapshot, usage: Usage | None) -> PendingOutcome:
        journal = self._run._journal

        def priced() -> Answer:
            rates = journal.house.prices.billed(self._order, Bill(usage), self._ticket.at)
            return Answer(reply, usage, rates)

        return self._report(
            lambda draft: moves.answer(draft, self._ticket.call, priced()),
            lambda: moves.describe_answer(journal.state, self._ticket.call, priced()),
        )

    def _failure(self, failure: Failure) -> PendingOutcome:
        return self._report(
            lambda draft: moves.fail(draft, self._ticket.call, failure),
            f"the failure of model call {self._number}",
        )


class ToolCall(_Call):
    """One tool call. It is checked on entry, and its outcome is an observation."""

    def __init__(self, run: "Run", name: str, arguments: object) -> None:
        super().__init__(run)
        self._name, self._arguments = checked_name("the tool's name", name), snapshot(arguments)

    def record(self, result: object) -> Receipt:
        """Record that the tool succeeded."""
        return Receipt.of(
            self._finish("tool_result", Fault(None, snapshot(result))), self._is_async
        )

    def failed(self, error: object) -> Receipt:
        """Record that the tool failed."""
        return Receipt.of(self._finish("tool_error", Fault.of(error)), self._is_async)

    def _open(self) -> None:
        def plan(draft: Draft) -> tuple[int, float | None]:
            call = self._run._tools.start(draft, self._name, self._arguments, self._step)
            return call, moves.seconds_left(draft)

        def undo(draft: Draft, admitted: tuple[int, float | None], error: BaseException) -> None:
            moves.never_ran(draft, admitted[0], self._arguments, error)

        self._number, self.timeout = self._run._journal.commit(plan, undo=undo)

    def _unreported(self, error: BaseException | None) -> PendingOutcome:
        if error is None:
            return self._finish("tool_result", Fault(None, snapshot(None)))
        return self._finish("tool_error", Fault.of(error))

    def _finish(self, kind: ToolOutcome, what: Fault) -> PendingOutcome:
        call, run, arguments = self._number or 0, self._run, self._arguments
        return self._report(
            lambda draft: run._tools.finish(draft, call, arguments, kind, what.text, what.type),
            f"the {kind} of tool call {call} to {self._name!r}",
        )
