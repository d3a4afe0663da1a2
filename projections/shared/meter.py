"""Count the spend, runs and steps in a sliding window, at a cost that does not grow with the log.

Every event carries the tally so far, so what a window holds is the latest tally less the last one
before the window, and a binary search finds that one. Open holds are no part of the tally. Every
64th event lists them, so a reader folds at most 64 events to know them all.

A call counts from its dispatch while it is held, and from its outcome once it is settled. So it
never leaves the window before the provider's own charge would. A correction is no part of the
tally either: it counts where its call was settled, and leaves the window with it.
"""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, Self, TypeVar, cast

from projections.requests import Substitute
from projections.shared import events as shared
from projections.shared.corrected_spend import change_after, with_path
from projections.shared.events import NOTHING_COUNTED, Hold, MeterEvent, MeterSnapshot, Tally

CHECKPOINT_EVERY = 64

E = TypeVar("E", bound=MeterEvent)
_BEFORE_ALL = datetime(1970, 1, 1, tzinfo=UTC)


class Reading(NamedTuple):
    """What a window holds."""

    runs: int
    steps: int
    settled_micros: int
    held_micros: int


class Meter(NamedTuple):
    """A meter at one version. `earlier` fetches any of its events up to that version."""

    earlier: Callable[[int], MeterEvent]
    version: int = 0
    last: MeterEvent | None = None
    holds: Mapping[str, Hold] = {}
    # The versions at which the breaker opened, if it is open, and at which it last closed.
    opened: int | None = None
    closed: int | None = None
    corrected: int | None = None  # the latest correction of a final settlement

    @property
    def total(self) -> Tally:
        return self.last.total if self.last else NOTHING_COUNTED

    def event(self, version: int) -> MeterEvent:
        return self.last if self.last and version == self.version else self.earlier(version)

    def now(self, at: datetime) -> datetime:
        """The meter's time, which stands still for a writer whose clock is behind."""
        return max(at, self.last.at) if self.last else at

    def after(self, event: MeterEvent) -> Self:
        """Fold an event, and take its tally and its checkpoint on trust."""
        if (point := event.checkpoint) is not None:
            state, corrected = (point.holds, point.opened, point.closed), point.corrected
        else:
            state, corrected = self._state_after(event), self._corrected_after(event)
        return type(self)(self.earlier, self.version + 1, event, *state, corrected)

    def drafting(self, event: MeterEvent) -> Self:
        """Fold an event that is not stored yet, so that `earlier` cannot fetch it."""
        return self.after(event)._replace(earlier=self.event)

    def stamped(self, event: E, window: timedelta) -> E:
        """The event as it must be stored to come next."""
        at = self.now(event.at)
        if _may_be_an_operators(event):
            at = self.last.at if self.last else _BEFORE_ALL
        if at is not event.at:
            event = event.model_copy(update={"at": at})
        if isinstance(event, shared.SpendCorrected) and event.settled_version is not None:
            event = cast(E, with_path(self.event, self.corrected, event))
        point = None
        tally = _tally_after(self.total, event)
        if isinstance(event, shared.MeterWarned):
            warned = {**tally.warned, event.limit: self.version + 1}
            tally = tally.model_copy(update={"warned": warned})
        if self.version % CHECKPOINT_EVERY == 0:
            holds, opened, closed = self._state_after(event)
            cutoff = event.at - window
            kept = {key: hold for key, hold in holds.items() if hold.at > cutoff}
            point = MeterSnapshot(
                cutoff=cutoff,
                holds=kept,
                opened=opened,
                closed=closed,
                corrected=self._corrected_after(event),
            )
        return event.model_copy(update={"total": tally, "checkpoint": point})

    def reading(self, at: datetime, window: timedelta) -> Reading:
        """What the window that ends at `at` holds. A breaker starts afresh when it closes."""
        cutoff = self.now(at) - window
        outside = self._count_while(lambda version: self.event(version).at <= cutoff)
        if self.closed is not None and self.closed > outside:
            return self._since(self.closed, self.event(self.closed).at)
        return self._since(outside, cutoff)

    def substitutes(self, at: datetime, window: timedelta) -> set[Substitute]:
        """The substitutes that served a call in the window that ends at `at`."""
        cutoff = self.now(at) - window
        return {h.substitute for h in self.holds.values() if h.substitute and h.at > cutoff}

    def room_at(self, window: timedelta, fits: Callable[[Reading], bool]) -> datetime | None:
        """When enough will have left the window, if nothing more is added. None is never."""
        full = self._count_while(lambda n: not fits(self._since(n, self.event(n).at)))
        return self.event(full + 1).at + window if full < self.version else None

    def _since(self, version: int, cutoff: datetime) -> Reading:
        before = self.event(version).total if version else NOTHING_COUNTED
        change = change_after(self.event, self.corrected, version)
        holds = [hold for hold in self.holds.values() if hold.at > cutoff]
        estimated = sum(hold.micros for hold in holds if hold.estimated)
        return Reading(
            self.total.runs - before.runs,
            self.total.steps - before.steps,
            self.total.micros - before.micros + change + estimated,
            sum(hold.micros for hold in holds) - estimated,
        )

    def _count_while(self, holds_for: Callable[[int], bool]) -> int:
        """How many versions from the first meet a test that, once it fails, fails for all later."""
        # Probes fall on a fixed grid, so one search mostly fetches what the last one did.
        count = 0
        for bit in reversed(range(self.version.bit_length())):
            probe = count + (1 << bit)
            if probe <= self.version and holds_for(probe):
                count = probe
        return count

    def _corrected_after(self, event: MeterEvent) -> int | None:
        if isinstance(event, shared.SpendCorrected) and event.settled_version is not None:
            return self.version + 1
        return self.corrected

    def _state_after(self, event: MeterEvent) -> tuple[Mapping[str, Hold], int | None, int | None]:
        holds, version = self.holds, self.version + 1
        match event:
            case shared.SpendHeld():
                holds = {**holds, _key(event): Hold(at=event.at, micros=event.micros)}
            case shared.SpendSettled():
                holds = dict(holds)
                old = holds.pop(_key(event), None)
                # A dead process's hold keeps its date, however late it is closed.
                if event.provisional and old is not None:
                    holds[_key(event)] = Hold(at=old.at, micros=event.micros, estimated=True)
                if (seen := event.substitute) is not None:
                    holds[seen.model_dump_json()] = Hold(at=event.at, micros=0, substitute=seen)
            case shared.SpendCorrected(settled_version=None) if hold := holds.get(_key(event)):
                micros = hold.micros + event.change_micros
                holds = {**holds, _key(event): hold.model_copy(update={"micros": micros})}
            case shared.BreakerOpened():
                return holds, version, self.closed
            case shared.BreakerClosed():
                return holds, None, version
        return holds, self.opened, self.closed


def _tally_after(total: Tally, event: MeterEvent) -> Tally:
    runs, steps, micros = total.runs, total.steps, total.micros
    match event:
        case shared.RunCounted():
            runs += 1
        case shared.StepCounted():
            steps += 1
            if event.recounts:
                runs += 1
        case shared.SpendSettled(provisional=False):
            micros += event.micros
        case _:
            return total
    return Tally(runs=runs, steps=steps, micros=micros, warned=total.warned)


def _may_be_an_operators(event: MeterEvent) -> bool:
    """Whether an operator may have written it.

    Such an event takes the meter's own time, so that an operator's clock slides nobody's window.
    """
    is_provisional = isinstance(event, shared.SpendSettled) and event.provisional
    is_correction = isinstance(event, shared.SpendCorrected)
    return is_provisional or is_correction or getattr(event, "operated_at", None) is not None


def _key(event: shared.SpendHeld | shared.SpendSettled | shared.SpendCorrected) -> str:
    return f"{event.run_id}/{'tool-' if event.tool else ''}{event.call}"
