"""The rows that each event changes. A live commit and `rebuild` both come through here."""

from typing import Any, assert_never

from ledger.log.statements import RowChanges, sql_time
from projections import events as ev
from projections.excess import excess_of
from projections.figures import run_figures
from projections.requests import ToolRequest
from projections.run_state import RunState
from projections.values import label


def add_run(rows: RowChanges, run_id: str, started: ev.RunStarted, user_id: object) -> None:
    """Add a new run's rows. `user_id` is what its content holds of the user, if anything."""
    rows.insert(
        "run_rows",
        {"id": run_id},
        name=started.name,
        route=started.route,
        outside_budgets=started.outside_budgets or None,
        parent_id=next(iter(started.ancestors), None),
        user_id=None if user_id is None else label(user_id),
        user_key=started.user_key,
        started_at=sql_time(started.at),
    )
    for key, value in started.tags.items():
        rows.insert("run_tags", {"run_id": run_id, "key": key}, value=value)


def update_run(rows: RowChanges, run_id: str, state: RunState) -> None:
    key, now = {"id": run_id}, sql_time(state.now)
    figures = run_figures(state)
    rows.update(
        "run_rows", key, status=state.status, last_event_at=now, events=state.version, **figures
    )
    if state.started.key is not None:
        halted = sum(state.halted_turns.values())
        rows.update("run_rows", key, turns=state.turn.number, halted_turns=halted)
    # Only now, because naming an indexed column makes SQLite rewrite that index's page.
    if state.finished is not None:
        ended_at = sql_time(state.started.at + state.elapsed)
        rows.update("run_rows", key, reason=state.finished.reason, finished_at=ended_at)


def add_event(rows: RowChanges, run_id: str, before: RunState, event: ev.Event) -> None:
    if not ev.is_run_event(event):
        return
    at = sql_time(event.at if event.at > before.now else before.now)
    match event:  # the commonest come first
        case ev.StepStarted():
            rows.insert("steps", {"run_id": run_id, "step": event.step}, started_at=at)
        case ev.StepFinished():
            rows.update("steps", {"run_id": run_id, "step": event.step}, finished_at=at)
        case ev.ModelDispatched():
            rows.insert(
                "model_calls",
                {"run_id": run_id, "call": event.call},
                step=event.step,
                attempt=event.attempt,
                model=event.request.model,
                provider=event.provider,
                started_at=at,
                **vars(event.hold),
            )
        case ev.ModelCompleted() | ev.ModelFailed():
            key = {"run_id": run_id, "call": event.call}
            rows.update("model_calls", key, finished_at=at, **_outcome_columns(event))
            _add_excess(rows, key, before, event, at)
        case ev.ToolStarted():
            rows.insert(
                "tool_calls",
                {"run_id": run_id, "call": event.call},
                step=event.step,
                name=event.name,
                observed=event.observed,
                effect=event.effect,
                started_at=at,
                **(
                    {"basis": "held", "cost_micros": event.price_micros}
                    if event.price_micros
                    else {}
                ),
            )
        case ev.ToolFinished():
            key = {"run_id": run_id, "call": event.call}
            rows.update(
                "tool_calls",
                key,
                finished_at=at,
                outcome=event.outcome,
                overdue=event.overdue,
                **_unentered_columns(before, event),
                **_charge_columns(event.charge, at),
            )
        case ev.RunFinished() | ev.TurnEnded():
            for step in before.open_steps:
                rows.update("steps", {"run_id": run_id, "step": step}, finished_at=at)
        case ev.RunReopened():
            reopenings = len(before.lifted_halts) + 1
            rows.update(
                "run_rows", {"id": run_id}, reason=None, finished_at=None, reopenings=reopenings
            )
        case ev.RunResumed() if before.is_reopened:
            for cut in before.cut_steps:
                rows.update("steps", {"run_id": run_id, "step": cut.step}, finished_at=None)
        case ev.CallRepriced(tool=True):
            key = {"run_id": run_id, "call": event.call}
            rows.update("tool_calls", key, cost_micros=event.cost_micros)
        case ev.CallRepriced():
            key = {"run_id": run_id, "call": event.call}
            rows.update("model_calls", key, cost_micros=event.cost_micros)
            if event.change_micros < 0:  # what it taught later holds came from the wrong price
                rows.update("model_excesses", key, cost_percent=0, nanos_per_token=0)
        case ev.ToolEntered():
            key = {"run_id": run_id, "call": event.call}
            rows.update("tool_calls", key, observed=False, started_at=at, paused=None)
        case ev.ToolPaused():
            key = {"run_id": run_id, "call": event.call}
            rows.update("tool_calls", key, paused="deferred" if event.deferred else "approval")
        case ev.ToolReturned():
            key = {"run_id": run_id, "call": event.call}
            rows.update(
                "tool_calls", key, late_outcome=event.outcome, **_charge_columns(event.charge, at)
            )
        case ev.ToolSettled():
            if columns := _charge_columns(event.charge, at):
                rows.update("tool_calls", {"run_id": run_id, "call": event.call}, **columns)
        case ev.LimitObserved():
            rows.insert(
                "observed_limits",
                {"run_id": run_id, "version": before.version + 1},
                limit_name=event.limit,
                scope=event.scope,
                reason=event.reason,
                cause=event.cause,
                observed_at=at,
                calls_before=before.model_calls,
            )
        case ev.PolicyDecided() | ev.ApprovalDecided() | ev.HaltEvent():
            for place, refused in enumerate(_refused_tools(before, event)):
                where = {"run_id": run_id, "version": before.version + 1, "place": place}
                rows.insert(
                    "tool_refusals", where, after_call=before.tool_calls, refused_at=at, **refused
                )
        case (
            ev.RunStarted()
            | ev.RunResumed()
            | ev.TurnEvent()
            | ev.DecisionMade()
            | ev.BudgetsBound()
            | ev.DecisionInvalid()
            | ev.ApprovalRequested()
            | ev.RetryScheduled()
            | ev.ChildEvent()
            | ev.StepImported()
            | ev.Amendment()
            | ev.EndImported()
            | ev.LimitApproached()
        ):
            pass  # at most the run's own row changes, or the importer writes the rows
        case _:
            assert_never(event)


def _unentered_columns(before: RunState, event: ev.ToolFinished) -> dict[str, Any]:
    columns: dict[str, Any] = {"not_run": event.not_run} if event.not_run else {}
    if event.unconfirmed:
        columns["unconfirmed"] = True
    if (tool := before.open_tools.get(event.call)) is not None and tool.paused is not None:
        columns |= {"paused": None, "observed": True}
    return columns


def _charge_columns(charge: ev.ToolCharge | None, at: object) -> dict[str, Any]:
    return (
        {} if charge is None else {"charged_at": at, **charge.model_dump(exclude={"provisional"})}
    )


def _add_excess(
    rows: RowChanges, key: dict[str, Any], before: RunState, event: ev.ModelOutcome, at: str
) -> None:
    call = before.open_calls.get(event.call)
    if call is None or before.started.rules < 2 or not isinstance(event, ev.ModelCompleted):
        return
    if (excess := excess_of(call.dispatched, event, event.charge)) is not None:
        rows.insert("model_excesses", key, finished_at=at, **excess._asdict())


def _refused_tools(before: RunState, event: ev.Event) -> list[dict[str, Any]]:
    fields, approval = {"step", "name", "effect"}, before.approval_state.approval
    match event:
        case ev.PolicyDecided(decision="deny" | "abort"):
            cause = "policy_denied" if event.decision == "deny" else "policy_abort"
            return [event.model_dump(include=fields) | {"cause": cause}]
        case ev.ApprovalDecided(decision="rejected" | "expired") if approval is not None:
            cause = f"approval_{event.decision}"
            return [approval.requested.model_dump(include=fields) | {"cause": cause}]
        case ev.HaltEvent(request=ToolRequest(names=names)):
            step = max(before.open_steps, default=None)
            return [{"step": step, "name": name, "cause": event.reason} for name in names]
    return []


def _outcome_columns(event: ev.ModelCompleted | ev.ModelFailed) -> dict[str, Any]:
    columns = {"request_id": event.request_id, **vars(event.charge)}
    if isinstance(event, ev.ModelFailed):
        return columns | {"outcome": event.outcome, "status": event.status}
    return columns | {
        "outcome": "answered",
        "served_model": event.served_model,
        "stated_micros": event.stated_micros,
        "pending_id": event.pending_id,
        "overrun_tokens": event.overrun_tokens,
        "overrun_micros": event.overrun_micros,
    }
