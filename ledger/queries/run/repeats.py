"""Find what repeats in a sequence, so that a timeline can fold it away."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Literal, TypedDict

from projections.streaks import LONGEST_PERIOD

Repeated = Literal["step", "tool_call"]


class Repeat(TypedDict):
    """Stands for numbers `first` to `last`, which repeat the `period` before them `times` times."""

    kind: Literal["repeat"]
    of: Repeated
    period: int
    times: int
    first: int
    last: int


def repeats(signatures: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Cut a sequence into (start, period, times): a block, and how often it then comes again."""
    start = 0
    while start < len(signatures):
        best_period, best_times = 1, 0
        for period in range(1, LONGEST_PERIOD + 1):
            end = start + period
            while end < len(signatures) and signatures[end] == signatures[end - period]:
                end += 1
            times = (end - start) // period - 1
            if times * period > best_times * best_period:
                best_period, best_times = period, times
        yield start, best_period, best_times
        start += best_period * (best_times + 1)
