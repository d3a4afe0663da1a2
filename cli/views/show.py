"""A run, step by step."""

from collections.abc import Mapping

from cli.options import command_line
from cli.terminal import clipped, heading, paragraph, say, to_json
from cli.views.charges import charge_grounds
from cli.views.decisions import ending_words, say_intervention_item
from cli.views.formats import counted, dollars, moment, recorded, run_name, span, tokens
from cli.views.run import (
    placement,
    say_ending,
    say_fields,
    say_loose_ends,
    say_observation,
    say_title,
    spending,
)
from cli.views.sub_runs import say_tree
from ledger.queries.rows import ms_between
from ledger.queries.run.calls import stands_out_as_overrun
from ledger.queries.run.show import ShownRun
from ledger.queries.run.timeline import ModelCallItem, RepeatItem, StepItem, TimelineItem

_BASES = {"held": " held", "estimated": " estimated"}
_ENDINGS = {"complete": "to finish", "fail": "to give up"}


def say_timeline(run: ShownRun) -> None:
    say_title(run)
    _say_summary(run)
    if run["timeline"]:
        heading(f"{'EVENT':>5}  {'AFTER':>7}")
    for item in run["timeline"]:
        after_ms = ms_between(run["started_at"], item["at"])
        _say_item(item, f"{item['version']:>5}  {span(after_ms):>7}  ")
    say()
    stop = run["intervention"]
    if detail := run["detail"] or (ending_words(stop) if stop else None):
        lead = "Its last turn was halted" if run["status"] == "idle" else run["status"].capitalize()
        paragraph(f"{lead}: {detail.rstrip('.')}.", colour="yellow")
        say(f"For the proof: {command_line('why ' + run['id'])}")
    else:
        say_ending(run)
    if run["tree"]:
        say_tree(run["tree"])
    say_loose_ends(run)


def _say_summary(run: ShownRun) -> None:
    failed = f" ({run['failed_tool_calls']:,} failed)" if run["failed_tool_calls"] else ""
    limits = {name: value for name, value in run["limits"].model_dump(mode="json").items() if value}
    if not limits.pop("enforce", False):
        limits["enforce"] = False
    for tool, own in limits.pop("tools", {}).items():
        limits |= {f"{tool}.{name}": value for name, value in own.items() if value}
    projected = any(
        item.get("basis") in _BASES or (item.get("estimated") and item.get("model_calls"))
        for item in run["timeline"]
        if item["kind"] != "tool_call"
    )
    lines = {
        "started": moment(run["started_at"]),
        **placement(run),
        "time": f"{span(run['elapsed_ms'])} elapsed, {span(run['active_ms'])} active",
        "turns": f"{run['turns']:,}" if run["turns"] else None,
        "work": f"{counted(run['steps'], 'step')}, {counted(run['model_calls'], 'model call')}, "
        f"{counted(run['tool_calls'], 'tool call')}{failed}",
        "tokens": tokens(run) + (", with holds or estimates" if projected else ""),
        "cost": spending(run),
        "user": recorded(run["user"]) if run["user"] else None,
        "tags": _pairs(run["tags"]),
        "limits": _pairs(limits),
    }
    if run["goal"]:
        clipped(recorded(run["goal"]), f"  {'goal':<9}")
    say_fields(lines)


def _pairs(values: Mapping[str, object]) -> str:
    return ", ".join(
        f"{name}={value if isinstance(value, str) else to_json(value)}"
        for name, value in values.items()
    )


def _say_item(item: TimelineItem, margin: str) -> None:
    is_outside_steps = item["kind"] != "repeat" and item["step"] is None
    lead = margin if is_outside_steps else margin + "  "
    match item["kind"]:
        case "step":
            _say_step(item, margin)
        case "model_call":
            _say_model_call(item, lead)
        case "turn":
            say(f"{margin}turn {item['turn']}", bold=True)
        case "retry":
            say(f"{lead}retry after a wait of {span(item['wait_ms'])}")
        case "repeat":
            _say_repeat(item, margin if item["of"] == "step" else lead)
        case "sub_run":
            clipped(run_name(item), f"{lead}sub-run ")
        case "tool_call" | "policy_denied" | "invalid_decision":
            say_observation(item, lead)
        case _:
            say_intervention_item(item, lead)


def _say_step(step: StepItem, margin: str) -> None:
    decided = _ENDINGS[step["ending"]] if step["ending"] else ""
    match step["calls"]:
        # A lone call has a line of its own, unless it never came to start.
        case {"value": list(calls)} if len(calls) > 1 or step["refused"]:
            names = (recorded({"value": call, "form": "exact"}, chat=True) for call in calls)
            decided = "on " + ", ".join(name.removeprefix("use ") for name in names)
    if decided:
        clipped(decided, f"{margin}step {step['step']}: decided ")
    else:
        say(f"{margin}step {step['step']}", bold=True)
    if step["refused"]:
        under = " " * (len(margin) + 2)
        say(f"{under}opened only for a {step['refused']} call that was refused", "yellow")


def _say_model_call(call: ModelCallItem, lead: str) -> None:
    parts = [f"attempt {call['attempt']}"] if call["attempt"] > 1 else []
    if call["outcome"] != "answered":
        status = f" (HTTP {call['status']})" if call["status"] else ""
        parts.append((call["outcome"] or "no outcome") + status)
    if call["basis"] == "refused":
        parts.append("not charged")
    else:
        parts += tokens(call), dollars(call["cost_micros"]) + _BASES.get(call["basis"], "")
    if call["took_ms"]:
        parts.append(span(call["took_ms"]))
    if stands_out_as_overrun(call):
        parts.append("overrun")
    paragraph(f"model {call['model']}: {', '.join(parts)}", lead)
    if grounds := charge_grounds(call):
        paragraph(grounds, f"{' ' * len(lead)}  charge: ")
    for extra in call["extras"]:
        cost = dollars(extra["cost_micros"])
        cost += ", not in the cost" if extra["cost_micros"] is None else " of the cost"
        paragraph(f"{extra['unit']} x {extra['count']:,}, {cost}", f"{' ' * len(lead)}  fee: ")
    for name, said in (
        ("prompt", call["prompt"]),
        ("reply", call["reply"]),
        ("error", call["error"]),
    ):
        if said and said["value"] is not None:
            clipped(recorded(said, chat=True), f"{' ' * len(lead)}  {name}: ")


def _say_repeat(repeat: RepeatItem, lead: str) -> None:
    noun, first, last = repeat["of"].replace("_", " "), repeat["first"], repeat["last"]
    which = f"{noun} {first}" if first == last else f"{noun}s {first}-{last}"
    block = f"the {noun}" if repeat["period"] == 1 else f"the {repeat['period']} {noun}s"
    paragraph(f"{which}: {block} above, {counted(repeat['times'], 'more time')}", lead, "yellow")
    cost = dollars(repeat["cost_micros"]) + (" with estimates" if repeat["estimated"] else "")
    if repeat["model_calls"]:
        calls = counted(repeat["model_calls"], "model call")
        paragraph(f"{calls}: {tokens(repeat)}, {cost}", " " * (len(lead) + 2))
    elif repeat["cost_micros"]:
        paragraph(f"cost: {cost}", " " * (len(lead) + 2))
