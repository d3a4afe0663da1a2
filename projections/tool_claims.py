"""Whether what an event says of a tool's running agrees with the events before it."""

from projections import events as ev
from projections.run_state import RunState


def objection_to_tool_event(state: RunState, event: ev.Event) -> str | None:
    """Why the gate cannot have written this event, or None."""
    if isinstance(event, ev.ToolStarted) and event.taken_for_answer:
        has_own_terms = event.price_micros or event.name in state.limits.tools
        if state.started.rules < 2 or not event.observed or has_own_terms:
            return f"{event.name} cannot have been taken for an answer"
    if not isinstance(event, (ev.ToolFinished, ev.ToolPaused)):
        return None
    if (tool := state.open_tools.get(event.call)) is None:
        return None  # the fold refuses it
    is_old = state.started.rules < 2
    match event:
        case ev.ToolPaused(signal=ev.REVIEW, deferred=False) if not (
            is_old or tool.is_running or tool.paused
        ):
            return None
        case ev.ToolPaused() if is_old or not tool.is_running:
            return f"tool call {event.call} cannot pause here"
        case ev.ToolFinished() if event.not_run or event.unconfirmed:
            if is_old or tool.is_running:
                return f"tool call {event.call} cannot be said not to have been entered"
            if event.not_run and event.outcome != "tool_error":
                return f"tool call {event.call} did not run, so it has no result"
            if event.not_run == "approval" and state.started.key is None:
                return "only a keyed run holds a tool back for approval"
            if event.not_run == "run_ended" and not state.ended:
                return "the run had not ended"
            if event.not_run == "turn_ended" and not state.is_turn_cut_short:
                return "no turn had been cut short"
    return None


def objection_to_grant(state: RunState, event: ev.Event) -> str | None:
    """Why a tool that no driver started lacked a person's leave, or None."""
    match event:
        case ev.ToolStarted(index=None, observed=False):
            name, arguments = event.name, event.arguments
        case ev.ToolEntered() if event.call in state.open_tools:
            started = state.open_tools[event.call].started
            name, arguments = started.name, event.arguments or started.arguments
        case _:
            return None
    approvals = state.approval_state
    if event.approval is None:
        return f"{name} needed a grant" if approvals.needs_grant(name, arguments) else None
    grant = approvals.answers.get(event.approval)
    if grant is None or not grant.allows(name, arguments, event.at, state.limits.grant_ttl):
        return f"approval {event.approval} is no unused, unexpired grant for these arguments"
    return None
