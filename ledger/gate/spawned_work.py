"""Hand a generator's scope to the tasks and threads that it starts.

Their context cannot say whether the generator or its reader started them, so the scope is taken
from the stack at that moment. Nothing is wrapped until a block is opened in a generator.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial, wraps
from typing import Any

from ledger.gate.scope import (
    ABANDONED,
    carrying_scope,
    pass_on_reading,
    pin_scope,
    resuming,
    scoped_context,
    set_scope,
)
from ledger.gate.stack_frames import current_task

Method = Callable[..., Any]
_wrapped: set[tuple[type, str]] = set()


def follow_spawned_work() -> None:
    """Wrap the ways to start a task or a thread, so that each gets its starter's scope."""
    from anyio._backends._asyncio import AsyncIOBackend

    for loop_class in asyncio.AbstractEventLoop.__subclasses__():  # asyncio's own, and uvloop's
        _wrap(loop_class, "create_task", _create_task)
        _wrap(loop_class, "call_soon_threadsafe", _call_from_thread)
    _wrap(ThreadPoolExecutor, "submit", _submit)
    _wrap(threading.Thread, "start", _start)
    _wrap(AsyncIOBackend, "run_sync_in_worker_thread", _run_sync)


def _wrap(owner: type, name: str, wrapper: Callable[[Method], Any]) -> None:
    # Two threads may both get through, and wrapping twice does no harm.
    if (owner, name) not in _wrapped:
        setattr(owner, name, wrapper(getattr(owner, name)))
        _wrapped.add((owner, name))


def _create_task(create_task: Method) -> Method:
    @wraps(create_task)
    def in_callers_scope(loop: Any, coro: Any, **options: Any) -> Any:
        if (given := options.get("context")) is not None:
            # Its owner may rely on sharing this very context with the task, and use it again.
            undo = None
            with suppress(RuntimeError):  # it is in use, and so cannot be written
                undo = pin_scope(given)
            task = create_task(loop, coro, **options)
            if undo is not None:
                task.add_done_callback(lambda _: undo(), context=Context())
            return task
        is_closing = type(coro).__name__ == "async_generator_athrow"
        if is_closing and loop.is_running() and current_task() is None:
            # The loop closes a dropped generator in whichever context happened to drop it.
            context, readers = copy_context(), []
            context.run(set_scope, ABANDONED)
        else:
            context = scoped_context()
            readers = pass_on_reading(context)
        # Not `context=`, which an older task factory does not take.
        task = context.run(create_task, loop, coro, **options)
        for reader in readers:
            reader.host = id(task)
        return task

    return in_callers_scope


def _call_from_thread(call: Method) -> Method:
    @wraps(call)
    def in_callers_scope(loop: Any, callback: Method, *args: Any, **options: Any) -> Any:
        return call(loop, carrying_scope(callback), *args, **options)

    return in_callers_scope


def _submit(submit: Method) -> Method:
    @wraps(submit)
    def in_callers_scope(pool: Any, work: Method, /, *args: Any, **kwargs: Any) -> Any:
        # A pool of interpreters pickles its work.
        is_local = type(pool).__name__ != "InterpreterPoolExecutor"
        return submit(pool, carrying_scope(work) if is_local else work, *args, **kwargs)

    return in_callers_scope


def _start(start: Method) -> Method:
    @wraps(start)
    def in_callers_scope(thread: Any) -> None:
        # Only a thread that is given a context. Any other may go on to work for other runs.
        target: Any = getattr(thread, "_target", None)
        function = target.func if isinstance(target, partial) else target
        if isinstance(getattr(function, "__self__", None), Context):
            thread._target = carrying_scope(target)
        start(thread)

    return in_callers_scope


def _run_sync(run_sync: Method) -> Any:
    @wraps(run_sync)
    def in_callers_scope(work: Method, args: tuple[Any, ...], *rest: Any, **kwargs: Any) -> Any:
        # Starlette reads each piece of a plain generator like this, in a new copy of its context.
        return run_sync(carrying_scope(resuming(work, args)), args, *rest, **kwargs)

    return staticmethod(in_callers_scope)
