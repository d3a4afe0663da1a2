"""Call an agent, a policy or a tool, plain or async, from the driver's one blocking loop."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from contextvars import copy_context
from functools import cache
from typing import Any


class Stopped(BaseException):
    """Nobody waits for the run any more: its task was cancelled, or its caller has left."""


class Job(Future[Any]):
    """A function on its way. A coroutine can be asked to stop; a thread cannot."""

    _task: Future[Any] | None = None
    _is_unwanted = False

    def note_task(self, task: Future[Any]) -> None:
        """Another thread may have asked it to stop by now."""
        self._task = task
        if self._is_unwanted:
            task.cancel()

    def ask_to_stop(self) -> None:
        self._is_unwanted = True
        if self._task is not None:
            self._task.cancel()


class Executor:
    """Coroutines run on `loop`, or else on one that all blocking runs share."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._loop = loop
        self._stopped: Future[None] = Future()

    def stop(self) -> None:
        with suppress(InvalidStateError):  # it was stopped before
            self._stopped.set_result(None)

    def check_stopped(self) -> None:
        if self._stopped.done():
            raise Stopped

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a plain or async function, and wait for its result."""
        self.check_stopped()
        result = function(*arguments)
        if inspect.isawaitable(result):
            self._await_into(job := Job(), result)
            self.wait([job], None)
            result = job.result()
        self.check_stopped()
        return result

    def start(self, function: Callable[[], Any]) -> Job:
        """Start a plain or async function beside the loop, without waiting for it."""
        job = Job()
        job.set_running_or_notify_cancel()  # a thread cannot be cancelled, so nor can its future

        def work() -> None:
            try:
                result = function()
            except BaseException as error:
                job.set_exception(error)
            else:
                (self._await_into if inspect.isawaitable(result) else Job.set_result)(job, result)

        # A daemon, so that a tool which never returns cannot keep the process alive.
        threading.Thread(target=copy_context().run, args=(work,), daemon=True).start()
        return job

    def wait(self, jobs: Collection[Job], seconds: float | None) -> None:
        """Return once any job is done, or the time is up."""
        watched: list[Future[Any]] = [*jobs, self._stopped]
        try:
            wait(watched, seconds, FIRST_COMPLETED)
            self.check_stopped()
        except BaseException:  # Ctrl-C too
            for job in jobs:
                job.ask_to_stop()
            raise

    def _await_into(self, job: Job, awaitable: Awaitable[Any]) -> None:
        async def work() -> None:
            try:
                job.set_result(await awaitable)
            except BaseException as error:
                job.set_exception(error)

        loop = self._loop or _shared_loop(os.getpid())
        job.note_task(asyncio.run_coroutine_threadsafe(work(), loop))


@cache
def _shared_loop(pid: int) -> asyncio.AbstractEventLoop:
    # It lives on, because an async client stays bound to the loop that it first ran on.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="haltledger-loop", daemon=True).start()
    return loop
