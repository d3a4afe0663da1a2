"""Split the recording of a keyed run, so that each turn plays like a run of its own."""

from collections.abc import Mapping
from copy import copy
from itertools import pairwise

from ledger.log.streams import LATEST
from ledger.replay.recorded_run import Recording
from projections import events as ev
from projections.approvals import Approval
from projections.run_state import RunState
from projections.state import apply, fold


def turns_of(whole: Recording) -> list[Recording]:
    """One recording for each entry, refused ones included. A run with no key has one."""
    if whole.state.started.key is None:
        return [whole]
    state, starts = fold([whole.state.started]), [1]
    endings: dict[int, RunState] = {}  # by the version at which each turn began
    answers: dict[int, Mapping[int, Approval]] = {}  # likewise
    for version, event in whole.entries[1:]:
        is_refused = isinstance(event, ev.HaltEvent) and event.request.kind in ("start", "turn")
        if state.is_idle and (is_refused or isinstance(event, ev.TurnStarted)):
            starts.append(version)
        apply(state, event)
        answers.setdefault(starts[-1], state.approval_state.answers)
        if isinstance(event, ev.RunFinished | ev.TurnEnded):
            endings.setdefault(starts[-1], _as_a_runs_end(state.copy(), event))
    turns = []
    for start, stop in pairwise([*starts, LATEST]):
        turns.append(turn := copy(whole))
        turn.start_version = start
        turn.state = endings.get(start, state)
        turn.answers = answers.get(start, {})
        turn.end_version = endings[start].version if start in endings else LATEST
        turn.calls = [call for call in whole.calls if start <= call.began < stop]
    return turns


def _as_a_runs_end(state: RunState, end: ev.RunFinished | ev.TurnEnded) -> RunState:
    if isinstance(end, ev.TurnEnded):
        shared = end.model_dump(include={"at", "status", "reason", "error_type", "error"})
        state.finished = ev.RunFinished(**shared, abandoned=end.abandoned)
        state.halt = state.turn.halt
    return state
