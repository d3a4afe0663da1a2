"""A run, and the steps inside it."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from types import FrameType

from ledger.background.outcomes import PendingOutcome
from ledger.context import LedgerContext
from ledger.errors import Halted, LedgerError
from ledger.gate import operations
from ledger.gate.blocks import Block
from ledger.gate.calls import ModelCall, PendingWrite, ToolCall
from ledger.gate.draft import Draft
from ledger.gate.handle import RunHandle, abandon_open_streams, writer_of
from ledger.gate.run_start import RunOptions, begin_run
from ledger.gate.scope import OpenBlock, Scope, callers_step, named_run
from ledger.gate.spawned_work import follow_spawned_work
from ledger.gate.turns import enter_turn
from ledger.gate.writer import RunWriter
from ledger.log.ids import new_owner, new_run_id
from ledger.log.json_value import JsonValue, to_json
from projections import amounts
from projections.amounts import Amounts
from projections.run_state import RunState


class _ScopeBlock(Block):
    """A block that puts the code inside it in a run or a step."""

    _scope: Scope

    def _entered(self, frame: FrameType) -> None:
        self._open_block = OpenBlock.entered_at(frame, self._scope)
        if self._open_block.frames:
            follow_spawned_work()

    def _leaving(self) -> None:
        self._open_block.leave()
        super()._leaving()


class Step(_ScopeBlock):
    """One turn of the agent's loop. Loops and failure streaks halt a run on entering a step."""

    def __init__(self, run: RunHandle) -> None:
        self._run = run

    def _open(self) -> None:
        self._number = writer_of(self._run).commit(
            operations.start_step, undo=lambda draft, step, _: operations.finish_step(draft, step)
        )
        self._scope = Scope(self._run, self._number)

    def _close(self, error: BaseException | None) -> PendingOutcome | None:
        operation = partial(operations.finish_step, step=self._number)
        return writer_of(self._run).report(operation, f"the end of step {self._number}")


class Run(_ScopeBlock, RunHandle):
    """One task of one agent. Use it as `with book.run(...) as run`, or with `async with`."""

    def __init__(self, context: LedgerContext, options: RunOptions) -> None:
        super().__init__(new_run_id())
        self._context, self._options = context, options
        self._owner = new_owner()
        self._scope = Scope(self)

    @property
    def spent(self) -> Amounts:
        """What it and its sub-runs have used. `cost_micros` is None if a call had no price."""
        return amounts.spent(*self._latest())

    @property
    def remaining(self) -> Amounts:
        """What its own limits leave for a new request, each None where there is no limit."""
        return amounts.remaining(*self._latest())

    def _latest(self) -> tuple[RunState, datetime]:
        writer = writer_of(self)
        # Sub-runs and operators write too. With the ledger away or closed, the last seen must do.
        with suppress(LedgerError):
            if not writer.is_behind:
                writer.catch_up()
        return writer.state, self._context.now()

    def step(self) -> Step:
        return Step(self)

    def model_call(
        self,
        model: str,
        request: object,
        *,
        max_output_tokens: int | None = None,
        input_tokens: int | None = None,
    ) -> ModelCall:
        """One attempt. Without `input_tokens`, a third of the request's JSON bytes are held."""
        return ModelCall(named_run(self), model, request, max_output_tokens, input_tokens)

    def tool_call(self, name: str, arguments: object = None) -> ToolCall:
        return ToolCall(self, name, arguments)

    def invalid_decision(self, detail: object) -> PendingWrite:
        """Record that the model asked for something unusable. It counts as a failure."""
        operation = partial(
            operations.invalid_decision, detail=to_json(detail), callers_step=callers_step(self)
        )
        return PendingWrite.of(
            writer_of(self).report(operation, "an invalid decision"), self._is_async
        )

    def _open(self) -> None:
        if self._options.key is None:
            writer = begin_run(self._context, self.id, self._owner, self._options)
        else:
            writer = enter_turn(self._context, self._owner, self._options)
            self.id = writer.run_id
        self._adopt(writer)

    def _adopt(self, writer: RunWriter) -> None:
        self._writer = writer
        self._context.heartbeat.add(self.id, self._owner)
        # A run that was dropped without leaving its block must not look alive for ever.
        self._stop_renewing = weakref.finalize(self, _forget, self._context, self._owner)
        self._stop_renewing.atexit = False

    def _entered(self, frame: FrameType) -> None:
        super()._entered(frame)
        if self._writer is not None and self._writer.spans is not None:
            self._make_current(frame, self._writer.spans, ("run", 0))
        if self._open_block.frames and self._playback is None:
            hang_up = operations.end_on_exit(GeneratorExit())
            report = partial(writer_of(self).report, hang_up, "its end")
            self._context.generator_runs.add(self._owner, writer_of(self), report)

    def _close(self, error: BaseException | None) -> PendingOutcome | None:
        abandon_open_streams(self)
        self._context.generator_runs.remove(self._owner)
        writer, end_run = writer_of(self), operations.end_on_exit(error)

        def end(draft: Draft) -> None:
            if error is None:
                writer.tools.pause_for_review(draft)
            end_run(draft)

        outcome = writer.report(end, "its end")
        outcome.ends_the_run = True
        outcome.written.add_done_callback(lambda _: self._stop_renewing())
        return outcome

    @contextmanager
    def _closing(self, error: BaseException | None) -> Iterator[None]:
        try:
            with super()._closing(error):
                yield
        except Halted as halted:
            # An interrupt or a task's cancellation is not ours to swallow, and a halt that is
            # already on its way out keeps its traceback.
            on_its_way = isinstance(error, Halted) and error.run_id == self.id
            if isinstance(error, Exception | None) and not on_its_way:
                raise halted from error


def begin_driven(run: Run, goal: JsonValue) -> None:
    """Begin a run without entering its block: a driver ends it, or leaves it to be resumed."""
    run._options = run._options._replace(goal=goal)  # noqa: SLF001
    run._open()  # noqa: SLF001


def claimed_run(writer: RunWriter) -> Run:
    """The run of a writer that has just been claimed."""
    run = Run(writer.context, RunOptions(writer.state.started.name, writer.state.limits))
    run.id, run._owner = writer.run_id, writer.owner or ""  # noqa: SLF001
    run._adopt(writer)  # noqa: SLF001
    return run


def _forget(context: LedgerContext, owner: str) -> None:
    context.heartbeat.remove(owner)
    context.generator_runs.remove(owner)
