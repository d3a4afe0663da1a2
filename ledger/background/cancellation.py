"""Await a request that a thread is writing, and take it back if the awaiting task is cancelled."""

import asyncio
from collections.abc import Callable
from contextvars import Context, ContextVar
from functools import partial
from typing import TypeVar

from ledger.background.outcomes import PendingOutcome
from ledger.background.threads import in_background

T = TypeVar("T")

Withdraw = Callable[[BaseException], PendingOutcome]


class _Awaiter:
    """The task that awaits a thread's request, and what to take back if it is cancelled."""

    def __init__(self) -> None:
        self.cancellation: BaseException | None = None
        self.withdrawals: list[Withdraw] = []


_awaiter: ContextVar[_Awaiter | None] = ContextVar("haltledger_awaiter", default=None)


def on_cancellation(withdraw: Withdraw) -> None:
    """Have `withdraw` called, maybe twice, if the task that awaits this thread is cancelled."""
    if (awaiter := _awaiter.get()) is not None:
        awaiter.withdrawals.append(withdraw)
        if awaiter.cancellation is not None:
            withdraw(awaiter.cancellation)


async def run_in_thread(context: Context, work: Callable[[], T]) -> T:
    """Run `work` in a thread and await it. A cancellation withdraws what it has requested."""
    awaiter = _Awaiter()
    context.run(_awaiter.set, awaiter)
    try:
        return await asyncio.wrap_future(in_background(partial(context.run, work)))
    except asyncio.CancelledError as cancellation:
        awaiter.cancellation = cancellation
        for outcome in [withdraw(cancellation) for withdraw in awaiter.withdrawals]:
            await outcome.leave_async()
        raise
