"""How a run passes to a new owner: after a person's decision, or after its lease has lapsed."""

from contextlib import suppress
from typing import NamedTuple

from ledger.gate import operations
from ledger.gate.call_results import ToolReturn
from ledger.gate.draft import Draft, Refused
from ledger.gate.writer import RunWriter
from ledger.log.ids import new_owner
from ledger.log.json_value import to_json
from ledger.log.leases import drop_lease, find_lapse, take_lease
from ledger.log.store import Store
from projections import events as ev
from projections.requests import ApprovalCheck

DIED = "the process died, or stood still past its lease"
UNKNOWN_OUTCOME = "the tool was interrupted, and nobody knows whether it took effect"


class Recovery(NamedTuple):
    """What was closed for a dead process."""

    model_calls: tuple[int, ...]
    tool_calls: tuple[int, ...]
    ended: bool
    ended_turn: bool = False


def claim(writer: RunWriter) -> bool:
    """Make this process the run's owner. False while a person or a live process has the run."""
    store, owner = writer.context.store, new_owner()

    def operation(draft: Draft) -> bool:
        approval_state, lapse = draft.state.approval_state, None
        if draft.state.ended:
            return False
        is_free = approval_state.paused or draft.state.is_reopened
        if not is_free and (lapse := find_lapse(store, draft.run_id)) is None:
            return False
        if lapse is not None:
            if not _take_over(draft, owner, lapse):
                return False
        else:
            draft.check_or_halt(ApprovalCheck())
            if approval_state.approval is not None and approval_state.approval.decided is None:
                return False
            draft.add(ev.RunResumed(at=draft.at, owner=owner))
        draft.rows.also(take_lease(store, draft.run_id, owner))
        return True

    claimed = writer.commit(operation)
    writer.owner = owner if claimed else None
    return claimed


def recover(writer: RunWriter) -> Recovery | None:
    """Close what a dead process left open. A driven or keyed run can go on; any other ends."""

    def operation(draft: Draft) -> Recovery | None:
        state = draft.state
        calls = tuple(n for n, call in state.open_calls.items() if call.counted.basis == "held")
        if state.status != "running":
            # It has no lease to tell by. A real outcome that still comes replaces the estimate.
            paid = tuple(state.held_tools)
            operations.close_held_calls(draft, DIED)
            paid = tuple(call for call in paid if call not in state.held_tools)
            return Recovery(calls, paid, ended=False) if calls or paid else None
        if state.started.key is not None:
            tools = tuple(call for call, tool in state.open_tools.items() if tool.is_running)
            was_lost = end_lost_turn(draft, writer.context.store)
            return Recovery(calls, tools, ended=False, ended_turn=True) if was_lost else None
        tools = tuple(call for call, tool in state.open_tools.items() if tool.paused is None)
        ends = not state.started.is_driven
        lapse = find_lapse(writer.context.store, draft.run_id)
        if lapse is None or not (calls or tools or ends):
            return None
        if not _take_over(draft, new_owner(), lapse, recovery=True):
            return Recovery(calls, tools, ended=True)
        if ends:
            error = draft.store_content(to_json(DIED))
            reason = "process_lost" if state.started.rules >= 2 else "agent_error"
            draft.add(
                ev.RunFinished(
                    at=draft.at, status="failed", reason=reason, error=error, abandoned=True
                )
            )
        else:
            draft.rows.also(drop_lease(draft.run_id))
        return Recovery(calls, tools, ends)

    return writer.commit(operation)


def end_lost_turn(draft: Draft, store: Store) -> bool:
    """Leave a keyed run idle, if the lease of its turn has lapsed."""
    if (lapse := find_lapse(store, draft.run_id)) is None:
        return False
    operations.close_held_calls(draft, DIED)
    _interrupt(draft, [call for call, tool in draft.state.open_tools.items() if tool.is_running])
    error, reason = draft.store_content(to_json(DIED)), "process_lost"
    draft.add(ev.TurnEnded(at=draft.at, status="failed", reason=reason, error=error, lapse=lapse))
    return True


def _take_over(draft: Draft, owner: str, lapse: ev.Lapse, *, recovery: bool = False) -> bool:
    """False if an unused grant had expired, which ends the run. Open work is closed either way."""
    with suppress(Refused):
        draft.check_or_halt(ApprovalCheck())
        draft.add(ev.RunResumed(at=draft.at, owner=owner, lapse=lapse, recovery=recovery))
    operations.close_held_calls(draft, DIED)
    _interrupt(draft, [n for n, tool in draft.state.open_tools.items() if tool.paused is None])
    return not draft.state.ended


def _interrupt(draft: Draft, calls: list[int]) -> None:
    for call in calls:
        tool = draft.state.open_tools[call]
        # The digest stands in for the arguments, which may not have been kept.
        arguments, result = to_json(tool.started.arguments), to_json(UNKNOWN_OUTCOME)
        operations.finish_tool(
            draft, call, arguments, ToolReturn("interrupted", result), overdue=True
        )
