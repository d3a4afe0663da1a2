"""What people did with a run's record: holds, reviews and its erasure.

These events have a stream of their own, `custody:RUN`. The run's stream is left as it was, so its
clock does not move and its halt audits as before.

A held run cannot be erased, and an erased run cannot be held.
"""

from typing import NamedTuple

from projections.events import Digest, Event
from projections.state import InconsistentLog

CUSTODY_PREFIX = "custody:"


def custody_stream(run_id: str) -> str:
    return CUSTODY_PREFIX + run_id


def is_custody(stream: str) -> bool:
    return str(stream).startswith(CUSTODY_PREFIX)  # in SQLite, an edited row can hold bytes


class CustodyEvent(Event):
    by: str  # as they named themselves


class Held(CustodyEvent):
    type = "custody.held"
    reason: str | None = None


class Released(CustodyEvent):
    type = "custody.released"
    reason: str | None = None


class Reviewed(CustodyEvent):
    type = "custody.reviewed"
    note: Digest | None = None  # content of the run, and erased with it


class Erased(CustodyEvent):
    """The run's content and secret were removed, in the same transaction as this event."""

    type = "custody.erased"
    reason: str | None = None


CUSTODY_EVENT_TYPES: dict[str, type[Event]] = {
    kind.type: kind for kind in (Held, Released, Reviewed, Erased)
}


class Custody(NamedTuple):
    """Whether a run is held or erased, and who has reviewed it."""

    hold: Held | None = None  # the one in force
    erasure: Erased | None = None
    reviews: tuple[Reviewed, ...] = ()

    def after(self, event: Event) -> "Custody":
        is_free = self.hold is None and self.erasure is None
        match event:
            case Held() if is_free:
                return self._replace(hold=event)
            case Erased() if is_free:
                return self._replace(erasure=event)
            case Released() if self.hold is not None:
                return self._replace(hold=None)
            case Reviewed():
                return self._replace(reviews=(*self.reviews, event))
        standing = "held" if self.hold else "erased" if self.erasure else "not held"
        raise InconsistentLog(
            f"{event.type} has no place in the custody of a run that is {standing}"
        )
