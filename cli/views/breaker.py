"""The breaker: its state, and the window's figures beside the thresholds."""

from cli.options import command_line
from cli.terminal import paragraph, say, table
from cli.views.actor import actor_words
from cli.views.formats import counted, moment
from ledger.queries.budgets import BreakerSettings, BreakerStatus
from projections.durations import format_duration
from projections.halts import Unit, format_amount


def breaker_terms(breaker: BreakerSettings) -> str:
    parts = []
    if millisteps := breaker["max_average_millisteps"]:
        parts.append(f"{format_amount(millisteps, 'millisteps')} steps a run")
    if micros := breaker["max_cost_per_hour_micros"]:
        parts.append(f"{format_amount(micros, 'micros')} an hour")
    thresholds = " or ".join(parts)
    if not thresholds:
        return "no thresholds, so only an operator opens it"
    runs = f", with {counted(breaker['min_runs'], 'run')} or more" if breaker["min_runs"] else ""
    window = format_duration(breaker["window_ms"])
    return f"opens above {thresholds} over {window}{runs}; cool-down {_cool_down(breaker)}"


def say_breaker(breaker: BreakerStatus | None) -> None:
    if breaker is None:
        say("No breaker is set. For example:")
        say(f"  {command_line('breaker set --max-average-steps 8')}")
        return
    is_open = breaker["state"] == "open"
    if is_open:
        say("The breaker is OPEN: new runs are refused.", "red", bold=True)
    else:
        say("The breaker is closed: new runs are admitted.", bold=True)
    until = moment(breaker["until"]) if breaker["until"] else "an operator closes it"
    for label, text in (
        ("why", breaker_cause(breaker)),
        ("note", breaker["note"]),
        ("from", actor_words(breaker["actor"])),
        ("since", moment(breaker["since"]) if breaker["since"] else None),
        ("until", until if is_open else None),
        ("cool-down", _cool_down(breaker)),
        ("set by", f"{breaker['set_by']} at {moment(breaker['set_at'])}"),
        ("set from", actor_words(breaker["set_actor"])),
        ("set for", breaker["set_note"]),
    ):
        if text:
            paragraph(text, f"  {label:<11}")
    say()
    fewest = (
        f"only with {breaker['min_runs']:,} or more" if breaker["min_runs"] else "with any number"
    )
    rows = [[f"LAST {format_duration(breaker['window_ms'])}", "NOW", "OPENS"]]
    rows.append(["runs", f"{breaker['runs']:,}", fewest])
    steps = breaker["average_millisteps"], breaker["max_average_millisteps"]
    cost = breaker["cost_per_hour_micros"], breaker["max_cost_per_hour_micros"]
    rows.append(_gauge_row("steps a run", *steps, "millisteps"))
    rows.append(_gauge_row("cost an hour", *cost, "micros"))
    table(rows, right={1}, indent="  ")
    if is_open:
        say()
        say(f"To close it: {command_line('breaker close')}")


def _gauge_row(title: str, now: int, most: int | None, unit: Unit) -> list[str]:
    opens = f"above {format_amount(most, unit)}" if most else "never"
    return [title, format_amount(now, unit), opens]


def breaker_cause(breaker: BreakerStatus) -> str | None:
    if breaker["cause"] == "operator":
        return f"{breaker['by']} {'opened' if breaker['state'] == 'open' else 'closed'} it"
    return "its cool-down ended" if breaker["cause"] == "cool_down" else breaker["detail"]


def _cool_down(breaker: BreakerSettings) -> str:
    return format_duration(breaker["cool_down_ms"]) if breaker["cool_down_ms"] else "off"
