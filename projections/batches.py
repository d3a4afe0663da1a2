"""A line of conversation's streaks, and how the tool calls of one reply count in them as one."""

from hashlib import sha256
from typing import Any, NamedTuple, Self

from projections.events import ToolStarted
from projections.requests import LinePlace
from projections.streaks import WINDOW, StreakEntry, Streaks


class Member(NamedTuple):
    """One call in a batch."""

    call: int  # 0 for one that was denied or invalid, and so never started
    version: int  # of its outcome, or of its start until then
    tool: str | None
    arguments: str
    failed: bool | None = None  # None until it has an outcome
    fingerprint: str | None = None
    ran_with: str | None = None  # the arguments that the function got


class Line(NamedTuple):
    """A line of conversation at one model call: its streaks until then, and the reply's batch."""

    streaks: Streaks = Streaks()
    batch: tuple[Member, ...] = ()
    empty_count: int = 0  # how many replies in a row said nothing
    empty_replies: tuple[int, ...] = ()  # the versions of the latest of those
    is_followed: bool = False

    def holds(self, call: int) -> bool:
        return any(member.call == call for member in self.batch)

    def plus(self, member: Member) -> Self:
        return self._replace(batch=(*self.batch, member))

    def changed(self, call: int, **fields: Any) -> Self:
        batch = (each._replace(**fields) if each.call == call else each for each in self.batch)
        return self._replace(batch=tuple(batch))

    def retried(self, attempt: Member, since_version: int) -> Self | None:
        """With `attempt` in the place of a call like it that has just failed, if there is one."""
        for each in () if self.is_followed else self.batch:
            is_same = (each.tool, each.ran_with) == (attempt.tool, attempt.arguments)
            if is_same and each.failed and each.version > since_version:
                again = attempt._replace(arguments=each.arguments, ran_with=each.ran_with)
                return self._replace(batch=tuple(again if m is each else m for m in self.batch))
        return None

    def so_far(self) -> Self:
        """With its batch counted, unless a call of that may still be running."""
        is_open = any(member.failed is None for member in self.batch)
        return self if is_open else self.continued()

    def continued(self, place: LinePlace | None = None) -> Self:
        """As the next request finds it. A result that has not come by then is taken as lost."""
        if place and place.splits_line:
            self = self._replace(streaks=Streaks())
        streaks = self.streaks.after(self._entry()) if self.batch else self.streaks
        if place and place.new_user_message:
            streaks = streaks.without_repeats()
        return self._replace(streaks=streaks, batch=(), is_followed=False)

    def _entry(self) -> StreakEntry:
        batch, recent = self.batch, self.streaks.recent
        tools = tuple(sorted({member.tool for member in batch if member.tool is not None}))
        calls = _in_any_order([f"{member.tool} {member.arguments}" for member in batch])
        seen = _in_any_order([m.fingerprint or f"{m.tool} {m.arguments}" for m in batch])
        failed: bool | None = all(member.failed for member in batch)
        fingerprint = seen if tools else None
        if all(member.failed is None for member in batch) and recent and recent[-1].calls == calls:
            # With no result at all, the same calls again are taken to have gone the same way.
            failed, fingerprint = None, recent[-1].fingerprint
        versions = tuple(sorted(member.version for member in batch))[-WINDOW:]
        return StreakEntry(0, versions[-1], failed, None, fingerprint, tools, versions, calls)


def is_in_batch(tool: ToolStarted) -> bool:
    """Whether a reply or a driven agent asked for it. A batch starts all or none."""
    return tool.observed or tool.index is not None


def _in_any_order(parts: list[str]) -> str:
    return sha256(repr(sorted(parts)).encode()).hexdigest()
