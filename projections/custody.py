"""What people did with a run's record: holds, reviews, recoveries and its erasure.

These events have a stream of their own, `custody:RUN`. The run's stream is left as it was, so its
clock does not move and its halt audits as before.

A run under any hold cannot be erased, and a run with nothing left to erase cannot be held.
"""

from collections.abc import Mapping
from typing import NamedTuple

from projections.actor import Actor
from projections.events import Digest, Event
from projections.run_state import RunState
from projections.state import InconsistentLog
from projections.values import EMPTY

CUSTODY_PREFIX = "custody:"


def custody_stream(run_id: str) -> str:
    return CUSTODY_PREFIX + run_id


def is_custody(stream: str) -> bool:
    return str(stream).startswith(CUSTODY_PREFIX)  # in SQLite, an edited row can hold bytes


class CustodyEvent(Event):
    by: str  # as they named themselves
    actor: Actor | None = None


class Held(CustodyEvent):
    type = "custody.held"
    reason: str | None = None
    matter: str | None = None

    @property
    def name(self) -> str:
        """What tells this hold from the run's others."""
        return self.matter or self.reason or f"held by {self.by}"


class Released(CustodyEvent):
    type = "custody.released"
    reason: str | None = None
    matter: str | None = None  # the name of the hold; None for the run's only one


class Reviewed(CustodyEvent):
    type = "custody.reviewed"
    note: Digest | None = None  # content of the run, and erased with it


class Recovered(CustodyEvent):
    """An operator closed what the run's dead process had left open."""

    type = "custody.recovered"
    reason: str | None = None


class Erased(CustodyEvent):
    """The run's content and secret were removed, in the same transaction as this event."""

    type = "custody.erased"
    reason: str | None = None
    # Review notes that became content of the custody stream, which has a secret of its own:
    # each one's new digest, by its old one.
    kept_notes: Mapping[str, str] = EMPTY
    reopenings: int = 0  # that the run had had, so that a later one is found out


class NotesErased(CustodyEvent):
    """The review notes that an earlier erasure had kept were removed too."""

    type = "custody.notes_erased"
    reason: str | None = None


CUSTODY_EVENT_TYPES: dict[str, type[Event]] = {
    kind.type: kind for kind in (Held, Released, Reviewed, Recovered, Erased, NotesErased)
}


class Custody(NamedTuple):
    """Whether a run is held or erased, and who has reviewed or recovered it."""

    holds: tuple[Held, ...] = ()  # those in force, oldest first
    erasure: Erased | None = None
    reviews: tuple[Reviewed, ...] = ()
    recoveries: tuple[Recovered, ...] = ()
    notes_erasure: NotesErased | None = None

    @property
    def hold(self) -> Held | None:
        """The oldest hold in force."""
        return next(iter(self.holds), None)

    @property
    def kept_notes(self) -> Mapping[str, str]:
        return self.erasure.kept_notes if self.erasure and not self.notes_erasure else {}

    @property
    def has_content(self) -> bool:
        return self.erasure is None or bool(self.kept_notes)

    def hold_named(self, name: str | None) -> Held | None:
        """The hold of that name, or with no name the only one."""
        if name is None:
            return self.hold if len(self.holds) == 1 else None
        return next((hold for hold in self.holds if hold.name == name), None)

    def after(self, event: Event) -> "Custody":
        match event:
            case Held() if self.has_content and not self.hold_named(event.name):
                return self._replace(holds=(*self.holds, event))
            case Erased() if not self.holds and self.erasure is None:
                return self._replace(erasure=event)
            case NotesErased() if not self.holds and self.kept_notes:
                return self._replace(notes_erasure=event)
            case Released() if ended := self.hold_named(event.matter):
                return self._replace(holds=tuple(hold for hold in self.holds if hold is not ended))
            case Reviewed():
                return self._replace(reviews=(*self.reviews, event))
            case Recovered():
                return self._replace(recoveries=(*self.recoveries, event))
        standing = "held" if self.holds else "erased" if self.erasure else "not held"
        raise InconsistentLog(
            f"{event.type} has no place in the custody of a run that is {standing}"
        )


def is_reviewed(run: RunState, custody: Custody) -> bool:
    """Whether the run's latest ending has a review. One before a reopening was of another halt."""
    reopened_at = [each.event.at for each in run.amendments if each.ending is not None]
    return any(all(review.at >= at for at in reopened_at) for review in custody.reviews)
