"""Add up the corrections to the calls that a meter settled after some version.

A correction belongs where its call was settled, so it cannot go into the running tally, and there
may be too many to list in a checkpoint. They form a binary tree instead, keyed by the version of
the settlement. Each correction stores its own path from the root: for every branch that leaves
the path, the sum in that branch, and the latest correction there. So the newest correction leads
to any sum, in at most one fetch for each bit of a version.
"""

from collections.abc import Callable

from projections.shared.events import Branch, MeterEvent, SpendCorrected

Fetch = Callable[[int], MeterEvent]


def change_after(fetch: Fetch, newest: int | None, version: int) -> int:
    """By how many micro-dollars the settlements after `version` have been corrected."""
    if newest is None or newest <= version:
        return 0
    _, branches = _path(fetch, newest, version)
    return sum(each.micros for each in branches if not (version >> (each.bit - 1)) & 1)


def with_path(fetch: Fetch, newest: int | None, event: SpendCorrected) -> SpendCorrected:
    """The correction of a final settlement, with its place in the tree."""
    so_far, branches = _path(fetch, newest, event.settled_version or 0)
    return event.model_copy(
        update={"net_change_micros": so_far + event.change_micros, "branches": branches}
    )


def _path(fetch: Fetch, newest: int | None, key: int) -> tuple[int, tuple[Branch, ...]]:
    """The net change at `key`, and the branches that hold every other key."""
    path: list[Branch] = []
    version, below = newest, key.bit_length() + 64
    while version is not None and isinstance(event := fetch(version), SpendCorrected):
        parting = ((event.settled_version or 0) ^ key).bit_length()
        branches = [each for each in event.branches if each.bit < below]
        path += (each for each in branches if each.bit > parting)
        if not parting:
            return event.net_change_micros, tuple(path)
        micros = event.net_change_micros + sum(b.micros for b in branches if b.bit < parting)
        path.append(Branch(bit=parting, version=version, micros=micros))
        version, below = next((b.version for b in branches if b.bit == parting), None), parting
    return 0, tuple(path)
