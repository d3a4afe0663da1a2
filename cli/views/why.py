"""Why a run halted, or how near it came."""

from itertools import groupby

from cli.terminal import heading, paragraph, say, table
from cli.views.charges import charge_grounds
from cli.views.decisions import say_intervention
from cli.views.formats import amount, amount_cell, counted, dollars_cell, level, moment
from cli.views.loop_evidence import event_of, say_loop
from cli.views.observed_limits import say_notices
from cli.views.run import (
    call_cells,
    latest,
    placement,
    say_calls,
    say_ending,
    say_loose_ends,
    say_observation,
    say_paid_tools,
    say_title,
    spending,
)
from cli.views.shared_halt import say_shared_causes, shared_rule
from ledger.queries.run.calls import ObservationItem
from ledger.queries.run.why import HaltExplanation, Peak, RunExplanation
from projections.durations import format_duration
from projections.figures import total_if_known
from projections.halts import Halt
from projections.requests import Request

_WORST_CASE = (
    "A model call is refused if what is settled, what is held for calls in flight and its own "
    "worst case would together pass the run's {} limit."
)
# These only put `projections.rules` into words. The figures come from the replay.
_RULES = {
    "max_steps": "A step is refused once the run has taken as many as its limit.",
    "max_consecutive_tool_failures": "A step is refused after too many failures in a row.",
    "loop_threshold": "A step is refused once a tool has given the same result for the same "
    "arguments too many times in a row.",
    "cycle_threshold": "A step is refused once the same sequence of tool calls and results has "
    "come too many times in a row.",
    "max_active_time": "Nothing starts once the time spent in steps reaches the limit.",
    "max_elapsed_time": "Nothing starts once the time since the run began reaches the limit.",
    "max_model_calls": "A model call is refused once the run has made as many attempts as its "
    "limit, whatever their outcomes.",
    "max_total_tokens": _WORST_CASE.format("token"),
    "max_cost": _WORST_CASE.format("cost"),
    "max_tool_calls": "Tools are refused if starting them would pass the run's limit.",
    "max_calls": "A tool is refused if starting it would pass its own limit.",
    "max_retries": "A failed model call is not tried again once its retries are used up.",
    "max_retry_after": "A run does not wait longer for a provider than it is allowed to.",
    "deadline": "A run does not wait for a retry that would reach the caller's deadline.",
    None: "A run stops when a provider reports usage that cannot be true.",
}
_REFUSED = {
    "start": "the start of the run",
    "turn": "the start of a turn",
    "approval": "going on after an approval",
    "step": "the next step",
    "retry": "a wait for a retry",
    "proceed": "going on with work that was already counted",
    "usage": "handing the reply to the agent",
    "exit": "ending the run in any other way",
}
_SAME_NUMBERS = "the log gives the same reason and numbers"
_BAR_CELLS = 10


def say_explanation(run: RunExplanation) -> None:
    say_title(run)
    for name, text in placement(run).items():
        paragraph(text, f"  {name:<7}")
    say()
    if run["halt"]:
        if run["status"] == "idle":
            paragraph("This halt ended only its last turn. The run can be entered again.")
        _say_halt(run["halt"], confirmed=run["confirmed"])
        if run["limits"].wrap_up_cost and run["halt"]["recorded"].limit == "max_cost":
            paragraph("What is held includes wrap_up_cost, which is set aside for a last call.")
    elif run["intervention"]:
        say_intervention(run["intervention"])
        is_expiry = run["intervention"]["decision"] == "expired"
        agreement = _SAME_NUMBERS if is_expiry else "nothing started after this decision"
        _say_replay(agreement, confirmed=run["confirmed"])
        paragraph(spending(run), "Cost     ")
    else:
        say_ending(run)
        spent = "unknown" if run["reason"] == "no_guarded_call" else spending(run)
        paragraph(spent, "Cost     " if run["waiting_for"] else "Cost: ")
        _say_nearness(run["nearness"])
    say_notices(run["notices"])
    say_loose_ends(run)


def _say_replay(agreement: str, *, confirmed: bool) -> None:
    if confirmed:
        paragraph(f"confirms this: {agreement}", "Replay   ", "green")
    else:
        say("Replay   does NOT confirm this run: see the findings below", "red")


def rule_words(event: HaltExplanation) -> str:
    halt = event["replayed"] or event["recorded"]
    rule = shared_rule(halt) or _RULES.get(halt.limit, halt.reason)
    if halt.cause == "empty_replies":
        rule = "A step is refused after too many replies in a row with no text and no tool call."
    if event["request"].kind == "tool":
        rule = rule.replace("A model call", "A paid tool")
    return rule


def has_arithmetic(event: HaltExplanation) -> bool:
    """Whether the halt is a sum worth setting out, or replay gives other numbers."""
    halt = event["replayed"] or event["recorded"]
    is_a_sum = halt.unit in ("micros", "tokens", "runs") and halt.scope != "breaker"
    return is_a_sum or event["replayed"] != event["recorded"]


def _say_halt(event: HaltExplanation, *, confirmed: bool) -> None:
    halt = event["replayed"] or event["recorded"]
    paragraph(rule_words(event), "Rule     ")
    paragraph(refused_words(event["request"], event["max_output_tokens"]), "Refused  ")
    say(f"When     {moment(event['at'])}, event {event['version']}")
    if event["detail"]:
        paragraph(event["detail"], "Because  ")
    if event["unreadable"]:
        paragraph(f"is not possible: {event['unreadable']}", "Replay   ", "red")
    else:
        _say_replay(_SAME_NUMBERS, confirmed=confirmed)
        if has_arithmetic(event):
            _say_arithmetic(event["recorded"], event["replayed"])
    say_shared_causes(event, halt)
    if event["calls"]:
        heading("This run's own model calls" if event["shares"] else "The model calls behind it")
        rows = [
            [*call_cells(call), dollars_cell(call["cost_micros"]), call["basis"], call["model"]]
            for call in latest(event["calls"], "call")
        ]
        say_calls(["COST", "BASIS"], rows)
        for call in event["calls"][-len(rows) :]:
            if grounds := charge_grounds(call):
                paragraph(grounds, f"Call {call['call']}: ")
    if event["paid_tools"]:
        heading("This run's own paid tools" if event["shares"] else "The paid tools behind it")
        say_paid_tools(event["paid_tools"])
    if event["loop"] and halt.period:
        say_loop(event["loop"], halt.period)
    elif event["observations"]:
        heading("The observations behind it")
        _say_observations(event["observations"])


def refused_words(request: Request, cap: int | None) -> str:
    if request.kind == "model":
        parts = [
            f"an estimated {counted(request.input_tokens, 'input token')}",
            "no output cap" if cap is None else f"an output cap of {cap:,}",
        ]
        if cap is not None and request.choices > 1:
            parts[-1] += f" for each of {request.choices:,} choices"
        parts += (f"{unit} x {count:,}" for unit, count in request.extras.items())
        unbounded = "; the provider can add more input" if request.unbounded else ""
        return f"a call to {request.model}, with {' and '.join(parts)}{unbounded}"
    if request.kind == "tool":
        return f"{counted(len(request.names), 'tool call')}: {', '.join(request.names)}"
    return _REFUSED[request.kind]


def _say_arithmetic(recorded: Halt, replayed: Halt | None) -> None:
    def column(title: str, halt: Halt | None) -> list[str]:
        if halt is None:
            return [title, "admitted", *[""] * 5]
        parts = [halt.settled, halt.held, halt.requested]
        figures = [*parts, total_if_known(parts), halt.value]
        scope = "ancestor" if halt.scope.startswith("ancestor:") else halt.scope
        return [title, *(amount_cell(figure, halt.unit) for figure in figures), scope]

    say()
    names = ["", "  settled", "+ held", "+ requested", "= total", "  limit", "  scope"]
    columns = names, column("RECORDED", recorded), column("REPLAYED", replayed)
    table(list(zip(*columns, strict=True)), right={1, 2}, indent="  ")


def _say_observations(observations: list[ObservationItem]) -> None:
    shown = latest(observations, "observation")
    for _, alike in groupby(shown, key=lambda item: item.get("fingerprint") or event_of(item)):
        group = list(alike)
        paragraph(", ".join(map(event_of, group)), "  event " if len(group) == 1 else "  events ")
        say_observation(group[-1], "    ")


def _say_nearness(peaks: list[Peak]) -> None:
    heading("How near each limit came, counting each call's worst case while it was held")
    groups: dict[str, list[Peak]] = {"": []}
    for near in sorted(peaks, key=lambda near: near["value"] is None):
        groups.setdefault(_owner(near), []).append(near)
    for owner, group in groups.items():
        rows = [_nearness_cells(near) for near in group]
        if owner:
            say()
            paragraph(f"Of {owner}, as this run saw it", "  ")
            table(rows, right={1, 2, 3}, indent="    ", header=False)
        else:
            table([["LIMIT", "PEAK", "SET TO", "USED", ""], *rows], right={1, 2, 3}, indent="  ")
    if any(near["value"] and (near["peak"] or 0) >= near["value"] for near in peaks):
        paragraph("A limit at 100% or more halts a run only when a later request meets it.")


def _owner(near: Peak) -> str:
    """Whose limit it is, or nothing for the run's own."""
    kind, _, name = near["scope"].partition(":")
    if kind == "budget":
        per = f", per {near['per']}," if near["per"] else ""
        if near["calendar"]:
            return f"budget {name}{per} each {near['calendar']}"
        return f"budget {name}{per} over {format_duration(near['window_ms'] or 0)}"
    return f"ancestor {name}" if kind == "ancestor" else ""


def _nearness_cells(near: Peak) -> list[str]:
    peak, value, unit = near["peak"], near["value"], near["unit"]
    name = near["limit"] + (f" ({near['scope']})" if near["scope"].startswith("tool:") else "")
    used = ["", ""]
    if value and peak is not None:
        bar = "#" * min(_BAR_CELLS, peak * _BAR_CELLS // value)
        used = [f"{peak * 100 // value}%", bar.ljust(_BAR_CELLS, ".")]
    return [name, level(peak, unit), "off" if value is None else amount(value, unit), *used]
