"""All of a run's streaks, in one value that is never changed in place.

Under rules version 2, streaks count batches, and each line of conversation has its own. A request
names the model call that it follows, and takes over that call's streaks. So a side call can branch
off a line and leave it as it was. Calls that no reply asked for are *unasked*, and share one
sequence. Under version 1 every call is in that sequence.
"""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import NamedTuple, Self

from projections import events as ev
from projections.batches import Line, Member
from projections.requests import LinePlace
from projections.streaks import WINDOW, StreakEntry, Streaks

REMEMBERED_REPLIES = 256
_NEW_LINE = LinePlace.model_construct()
_LEAVE_STREAKS = ev.types_of(ev.StepFinished, ev.ToolFinished, ev.RunFinished, ev.ChildEvent)


class RunStreaks(NamedTuple):
    """The streaks of each line of conversation, and those of the unasked calls."""

    counts_batches: bool
    is_driven: bool = False
    # By the latest model call of each, or in a driven run by the step. One that is not here is new.
    lines: Mapping[int, Line] = {}
    unasked: Streaks = Streaks()
    # Observations whose place is not final, because a tool that is still open may precede them.
    waiting: tuple[StreakEntry, ...] = ()
    latest_call: int = 0
    call_before_unasked: int = 0  # the latest model call when an unasked tool last started
    explicit_step_version: int = 0  # a call that failed before this is not being retried

    @classmethod
    def of(cls, started: ev.RunStarted, rules: int | None = None) -> Self:
        """No streaks yet, under the run's own rules unless others are given."""
        return cls((rules or started.rules) >= 2, started.is_driven)

    def met_by(self, place: LinePlace | None) -> Iterator[Line]:
        """What a step is checked against. One that names no line is checked against them all."""
        yield Line(self._all_unasked())
        if place is None:
            yield from (line.so_far() for line in self.lines.values() if not line.is_followed)
        elif place.follows in self.lines:
            yield self.lines[place.follows].continued(place)

    def after(self, event: ev.Event, version: int) -> Self:
        """The streaks after an event. `after_tool` takes a tool's outcome."""
        if event.type in _LEAVE_STREAKS:
            return self
        match event:
            case ev.StepStarted():
                return self._after_step(event, version)
            case ev.DecisionInvalid():
                return self._after_refusal(Member(0, version, None, "", True), event.step)
            case ev.PolicyDecided(decision="deny"):
                denied = Member(0, version, event.name, "", True, event.fingerprint)
                return self._after_refusal(denied, event.step)
            case _ if not self.counts_batches:
                return self
            case ev.ToolStarted():
                return self._after_start(event, version)
            case ev.ToolEntered() if event.arguments and (key := self._line_with(event.call)):
                return self._with(
                    key, self.lines[key].changed(event.call, ran_with=event.arguments)
                )
            case ev.ModelDispatched() if not self.is_driven:
                followed = self._follow(event.call, event.place or _NEW_LINE)
                return followed._replace(latest_call=event.call)
            case ev.ModelCompleted() if event.empty or event.call in self.lines:
                if not self.is_driven and event.error is None:
                    line = self.lines.get(event.call, Line())
                    empty = (*line.empty_replies[1 - WINDOW :], version) if event.empty else ()
                    count = line.empty_count + 1 if event.empty else 0
                    return self._with(
                        event.call, line._replace(empty_replies=empty, empty_count=count)
                    )
            case ev.ModelFailed() if event.call in self.lines and not self.is_driven:
                # A retry follows what this attempt followed, and so leaves this behind.
                return self._with(event.call, self.lines[event.call]._replace(is_followed=True))
        return self

    def after_tool(self, started: ev.ToolStarted, seen: StreakEntry) -> Self:
        """The streaks after a tool's outcome."""
        if (key := self._line_with(started.call)) is not None:
            line = self.lines[key].changed(
                started.call, version=seen.version, failed=seen.failed, fingerprint=seen.fingerprint
            )
            self = self._with(key, line)
        elif not (self.counts_batches and self._asked_in(started)):
            return self._replace(waiting=(*self.waiting, seen))
        # It parts the unasked calls around it, such as those that it made itself.
        parting = StreakEntry(seen.order, seen.version, None if seen.failed else False)
        return self._replace(waiting=(*self.waiting, parting))

    def with_no_tool_open(self) -> Self:
        """No tool can now precede the observations that wait."""
        return self._replace(unasked=self._all_unasked(), waiting=()) if self.waiting else self

    def _all_unasked(self) -> Streaks:
        """Tools count in the order that they started."""
        if not self.waiting:
            return self.unasked
        return reduce(Streaks.after, sorted(self.waiting), self.unasked)

    def _after_step(self, event: ev.StepStarted, version: int) -> Self:
        if len(self.waiting) > WINDOW:
            # A tool may never finish, and must not make every later step slower than the last.
            ordered = sorted(self.waiting)
            counted = reduce(Streaks.after, ordered[:-WINDOW], self.unasked)
            self = self._replace(unasked=counted, waiting=tuple(ordered[-WINDOW:]))
        if self.is_driven and (line := self.lines.get(event.step - 1)):
            return self._replace(lines={event.step: line.continued()})
        return self if event.implicit else self._replace(explicit_step_version=version)

    def _after_refusal(self, member: Member, step: int | None) -> Self:
        if self.counts_batches and self.is_driven and step:
            return self._with(step, self.lines.get(step, Line()).plus(member))
        version = member.version
        seen = StreakEntry(version, version, True, member.tool, member.fingerprint)
        return self._replace(waiting=(*self.waiting, seen))

    def _asked_in(self, started: ev.ToolStarted) -> int | None:
        return started.asked_by if started.index is None else started.step

    def _after_start(self, event: ev.ToolStarted, version: int) -> Self:
        member = Member(
            event.call, version, event.name, event.arguments_fingerprint or event.arguments
        )
        if key := self._asked_in(event):
            return self._with(key, self.lines.get(key, Line()).plus(member))
        for key, line in reversed(list(self.lines.items())):
            if not self.is_driven and (retried := line.retried(member, self.explicit_step_version)):
                return self._with(key, retried)
        return self._replace(call_before_unasked=self.latest_call)

    def _follow(self, call: int, place: LinePlace) -> Self:
        follows = place.follows
        # An answer that the program met with a tool of its own was, in effect, a tool call.
        if place.new_user_message and self.call_before_unasked < follows:
            self = self._replace(unasked=self._all_unasked().without_repeats(), waiting=())
        if follows not in self.lines:
            return self
        line = self.lines[follows]
        self = self._with(follows, line._replace(is_followed=True))
        return self._with(call, line.continued(place))

    def _line_with(self, call: int) -> int | None:
        for key, line in reversed(list(self.lines.items())):
            if line.holds(call):
                return key
        return None

    def _with(self, key: int, line: Line) -> Self:
        lines = {**self.lines, key: line}
        if len(lines) > REMEMBERED_REPLIES:
            # Of the older half, forget first what has been followed, and last what has a batch.
            older = list(lines)[: REMEMBERED_REPLIES // 2]
            del lines[min(older, key=lambda k: (not lines[k].is_followed, bool(lines[k].batch)))]
        return self._replace(lines=lines)
