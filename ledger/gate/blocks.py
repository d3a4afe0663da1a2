"""`with` and `async with` over one pair of blocking methods."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Self, TypeVar

from ledger.errors import LedgerError
from ledger.gate.scope import scoped_context
from projections.values import label

T = TypeVar("T")


@cache
def _workers_of(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=32, thread_name_prefix="haltledger")


def workers() -> ThreadPoolExecutor:
    """Threads of our own: the loop's may all be busy with tools that wait for the ledger."""
    return _workers_of(os.getpid())


def on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def in_worker(work: Callable[[], T]) -> "asyncio.Future[T]":
    return asyncio.get_running_loop().run_in_executor(workers(), scoped_context().run, work)


async def to_the_end(work: "asyncio.Future[T]") -> T:
    """Await a write. A cancellation takes effect only after it, so its result is never in doubt."""
    cancelled = None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        work.exception()  # retrieved, so that asyncio does not log it
        raise cancelled
    return work.result()


async def off_loop(work: Callable[[], T]) -> T:
    return await to_the_end(in_worker(work))


def checked_name(what: str, name: object) -> str:
    """Refuse arguments in the wrong order: limits taken for a name would guard nothing."""
    if not isinstance(name, str):
        raise TypeError(f"{what} is a {type(name).__name__}; give a string as the first argument")
    return label(name)


@contextmanager
def _one_error(on_its_way: BaseException | None) -> Iterator[None]:
    """When the store is down, each block fails to close. The first failure says it all."""
    try:
        yield
    except LedgerError:
        if not isinstance(on_its_way, LedgerError):
            raise


class Block(ABC):
    """`_open` and `_close` write to the log. The two hooks run in the caller's own context."""

    _is_async = False
    _used = False

    @abstractmethod
    def _open(self) -> None: ...

    @abstractmethod
    def _close(self, error: BaseException | None) -> None: ...

    def _abandon(self, error: BaseException) -> None:
        """The block was opened, but its task was cancelled before the body began."""
        self._close(error)

    def _entered(self) -> None:
        return

    def _leaving(self) -> None:
        return

    def __enter__(self) -> Self:
        self._use_once()
        self._open()
        self._entered()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._leaving()
        with _one_error(error):
            self._close(error)

    async def __aenter__(self) -> Self:
        self._use_once()
        self._is_async = True
        opening = in_worker(self._open)
        try:
            await to_the_end(opening)
        except asyncio.CancelledError as error:
            if opening.exception() is None:
                cancelled = error
                await off_loop(lambda: self._abandon(cancelled))
            raise
        self._entered()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._leaving()
        with _one_error(error):
            await off_loop(lambda: self._close(error))

    def _use_once(self) -> None:
        if self._used:
            raise RuntimeError(
                "this block was already entered; ask the ledger or run for a new one"
            )
        self._used = True
