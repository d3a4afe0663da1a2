"""How long work tells its caller how far it has come, without printing anything."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

# Called with how many more items are done.
Advance = Callable[[int], None]
# Entered when the work begins. It is given a way to count the items, which may be slow.
Progress = Callable[[Callable[[], int | None]], AbstractContextManager[Advance]]


def ignore_advance(done: int) -> None:
    """The `Advance` of a caller that shows no progress."""


def no_progress(total: Callable[[], int | None]) -> AbstractContextManager[Advance]:
    return nullcontext(ignore_advance)
