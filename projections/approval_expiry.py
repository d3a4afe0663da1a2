"""Tell that an approval has expired, before any process has recorded it."""

from datetime import datetime

from projections.durations import MILLISECOND
from projections.requests import ApprovalCheck
from projections.rules import gauges
from projections.run_state import RunState


def expired_at(state: RunState, now: datetime) -> datetime | None:
    """When a waiting run's request or unused grant expired. None if by `now` it has not."""
    approval = state.approval_state.approval
    if state.status != "waiting" or approval is None:
        return None
    for ttl in gauges(state, ApprovalCheck(), now):
        if ttl.fires and ttl.value is not None:
            return approval.since + ttl.value * MILLISECOND
    return None
