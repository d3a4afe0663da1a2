"""Match what the code asks for to what was recorded.

A call can be made once every call that ended before it began has had its outcome. Outcomes are
handed out in their recorded order, so code whose calls overlap sees the same race each time.

Waiting is a generator, which a thread and an event loop can both drive. Patience is counted in
polls and not in seconds, so a loop that is held up does not use it up.
"""

import threading
from collections.abc import Callable, Generator, Iterable
from typing import Literal, NoReturn

from ledger.errors import Halted, LedgerError
from ledger.replay.recorded_run import INTERRUPTS, RecordedCall, Recording, ReplayRequest
from ledger.replay.result import Divergence, diff_of, lines_of

POLL_SECONDS = 0.002
PATIENCE_POLLS = 500
# Time for the code to act on one outcome before the next of a race overtakes it.
_HEAD_START_POLLS = 10
_MOST_SWALLOWED_STOPS = 1_000

Place = tuple[int | None, int]  # a step, and an event's version
Waiting = Generator[None, None, RecordedCall]
# After its last call, code may have been stopped from outside, halted, or left to end.
End = Literal["cut", "halt", "own"]


class Runaway(BaseException):
    """Gets out of a loop that swallows every exception."""


class CallMatcher:
    """Gives each request its recorded call, and notes the first that differs."""

    def __init__(
        self,
        recording: Recording,
        calls: Iterable[RecordedCall],
        end: End,
        last: Place,
        halt: Callable[[], Halted | None],
    ) -> None:
        self._recording, self._end, self.last, self._halt = recording, end, last, halt
        self._calls = [call for call in calls if not call.is_the_drivers]
        self._unasked, self._unanswered = list(self._calls), list(self._calls)
        self._strays: list[ReplayRequest] = []  # they match nothing, unless the end comes first
        self._lock = threading.RLock()
        self._changes = self._stops = 0
        self.position = self._calls[0].began if self._calls else 1
        self.reached = recording.start_version  # the latest event that the code has seen
        self.divergence: Divergence | None = None
        self.refusal: LedgerError | None = None
        self.is_over = False  # the code has met the recorded halt, or the recording's end

    @property
    def skipped_calls(self) -> int:
        return sum(call.inside is not None for call in self._unasked)

    @property
    def has_failed(self) -> bool:
        """Whether the code has left the recording, or done what cannot be replayed."""
        return self.divergence is not None or self.refusal is not None

    @property
    def is_spent(self) -> bool:
        return not self._unanswered

    def play(self, asked: ReplayRequest) -> Waiting:
        """Return the recorded call once its outcome is due."""
        call = yield from self._claim(asked)
        try:
            yield from self._await_turn(call)
            if _has_no_outcome(call):
                yield from self._leave_open(call)
        finally:
            with self._lock:
                self._unanswered.remove(call)
                self._changes += 1
        with self._lock:
            self.position = call.began if call.outcome is None else call.ended
            self.reached = max(self.reached, self.position)
            self.is_over |= any(c.halts and call in (c, c.inside) for c in self._calls)
            if call.halts or self.has_failed:
                self.stop()
        return call

    def stop(self) -> NoReturn:
        """Raise what ended the playback. It is final, whatever the code does about it."""
        self._stops += 1
        if self._stops > _MOST_SWALLOWED_STOPS:
            raise Runaway
        if self.refusal is not None:
            raise self.refusal
        if self.divergence is not None:
            raise LedgerError(f"the code left the recording {self.divergence}")
        self.is_over = True
        raise self._halt() or LedgerError("the recording ends here")

    def refuse(self, why: str) -> NoReturn:
        """Stop the replay, because the code does what cannot be replayed."""
        with self._lock:
            if not self.has_failed:
                self.refusal = LedgerError(f"cannot replay run {self._recording.run_id}: {why}")
            self.stop()

    def differ(self, place: Place, what: str, recorded: object, replayed: object) -> None:
        with self._lock:
            if not self.has_failed:
                self.divergence = Divergence(*place, what, diff_of(recorded, replayed))

    def expect_no_more(self, instead: object) -> None:
        """The code has ended, so every recorded call must have been made."""
        with self._lock:
            if (call := next(self._due(), None)) is not None:
                missed = self._recording.asked(call)
                what = f"the code ended where the recording has {missed}{self._hint(call)}"
                self.differ((call.step, call.began), what, missed.shown(), instead)

    def _claim(self, asked: ReplayRequest) -> Waiting:
        key, is_stray = asked.key(), False
        try:
            for _ in self._patiently(PATIENCE_POLLS * 2):
                with self._lock:
                    if self.has_failed:
                        self.stop()
                    call = next((c for c in self._unasked if _matches(c, asked, key)), None)
                    if call is not None and self._is_ready(call):
                        self._unasked.remove(call)
                        self._changes += 1
                        return call
                    if call is None:
                        if self._is_past_the_recording():
                            self.stop()
                        if not is_stray:
                            self._strays.append(asked)
                            is_stray = True
                        # The log keeps only the first of the calls that a halt refused.
                        if self._end == "own":
                            break
                yield
            with self._lock:
                self._diverge(self._strays or [asked])
                self.stop()
        finally:
            with self._lock:
                self._strays = [stray for stray in self._strays if stray is not asked]

    def _await_turn(self, call: RecordedCall) -> Generator[None]:
        if call.began == call.ended and not call.halts:
            return
        for _ in self._patiently(PATIENCE_POLLS):
            with self._lock:
                is_next = not any(c.ended < call.ended for c in self._awaited())
                all_began = not any(c.began < call.ended for c in self._due())
                if (is_next and all_began) or self.has_failed:
                    break
            yield
        if any(call.began < c.ended < call.ended and not c.inside for c in self._calls):
            yield from [None] * _HEAD_START_POLLS

    def _leave_open(self, call: RecordedCall) -> Generator[None]:
        """The code got no outcome then. It may cancel the call again, as the loser of a race."""
        if self._end == "own" or any(self._due()):
            yield from self._patiently(PATIENCE_POLLS * 2)
        with self._lock:
            if self._is_past_the_recording():
                self.stop()
            self.refuse(
                f"the call in event {call.began} was cancelled or left without an outcome, and "
                "the code now waits for one; a timeout of the code's own cannot be played back"
            )

    def _patiently(self, polls: int) -> Generator[None]:
        """Go on until nothing has moved for this many polls."""
        idle, changes = 0, self._changes
        while idle < polls:
            yield
            idle, changes = (idle + 1 if changes == self._changes else 0), self._changes

    def _is_past_the_recording(self) -> bool:
        return self.is_over or (self._end == "cut" and not any(self._due()))

    def _due(self) -> Generator[RecordedCall]:
        # A wrap-up may be made after the code that is replayed.
        return (call for call in self._unasked[:] if call.inside is None and not call.wraps_up)

    def _awaited(self) -> Generator[RecordedCall]:
        return (c for c in self._unanswered if c.inside is None or c not in self._unasked)

    def _is_ready(self, call: RecordedCall) -> bool:
        return not any(other.ended < call.began for other in self._awaited())

    def _hint(self, call: RecordedCall) -> str:
        tools = (tool for tool in self._calls if tool.kind == "tool")
        is_within = any(tool.began < call.began and call.ended < tool.ended for tool in tools)
        return ", made while another tool ran, and perhaps by that tool" if is_within else ""

    def _diverge(self, strays: list[ReplayRequest]) -> None:
        if not (due := list(self._due())):
            what = f"the code went on to {strays[0]} where the recording has no more"
            self.differ(self.last, what, self._recording.ending(), strays[0].shown())
            return
        ready = [call for call in due if self._is_ready(call)] or due[:1]
        pairs = [(call, self._recording.asked(call), got) for call in ready for got in strays]
        call, recorded, got = min(pairs, key=lambda pair: _distance(*pair[1:]))
        what = f"the code made {got} where the recording has {recorded}{self._hint(call)}"
        if recorded.kind == got.kind and recorded.name in (None, got.name):
            subjects = {"model": "the model request", "invalid": "the invalid decision"}
            what = f"{subjects.get(got.kind, f'the call of {got.name}')} differs"
        self.differ((call.step, call.began), what, recorded.shown(), got.shown())


def _matches(call: RecordedCall, asked: ReplayRequest, key: bytes) -> bool:
    return call.key == key and call.kind == asked.kind and call.name in (None, asked.name)


def _has_no_outcome(call: RecordedCall) -> bool:
    if call.halts or call.kind not in ("model", "tool"):
        return False
    return call.outcome is None or getattr(call.outcome, "error_type", None) in INTERRUPTS


def _distance(recorded: ReplayRequest, got: ReplayRequest) -> tuple[bool, int]:
    unshared = set(lines_of(recorded.shown())) ^ set(lines_of(got.shown()))
    return recorded.kind != got.kind, len(unshared)
