"""The parts that `show` and `why` have in common."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from cli.options import command_line
from cli.terminal import clipped, heading, paragraph, say, table
from cli.views.actor import actor_words
from cli.views.audit import say_finding
from cli.views.decisions import say_waiting
from cli.views.formats import (
    STATUS_COLOURS,
    amount,
    at_length,
    counted,
    dollars,
    dollars_cell,
    moment,
    outcome,
    recorded,
    run_name,
    span,
)
from ledger.queries.run.calls import ModelCallFigures, ObservationItem, ToolCallItem
from ledger.queries.run.imported import ImportSummary
from ledger.queries.run.show import ShownRun
from ledger.queries.run.summary import RunDetails, RunSummary
from ledger.queries.run.why import RunExplanation
from projections.figures import total_if_known

_TOOL_OUTCOMES = {"tool_result": "result", "tool_error": "error"}
_MOST_ROWS = 20
_Row = TypeVar("_Row")
LiveRun = ShownRun | RunExplanation


def say_title(run: RunDetails) -> None:
    title = f"Run {run['id']} ({run['name']}): {outcome(run)}"
    say(title, STATUS_COLOURS.get(run["status"]), bold=True)


def say_fields(lines: Mapping[str, str | None]) -> None:
    for name, text in lines.items():
        if text:
            paragraph(text, f"  {name:<9}")


def placement(run: LiveRun) -> dict[str, str]:
    """Its route, and the way up to the run that began the task."""
    why = f": {run['route_why']}" if run["route_why"] else ""
    return {
        "route": run["route"] + why if run["route"] else "",
        "parent": ", under ".join(map(run_name, run["ancestors"])),
        "shared": "outside budgets and the breaker: it began in a fallback ledger"
        if run["outside_budgets"]
        else "",
    }


def spending(run: LiveRun | ImportSummary) -> str:
    """The run's own cost, and apart from it what its sub-runs cost."""
    own, below = _own_spending(run), run["descendants"]
    if run.get("unpriced_extras"):
        own += ", plus unpriced fees"
    if not below["model_calls"]:
        return own
    costs = run["cost_micros"], below["cost_micros"]
    held = f" ({dollars(below['held_micros'])} held)" if below["held_micros"] else ""
    theirs, total = amount(below["cost_micros"], "micros"), amount(total_if_known(costs), "micros")
    return f"{own}; its sub-runs {theirs}{held}; together {total}"


def _own_spending(run: RunSummary | ImportSummary) -> str:
    """The total, and its parts unless providers reported all of it."""
    bases = {
        "reported": run["reported_micros"],
        "estimated": run["estimated_micros"],
        "held": run["held_micros"],
    }
    parts = [f"{dollars(micros)} {basis}" for basis, micros in bases.items() if micros]
    if run["cost_micros"] is None and not run["unpriced_calls"]:
        return "unknown"
    if run["cost_micros"] is None:
        return "unknown: " + " + ".join([*parts, counted(run["unpriced_calls"], "unpriced call")])
    total = dollars(run["cost_micros"])
    if run["cost_micros"] == run["reported_micros"]:
        return total
    return parts[0] if len(parts) == 1 else f"{total} = {' + '.join(parts)}"


def standing_words(run: LiveRun) -> str | None:
    """How a run stands that neither halted nor waits."""
    last = moment(run["last_event_at"])
    match run["status"]:
        case "cancelled" if run["reason"] == "caller_cancelled":
            return "Cancelled by its caller, who hung up or stopped waiting for it."
        case "cancelled":
            return f"Cancelled by {run['cancelled_by'] or 'an operator who gave no name'}."
        case "failed" if run["recovered_at"]:
            return (
                f"Its process died, or stood still past its lease. Its last event was at {last}. "
                f"`recover` closed the run at {moment(run['recovered_at'])}, and charged any call "
                "in flight its worst case."
            )
        case "failed" if run["reason"] == "store_unavailable":
            return "The ledger's database was unavailable, so the run could not go on."
        case "failed" if run["reason"] == "no_guarded_call":
            return (
                "The command exited with code 0, but no model call came through the proxy. Any "
                "that it made were not guarded, and what they cost is unknown."
            )
        case "failed" if run["reason"] == "goal_failed":
            return "The agent gave up on its goal. No limit stopped it."
        case "failed":
            return f"The agent's own code raised {run['error_type'] or 'an error'}."
        case "interrupted":
            return (
                f"Its process ({run['owner']}) stopped renewing its lease without ending the run: "
                f"it was killed, is frozen or lost the database. Its last event was at {last}."
            )
        case "running":
            return f"Still running in {run['owner']}. Its last event was at {last}."
        case "idle":
            return f"Idle: nobody is in it, and it can be entered. Its last event was at {last}."
        case "completed" if run["finished_by"]:
            return f"Finished by {run['finished_by']}. Its last turn ended at {last}."
        case "completed":
            return f"Completed in {span(run['elapsed_ms'])}. No limit stopped it."
    return None


def say_ending(run: LiveRun) -> None:
    """How a run that did not halt stands."""
    if words := standing_words(run):
        paragraph(words)
    match run["status"]:
        case "cancelled" if run["reason"] != "caller_cancelled":
            if run["note"]:
                paragraph(at_length(run["note"]), "  note: ")
            if run["cancelled_actor"]:
                paragraph(actor_words(run["cancelled_actor"]), "  from: ")
        case "failed" if run["recovered_at"] or run["reason"] == "no_guarded_call":
            pass
        case "failed" if run["error"]:
            lead = "  reason: " if run["reason"] == "goal_failed" else "  error: "
            paragraph(at_length(run["error"]), lead)
        case "waiting" | "expired" if run["waiting_for"]:
            say_waiting(run["id"], run["waiting_for"])
        case "interrupted" if run["goal"]:
            say(f"To go on with it: driver.resume({run['id']!r})")
        case "interrupted":
            say(f"To close it: {command_line('recover ' + run['id'])}")
        case "completed" if run["finished_by"]:
            if run["note"]:
                paragraph(at_length(run["note"]), "  note: ")
        case "completed" if run["result"] and run["result"]["value"] is not None:
            clipped(recorded(run["result"]), "  result: ")


def say_observation(item: ObservationItem, lead: str) -> None:
    if item["kind"] == "invalid_decision":
        clipped(recorded(item["detail"]), f"{lead}invalid decision: ")
        return
    takes_none = item["arguments"] == {"value": None, "form": "exact"}
    arguments = "" if takes_none else f" {recorded(item['arguments'])}"
    under = " " * (len(lead) + 2)
    if item["kind"] == "policy_denied":
        clipped(arguments, f"{lead}denied {item['name']}")
        if item["reason"]:
            clipped(recorded(item["reason"]), f"{under}policy: ")
        return
    how = " (observed)" if item["observed"] else ""
    clipped(arguments, f"{lead}tool {item['name']}{how}")
    if item["asked_arguments"]:
        clipped(recorded(item["asked_arguments"]), f"{under}the model asked for: ")
    if item["basis"]:
        say(f"{under}cost: {_tool_cost(item)}")
    if item["paused"]:
        what = "approval" if item["paused"] == "approval" else "a result from outside"
        say(f"{under}paused for {what}")
    elif item["not_run"] and item["result"]:
        clipped(recorded(item["result"]), f"{under}did not run: ")
    elif item["unconfirmed"] and item["result"]:
        clipped(recorded(item["result"]), f"{under}not entered here, but the model was told: ")
    elif item["outcome"] is None or item["result"] is None:
        say(f"{under}outcome unknown")
    elif item["outcome"] == "interrupted":
        say(f"{under}outcome unknown: it was interrupted")
    elif item["overdue"] and item["timeout_ms"] is not None:
        say(f"{under}timed out after {span(item['timeout_ms'])}")
    else:
        late = f", late after {span(item['took_ms'] or 0)}" if item["late"] else ""
        clipped(recorded(item["result"]), f"{under}{_TOOL_OUTCOMES[item['outcome']]}{late}: ")
    if item["late_outcome"] and item["late_result"]:
        what = _TOOL_OUTCOMES.get(item["late_outcome"], "outcome")
        when = f"after {span(item['late_ms'] or 0)} (event {item['late_version']})"
        clipped(recorded(item["late_result"]), f"{under}late {what}, {when}: ")


def _tool_cost(tool: ToolCallItem) -> str:
    if tool["basis"] == "refused":
        return "none, since it did not run"
    basis = "" if tool["basis"] == "reported" else f" {tool['basis']}"
    return dollars(tool["cost_micros"]) + basis + (", overrun" if tool["overrun_micros"] else "")


def say_paid_tools(tools: Sequence[ToolCallItem]) -> None:
    rows = [
        [
            str(tool["call"]),
            str(tool["outcome_version"] or tool["version"]),
            dollars_cell(tool["cost_micros"]),
            dollars_cell(tool["overrun_micros"]),
            tool["basis"] or "",
            tool["name"],
        ]
        for tool in latest(tools, "call")
    ]
    table(
        [["CALL", "EVENT", "COST", "COST OVER", "BASIS", "TOOL"], *rows],
        right=range(5),
        indent="  ",
    )


def latest(items: Sequence[_Row], noun: str) -> Sequence[_Row]:
    """The end of a long list, after a line that says how much is left out."""
    if len(items) > _MOST_ROWS:
        say(f"  ({counted(len(items) - _MOST_ROWS, 'earlier ' + noun)} left out; --json has all)")
    return items[-_MOST_ROWS:]


def _say_stopped_turns(run: LiveRun) -> None:
    if run["stopped_turns"]:
        heading("Turns that were stopped, without ending the run")
    for turn in latest(run["stopped_turns"], "turn"):
        which = f"turn {turn['turn']}" if turn["turn"] else "an entry"
        why = turn["detail"] or (recorded(turn["error"]) if turn["error"] else "")
        paragraph(f"{outcome(turn)}: {why}", f"  {which}, event {turn['version']}: ")


def say_loose_ends(run: LiveRun) -> None:
    _say_stopped_turns(run)
    if holds := run["open_holds"]:
        heading("Open holds: these calls have no outcome, and may have been billed")
        rows = [
            [
                *call_cells(call),
                dollars_cell(call["cost_micros"]),
                span(call["age_ms"]),
                call["model"],
            ]
            for call in holds
        ]
        say_calls(["HELD", "AGE"], rows)
    if tools := run["unknown_tools"]:
        heading("Tools with an unknown outcome: check whether they took effect")
        for tool in tools:
            how = "asked for" if tool["observed"] else "started"
            when = f"  event {tool['version']}, {how} {span(tool['age_ms'])} ago: "
            clipped(f"{tool['name']} {recorded(tool['arguments'])}", when)
            if tool["basis"]:
                say(f"    cost: {_tool_cost(tool)}")
    if overruns := run["overruns"]:
        heading("Overruns: these calls used more than was held for them")
        rows = [
            [*call_cells(call), f"{call['overrun_tokens']:,}", _over_cost(call), call["model"]]
            for call in latest(overruns, "overrun")
        ]
        say_calls(["TOKENS OVER", "COST OVER"], rows)
    if run["tool_overruns"]:
        heading("Overruns: these tools cost more than was held for them")
        say_paid_tools(run["tool_overruns"])
    if unbounded := run["unbounded_calls"]:
        heading("Unbounded requests: the provider could add input that no hold covers")
        paragraph("model calls " + ", ".join(str(call["call"]) for call in unbounded), "  ")
    if extras := run["unpriced_extras"]:
        heading("Unpriced fees: no rate is known, so the cost leaves these out")
        for extra in latest(extras, "fee"):
            say(f"  model call {extra['call']}: {extra['unit']} x {extra['count']:,}")
    say_findings(run)


def say_findings(run: RunDetails) -> None:
    if run["findings"]:
        heading("This run fails its audit, so do not rely on the figures above")
    for finding in run["findings"]:
        say()
        say_finding(finding)


def call_cells(call: ModelCallFigures) -> list[str]:
    total = call["input_tokens"] + call["output_tokens"]
    return [str(call["call"]), str(call["outcome_version"] or call["version"]), f"{total:,}"]


def say_calls(columns: list[str], rows: list[list[str]]) -> None:
    """A table whose rows start with `call_cells` and end with the model."""
    header = ["CALL", "EVENT", "TOKENS", *columns, "MODEL"]
    table([header, *rows], right=range(len(header) - 1), indent="  ")


def _over_cost(call: ModelCallFigures) -> str:
    return dollars_cell(None if call["cost_micros"] is None else call["overrun_micros"])
