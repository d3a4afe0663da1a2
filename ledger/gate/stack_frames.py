"""Read the call stack: which frames the caller runs within, and which generator holds a block."""

import asyncio
import gc
import sys
from collections.abc import Iterable, Iterator
from dis import opmap
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR
from itertools import islice
from types import AsyncGeneratorType, CellType, CoroutineType, FrameType, GeneratorType
from typing import Any

_LOOP_CALLBACK = asyncio.Handle._run.__code__
_ENTERING = ("__enter__", "__aenter__")
_ENTERING_A_STACK = ("enter_context", "enter_async_context")
_FIXTURE_RUNNERS = ("_pytest.", "pytest_asyncio.", "anyio.pytest_plugin")
_MOST_LINKS = 100  # from an iterator to the generators that it wraps
_FRAME_AND_DELEGATE: dict[type, tuple[str, str]] = {
    CoroutineType: ("cr_frame", "cr_await"),
    AsyncGeneratorType: ("ag_frame", "ag_await"),
    GeneratorType: ("gi_frame", "gi_yieldfrom"),
}


def current_task() -> "asyncio.Task[Any] | None":
    loop = asyncio._get_running_loop()
    return None if loop is None else asyncio.current_task(loop)


def holders_of_block(frame: FrameType | None) -> tuple[list[FrameType], bool]:
    """The generators that hold a block being entered at `frame`, and whether plain code does.

    A generator that serves as a context manager or a fixture hands the block on to its user.
    """
    generators: list[FrameType] = []
    exit_stack = None
    while frame is not None:
        if frame.f_code.co_name in _ENTERING_A_STACK:
            exit_stack = frame.f_locals.get("self")
        elif frame.f_code.co_name not in (*_ENTERING, "<genexpr>"):
            if not _is_generator(frame) and (frame := _holder_of(exit_stack, frame)) is None:
                break
            exit_stack = None
            if not _module(frame.f_back).startswith(("contextlib", *_FIXTURE_RUNNERS)):
                generators.append(frame)
            if not _hands_on(frame):
                return generators, False
        frame = frame.f_back
    return generators, True


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR))


def _holder_of(exit_stack: object, frame: FrameType | None) -> FrameType | None:
    """The generator that lent its `ExitStack` to the function at `frame`."""
    while exit_stack is not None and frame is not None:
        if _is_generator(frame) and any(value is exit_stack for value in frame.f_locals.values()):
            return frame
        frame = frame.f_back
    return None


def _module(frame: FrameType | None) -> str:
    return "" if frame is None else str(frame.f_globals.get("__name__"))


def _hands_on(generator: FrameType) -> bool:
    reader = generator.f_back
    if reader is None:
        return False
    if reader.f_code.co_name in _ENTERING or _module(reader).startswith(_FIXTURE_RUNNERS):
        return True
    # A wrapper that loops over a generator passes its items on. One that calls `next` does not.
    loops = _instruction(reader) in (opmap["FOR_ITER"], opmap["SEND"])
    return _is_generator(reader) and loops and _hands_on(reader)


def _instruction(frame: FrameType) -> int:
    code, offset = frame.f_code.co_code, frame.f_lasti
    while code[offset] == opmap["CACHE"]:
        offset -= 2
    return code[offset]


def generators_read_through(values: Iterable[object]) -> Iterator[FrameType]:
    """The frames of the plain generators among `values`, and of those that these wrap."""
    found = [value for value in values if _may_lead_to_a_generator(value)]
    for link in islice(found, _MOST_LINKS):
        if isinstance(link, GeneratorType) and link.gi_frame is not None:
            yield link.gi_frame
        held = gc.get_referents(link)[:_MOST_LINKS]
        found += filter(_may_lead_to_a_generator, held)


def _may_lead_to_a_generator(value: object) -> bool:
    # Not `isinstance`, which would wake a lazy proxy among the application's variables.
    return type(value) in (CellType, tuple) or hasattr(type(value), "__next__")


def is_delegating(frame: FrameType) -> bool:
    """Whether a plain generator has stopped at a `yield from`."""
    code, offset = frame.f_code.co_code, frame.f_lasti
    if code[offset] == opmap["YIELD_VALUE"]:
        offset += 2
    return code[offset] == opmap["RESUME"] and code[offset + 1] & 3 == 2


def enclosing_frames() -> list[FrameType]:
    """Innermost first, as far as the caller's task: what started its loop is not its caller."""
    frames = []
    frame: FrameType | None = sys._getframe(1).f_back
    while frame is not None and frame.f_code is not _LOOP_CALLBACK:
        frames.append(frame)
        frame = frame.f_back
    # While an exception is thrown into a task, Python leaves some of its frames off the stack.
    if (task := current_task()) is not None and (thrown := list(_awaiting(task.get_coro()))):
        return [frame for frame in frames if frame not in thrown] + thrown[::-1]
    return frames


def _awaiting(link: object) -> Iterator[FrameType]:
    """The frames that are stopped at an `await`, from a task's coroutine inwards."""
    while link is not None:
        if (names := _FRAME_AND_DELEGATE.get(type(link))) is not None:
            frame, link = (getattr(link, name) for name in names)
            if link is not None:
                yield frame
        else:  # such as the result of `anext`, which does not say what it wraps
            link = next(filter(_can_be_awaited, gc.get_referents(link)), None)


def _can_be_awaited(value: object) -> bool:
    return type(value) in _FRAME_AND_DELEGATE or type(value).__name__ == "async_generator_asend"


def is_closing_generator() -> bool:
    """Whether the caller is handling a `GeneratorExit`, or an error raised during one."""
    error, seen = sys.exception(), set()
    while error is not None and not isinstance(error, GeneratorExit) and id(error) not in seen:
        seen.add(id(error))
        error = error.__context__
    return isinstance(error, GeneratorExit)


def with_delegators(frames: list[FrameType]) -> Iterator[FrameType]:
    """Add the generators that `close` passes through by `yield from`, which are not on the stack.

    Only a search of the heap finds them.
    """
    for frame in frames:
        yield frame
        link: Any = frame if frame.f_code.co_flags & CO_GENERATOR else None
        while link is not None:
            running: Iterator[Any] = (
                referrer
                for referrer in gc.get_referrers(link)
                if isinstance(referrer, GeneratorType)
                and referrer.gi_running
                and referrer.gi_frame is not None
                and (referrer.gi_frame is link or is_delegating(referrer.gi_frame))
                and referrer is not link
            )
            if (link := next(running, None)) is not None:
                yield link.gi_frame
