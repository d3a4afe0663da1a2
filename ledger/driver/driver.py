"""Start a driven run, or take one up again in any process."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, Protocol

from ledger.background.outcomes import GRACE_SECONDS
from ledger.context import HasContext, context_of
from ledger.driver.agent import Agent, DriverConfig
from ledger.driver.decisions import Outcome
from ledger.driver.executor import Executor
from ledger.driver.loop import DriverLoop
from ledger.driver.model import Model
from ledger.driver.policy import Policy, Proposal
from ledger.driver.progress import Progress, read_progress
from ledger.driver.toolbox import Toolbox
from ledger.errors import Halted, LedgerError, Superseded
from ledger.gate.handle import writer_of
from ledger.gate.ownership import claim
from ledger.gate.partial_results import PartialResults
from ledger.gate.run import Run, begin_driven, claimed_run
from ledger.gate.writer import RunWriter
from ledger.log.content import ContentReader
from ledger.log.deadline import within
from ledger.log.json_value import to_json
from ledger.log.leases import give_up_lease
from ledger.log.streams import read_events
from projections.limits import Limits


class SupportsRuns(HasContext, Protocol):
    """What a driver needs of a `Ledger`."""

    def run(
        self,
        name: str,
        limits: Limits | None = None,
        *,
        user: object = None,
        tags: Mapping[str, object] | None = None,
        route: str | None = None,
        parent: Run | str | None = None,
    ) -> Run: ...


class Driver:
    """Owns the loop: it asks `agent` for a decision, asks `policy`, and runs `tools`.

    Each of those can be plain or async. Threads and tasks can share one driver.
    """

    def __init__(
        self,
        book: SupportsRuns,
        agent: Agent,
        tools: Iterable[Callable[..., Any]] = (),
        *,
        policy: Policy | None = None,
        model: Model | None = None,
    ) -> None:
        if not callable(agent):
            raise TypeError(f"agent is a {type(agent).__name__}; give a function that takes a turn")
        if policy is not None and not callable(policy):
            raise TypeError(
                f"policy is a {type(policy).__name__}; give a function that takes a proposal"
            )
        if not isinstance(model, Model | None):
            raise TypeError(f'model is a {type(model).__name__}; give Model("NAME")')
        self._book = book
        self._config = DriverConfig(agent, Toolbox(tools), policy or Proposal.by_effect, model)

    def run(
        self,
        name: str,
        goal: object,
        limits: Limits | None = None,
        *,
        user: object = None,
        tags: Mapping[str, object] | None = None,
        route: str | None = None,
        parent: Run | str | None = None,
    ) -> Outcome:
        """Drive a new run until it ends or waits for a person. A halt is an outcome too."""
        return self._start(
            self._book.run(name, limits, user=user, tags=tags, route=route, parent=parent),
            goal,
            Executor(),
        )

    def resume(self, run_id: str) -> Outcome:
        """Go on after an approval or a crash. A run that cannot go on is left as it is."""
        return self._resume(run_id, Executor())

    async def arun(
        self,
        name: str,
        goal: object,
        limits: Limits | None = None,
        *,
        user: object = None,
        tags: Mapping[str, object] | None = None,
        route: str | None = None,
        parent: Run | str | None = None,
    ) -> Outcome:
        """`run`, for async code."""
        run = self._book.run(name, limits, user=user, tags=tags, route=route, parent=parent)
        return await _in_a_thread(partial(self._start, run, goal))

    async def aresume(self, run_id: str) -> Outcome:
        return await _in_a_thread(partial(self._resume, run_id))

    def _start(self, run: Run, goal: object, executor: Executor) -> Outcome:
        kept = to_json(goal)
        try:
            begin_driven(run, kept)
        except Halted:
            return _outcome(RunWriter.load(context_of(self._book, run.id), run.id))
        return self._drive(run, lambda: Progress(kept.value()), executor)

    def _resume(self, run_id: str, executor: Executor) -> Outcome:
        writer = RunWriter.load(context_of(self._book, run_id), run_id)
        if writer.state.started.is_imported:
            raise LedgerError(
                f"run {run_id} was imported, not started by a driver; start a new one"
            )
        if not writer.state.started.is_driven:
            raise LedgerError(
                f"run {run_id} was not started by a driver, so only its own code could go on with "
                "it; close what it left open with: haltledger recover"
            )
        content = ContentReader(writer.context.store, run_id)
        if writer.state.ended:
            return _outcome(writer)
        _progress_of(writer, content)  # refuses inexact content before anything is written
        with suppress(Halted):
            if claim(writer):
                run = claimed_run(writer)
                return self._drive(run, partial(_progress_of, writer, content), executor)
        return _outcome(writer)

    def _drive(self, run: Run, progress: Callable[[], Progress], executor: Executor) -> Outcome:
        writer, driver_loop = writer_of(run), None
        owner = writer.owner or ""
        try:
            driver_loop = DriverLoop(self._config, run, progress(), executor)
            with suppress(Halted, Superseded):
                copy_context().run(driver_loop.drive)
        finally:
            writer.context.heartbeat.remove(owner)
            if writer.state.status == "running":
                executor.stop()  # a model call on another thread must not go on retrying
                # Interrupted, but alive to say so: a resume need not wait for the lease.
                # A run with kept outcomes keeps its lease, so that they come before a resume.
                with suppress(LedgerError), within(GRACE_SECONDS):
                    writer.write_outcomes()
                    store = writer.context.store
                    store.execute([give_up_lease(store, run.id, owner)])
                if writer.spans is not None:
                    writer.spans.abandon()
        return _outcome(writer, driver_loop)


def config_of(driver: Driver) -> DriverConfig:
    """The application's code that a driver calls, for a replay to call again."""
    return driver._config  # noqa: SLF001


def _progress_of(writer: RunWriter, content: ContentReader) -> Progress:
    events = [event for _, event in read_events(writer.context.store, writer.run_id)]
    progress = read_progress(events, content)
    writer.tools.partial_results = PartialResults.from_log(
        events, lambda digest: to_json(content.read(digest).value)
    )
    return progress


def _outcome(writer: RunWriter, driver_loop: DriverLoop | None = None) -> Outcome:
    state, run_id = writer.state, writer.run_id
    finished, approval = state.finished, state.approval_state.approval
    if finished is None:
        detail = "another process has the run"
        if state.status == "waiting" and approval is not None:
            detail = f"{approval.requested.name} waits for a person; see: haltledger approvals"
        return Outcome(run_id, state.status, detail=detail)
    if isinstance(halt := writer.refusal(), Halted):
        return Outcome(run_id, state.status, finished.reason, detail=halt.detail, halt=halt)
    if driver_loop is not None and writer.owner == state.owner:
        result = driver_loop.result and driver_loop.result.value()
        return Outcome(run_id, state.status, finished.reason, result, driver_loop.detail)
    content = ContentReader(writer.context.store, run_id)
    result = finished.result and content.exact(finished.result, "the result").value()
    return Outcome(
        run_id, state.status, finished.reason, result, content.read(finished.error).value
    )


async def _in_a_thread(work: Callable[[Executor], Outcome]) -> Outcome:
    """The loop blocks, so it gets a thread. The application's coroutines stay on this loop."""
    executor = Executor(asyncio.get_running_loop())
    job = executor.start(partial(work, executor))
    try:
        outcome: Outcome = await asyncio.wrap_future(job)
    except asyncio.CancelledError:
        executor.stop()
        raise
    return outcome
