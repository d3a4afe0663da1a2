"""One process's stretch of a driven run, from its start or resume to its end or pause."""

import logging
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ledger.background.outcomes import PendingOutcome
from ledger.driver import operations
from ledger.driver.agent import DriverConfig
from ledger.driver.decisions import Complete, Fail
from ledger.driver.executor import Executor, Job
from ledger.driver.model import NO_SHORTCUTS, Shortcuts
from ledger.driver.operations import CallWithVerdict, StartedTool
from ledger.driver.progress import WHOLE_DECISION, OpenStep, Progress
from ledger.driver.request_encoder import RequestEncoder
from ledger.driver.tool_agent import Conversation, ToolAgent
from ledger.driver.toolbox import CheckedCall, InvalidDecision
from ledger.errors import Halted, LedgerError, Superseded
from ledger.gate import operations as gate
from ledger.gate.call_results import RecordedError, ToolReturn
from ledger.gate.draft import Draft
from ledger.gate.handle import abandon_open_streams, writer_of
from ledger.gate.run import Run
from ledger.gate.scope import Scope, set_scope
from ledger.gate.writer import Undo
from ledger.log.json_value import JsonValue, to_json
from projections.durations import MILLISECOND, format_duration

T = TypeVar("T")

_TOOL_OUTCOME = "the outcome of a tool call"


class DriverLoop:
    """Asks the agent, asks the policy and runs the tools, step after step."""

    def __init__(
        self, config: DriverConfig, run: Run, progress: Progress, executor: Executor
    ) -> None:
        self._config, self._run, self._progress, self._executor = config, run, progress, executor
        self._writer = writer_of(run)
        # Our own agent is none of the application's code, so outcomes need no commit of their own
        # before it or after it. A subclass may do anything.
        self._shortcuts = NO_SHORTCUTS
        if type(config.agent) is ToolAgent:
            self._shortcuts = Shortcuts(self._carry, RequestEncoder())
            self._config = replace(config, agent=Conversation(config.agent.instructions))
        self._carried: PendingOutcome | None = None  # the latest that was left to the next commit
        # Writes that share the next commit, which comes before any tool or agent runs again.
        self._pending: list[Callable[[Draft], object]] = []
        # Those among them that record what a tool gave. They are kept if that commit fails.
        self._results: list[Callable[[Draft], None]] = []
        self.result: JsonValue | None = None
        self.detail: str | None = None

    def drive(self) -> None:
        """Return when the run has ended or paused. A halt may also raise `Halted`."""
        if self._writer.spans is not None:
            self._writer.spans.make_current()  # the context is the loop's own
        try:
            while self._writer.state.status == "running":
                step = self._progress.current
                if step is None or (step.is_decided and not step.unresolved):
                    step = self._next_step(step)
                set_scope(Scope(self._run, step.number))
                (self._advance if step.is_decided else self._decide)(step)
        finally:
            # No next commit will come, and what is pending may be a tool's result.
            if self._pending:
                rest = self._after_pending(lambda draft: None)
                with suppress(Halted, Superseded):
                    self._writer.report(rest, "its last step").wait_on_exit(sys.exception())
            elif self._carried is not None and not self._carried.written.done():
                self._carried.leave()

    def _carry(self, outcome: PendingOutcome) -> None:
        outcome.shares_next_commit, self._carried = True, outcome

    def _commit(self, operation: Callable[[Draft], T], undo: Undo[T] | None = None) -> T:
        results = self._results
        try:
            return self._writer.commit(self._after_pending(operation), undo=undo)
        except BaseException:  # also Ctrl-C, or an exit from a signal's handler
            for result in results:
                self._writer.report(result, _TOOL_OUTCOME).leave()
            raise

    def _after_pending(self, operation: Callable[[Draft], T]) -> Callable[[Draft], T]:
        pending, self._pending, self._results = self._pending, [], []

        def all_of_it(draft: Draft) -> T:
            for write in pending:
                write(draft)
            return operation(draft)

        return all_of_it

    def _next_step(self, last: OpenStep | None) -> OpenStep:
        if self._carried is not None and not self._carried.written.done():
            self._carried.wait()  # a reply that started no tool: the next request is sized by it
        if last is not None:
            self._pending.append(partial(gate.finish_step, step=last.number))
            self._progress.steps.append(last.closed())
        step = OpenStep(self._writer.state.steps + 1)

        def start(draft: Draft) -> None:
            draft.after_commit.append(partial(setattr, step, "number", gate.start_step(draft)))

        if self._shortcuts.carry:  # our agent's first act is to have its model call admitted
            about = _TOOL_OUTCOME if self._results else "the start of a step"
            self._carry(self._writer.report(self._after_pending(start), about))
        else:
            self._commit(start)
        self._progress.current = step
        return step

    def _decide(self, step: OpenStep) -> None:
        try:
            decision, step.message = self._config.decide(
                self._executor, self._run, self._progress, self._shortcuts
            )
        except InvalidDecision as error:
            self._invalid(step, WHOLE_DECISION, error)
            return
        except LedgerError:
            raise  # no fault of the agent's, so the run stays open for a resume
        except Exception as error:
            if not isinstance(error, Halted):
                logging.getLogger("haltledger").exception("the agent of %s raised", self._run.id)
            self._end(RecordedError.of(error))
            return
        if isinstance(decision, Complete):
            self.result = to_json(decision.result)
            self._end(None)
        elif isinstance(decision, Fail):
            self._end(RecordedError.of(decision.reason), "goal_failed")
        else:
            step.calls = decision
            self._pending.append(partial(operations.record_decision, step=step))

    def _end(self, error: RecordedError | None, reason: str = "agent_error") -> None:
        abandon_open_streams(self._run)
        end = partial(gate.end_run, error=error, result=self.result, reason=reason)
        self._writer.report(self._after_pending(end), "its end").wait()
        self.detail = error and error.text.value()

    def _invalid(self, step: OpenStep, index: int, error: InvalidDecision) -> None:
        place = None if index == WHOLE_DECISION else index
        self._pending.append(lambda d: operations.record_invalid(d, step.number, place, str(error)))
        step.observe(index, "invalid_decision", str(error))

    def _advance(self, step: OpenStep) -> None:
        """Run, side by side, the step's next calls up to the first that needs a person."""
        batch: list[CallWithVerdict] = []
        for index in step.unresolved:
            in_doubt, _ = step.in_doubt.get(index, (None, None))
            if in_doubt and not self._writer.state.approval_state.has_grant(index):
                if not batch:
                    self._pause(partial(operations.request_second_try, in_doubt=in_doubt))
                break
            if not self._config.judges_alone(step.calls[index]):
                self._writer.write_outcomes()
                if self._writer.state.ended:
                    return
            try:
                call = self._check(step, index)
            except InvalidDecision as error:
                self._invalid(step, index, error)
                continue
            checked = CallWithVerdict(
                index, call, self._config.judge(self._executor, call, self._progress)
            )
            if checked.verdict.decision == "abort":
                self._commit(partial(operations.record_verdict, step=step.number, checked=checked))
                return
            if operations.needs_a_person(self._writer, checked):
                if not batch:
                    self._pause(
                        partial(
                            operations.request_approval,
                            step=step.number,
                            checked=checked,
                            in_doubt=in_doubt,
                            prices_micros=self._writer.context.tool_prices_micros,
                        )
                    )
                break
            batch.append(checked)
        if batch:
            started = self._commit(
                partial(
                    operations.start_tools,
                    step=step.number,
                    batch=batch,
                    prices_micros=self._writer.context.tool_prices_micros,
                ),
                operations.never_ran,
            )
            for checked in batch:
                if checked.verdict.decision == "deny":
                    step.observe(checked.place, "policy_denied", checked.verdict.reason)
            self._run_tools(step, started)

    def _check(self, step: OpenStep, index: int) -> CheckedCall:
        toolbox, call = self._config.toolbox, step.calls[index]
        if index in step.edited:
            return toolbox.check_as_edited(call.tool, step.edited[index])
        return toolbox.check_as_approved(call, step.asked.get(index))

    def _pause(self, request: Callable[[Draft], None]) -> None:
        abandon_open_streams(self._run)
        self._commit(request)

    def _run_tools(self, step: OpenStep, tools: list[StartedTool]) -> None:
        running = {
            self._executor.start(partial(self._run_tool, tool)): (
                tool,
                time.monotonic() + tool.timeout.total_seconds(),
            )
            for tool in tools
        }
        try:
            while running:
                self._executor.wait(
                    running, min(due for _, due in running.values()) - time.monotonic()
                )
                for job, (tool, due) in list(running.items()):
                    if job.done() or time.monotonic() >= due:
                        del running[job]
                        self._take_result(step, tool, job)
                if step.unresolved:
                    self._commit(lambda draft: None)
        finally:
            for job, (tool, _) in running.items():
                self._record_when_done(tool, job)

    def _run_tool(self, tool: StartedTool) -> object:
        if self._writer.spans is not None:
            self._writer.spans.make_current(("tool", tool.number))
        return tool.checked.call.run()

    def _take_result(self, step: OpenStep, tool: StartedTool, job: Job) -> None:
        if job.done():
            returned = _outcome_of(job)
            self._results.append(partial(self._finish, tool=tool, returned=returned))
            self._pending.append(self._results[-1])
        else:
            job.ask_to_stop()
            limit = format_duration(tool.timeout // MILLISECOND)
            error = TimeoutError(f"no result within {limit}; the tool may still take effect")
            returned = ToolReturn.failure(error)
            arguments = tool.checked.call.arguments
            try:
                self._commit(
                    lambda draft: gate.finish_tool(
                        draft, tool.number, arguments, returned, overdue=True
                    )
                )
            finally:
                self._record_when_done(tool, job)
        step.observe(tool.checked.place, returned.outcome, returned.result.value())

    def _finish(self, draft: Draft, tool: StartedTool, returned: ToolReturn) -> None:
        arguments = tool.checked.call.arguments
        self._writer.tools.finish(draft, tool.number, arguments, returned)

    def _record_when_done(self, tool: StartedTool, job: Job) -> None:
        def record(job: Future[Any]) -> None:
            if isinstance(job.exception(), Exception | None):  # not a mere cancellation
                returned = _outcome_of(job)
                operation = partial(self._finish, tool=tool, returned=returned)
                self._writer.report(operation, _TOOL_OUTCOME).leave()

        job.add_done_callback(record)


def _outcome_of(job: Future[Any]) -> ToolReturn:
    if (error := job.exception()) is not None:
        return ToolReturn.failure(error)
    return ToolReturn.success(job.result())
