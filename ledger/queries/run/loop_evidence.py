"""The batches that a run repeated, and what was left out when they were compared."""

from collections.abc import Mapping
from typing import TypedDict

from ledger.queries.run.calls import ObservationItem, Observed, describe_observation
from ledger.queries.run.history import History
from projections.halts import Halt
from projections.requests import Request, StepRequest
from projections.run_state import RunState


class LoopEvidence(TypedDict):
    batches: list[list[ObservationItem]]  # oldest first
    ignored: list[str]


def loop_evidence(
    history: History, halt: Halt, request: Request, before: RunState, seen: Mapping[int, Observed]
) -> LoopEvidence | None:
    """None unless tool calls were repeated. `seen` has each by the event that the fold names."""
    if not (halt.period and halt.events and isinstance(request, StepRequest)):
        return None
    count = halt.settled * halt.period
    for line in before.streaks.met_by(request.place):
        if line.streaks.versions(count) == halt.events:
            batches = [
                [
                    describe_observation(history, version, seen[version])
                    for version in entry.versions or (entry.version,)
                    if version in seen
                ]
                for entry in line.streaks.recent[-count:]
            ]
            calls = (item for batch in batches for item in batch)
            ignored = {n for c in calls if c["kind"] != "invalid_decision" for n in c["ignored"]}
            return {"batches": batches, "ignored": sorted(ignored)}
    return None
