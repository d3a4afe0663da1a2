"""`with` and `async with` for runs, steps and calls: ask on entry, and report on leaving."""

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Self, TypeVar

from ledger.background.cancellation import run_in_thread
from ledger.background.outcomes import PendingOutcome
from ledger.errors import LedgerError
from ledger.gate import stack_frames
from ledger.gate.scope import scoped_context
from projections.values import label

if TYPE_CHECKING:
    from ledger.gate.traces.run_spans import RunSpans, SpanKey

T = TypeVar("T")


async def off_loop(work: Callable[[], T]) -> T:
    """Make a request from a thread, in the caller's scope, while the event loop runs on."""
    return await run_in_thread(scoped_context(), work)


def checked_name(what: str, name: object) -> str:
    """Refuse arguments in the wrong order: limits taken for a name would guard nothing."""
    if not isinstance(name, str):
        raise TypeError(f"{what} is a {type(name).__name__}; give a string as the first argument")
    return label(name)


class Block(ABC):
    """Only `_open` may wait for the store. `_close` takes no lock: a finalizer can call it."""

    _is_async = False
    _used = False
    _restore_span: Callable[[], None] | None = None

    @abstractmethod
    def _open(self) -> None: ...

    @abstractmethod
    def _close(self, error: BaseException | None) -> PendingOutcome | None: ...

    def _entered(self, frame: FrameType) -> None:
        return

    def _leaving(self) -> None:
        if self._restore_span is not None:
            self._restore_span()

    def _make_current(self, frame: FrameType, spans: "RunSpans", key: "SpanKey") -> None:
        """Not in a generator, whose reader would find itself inside the span."""
        _, in_plain_code = stack_frames.holders_of_block(frame)
        if in_plain_code:
            self._restore_span = spans.make_current(key)

    @contextmanager
    def _closing(self, error: BaseException | None) -> Iterator[None]:
        """When the store is down, each block fails to close. The first failure says it all."""
        try:
            yield
        except LedgerError:
            if not isinstance(error, LedgerError):
                raise

    def __enter__(self) -> Self:
        self._use_once()
        self._open()
        self._entered(sys._getframe())
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._leaving()
        if (outcome := self._close(error)) is not None:
            with self._closing(error):
                outcome.wait_on_exit(error)

    async def __aenter__(self) -> Self:
        self._use_once()
        self._is_async = True
        await off_loop(self._open)
        self._entered(sys._getframe())
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._leaving()
        if (outcome := self._close(error)) is not None:
            # A coroutine that is being closed may not await. An async generator in `aclose` may.
            in_a_generator = sys._getframe(1).f_code.co_flags & inspect.CO_ASYNC_GENERATOR
            may_await = bool(in_a_generator) or not isinstance(error, GeneratorExit)
            with self._closing(error):
                await outcome.wait_on_exit_async(error, may_await=may_await)

    def _use_once(self) -> None:
        if self._used:
            raise RuntimeError(
                "this block was already entered; ask the ledger or run for a new one"
            )
        self._used = True
