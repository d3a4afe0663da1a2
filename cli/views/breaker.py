"""The breaker: its state, and the window's figures beside the thresholds."""

from cli.options import command_line
from cli.terminal import paragraph, say, table
from cli.views.formats import counted, moment
from ledger.queries.rows import JsonRow
from projections.durations import format_duration
from projections.halts import Unit, format_amount

_GAUGES: tuple[tuple[str, str, Unit], ...] = (
    ("steps a run", "average_millisteps", "millisteps"),
    ("an hour", "cost_per_hour_micros", "micros"),
)


def breaker_terms(breaker: JsonRow) -> str:
    thresholds = " or ".join(
        f"{format_amount(most, unit)} {words}"
        for words, key, unit in _GAUGES
        if (most := breaker[f"max_{key}"])
    )
    if not thresholds:
        return "no thresholds, so only an operator opens it"
    runs = f", with {counted(breaker['min_runs'], 'run')} or more" if breaker["min_runs"] else ""
    window = format_duration(breaker["window_ms"])
    return f"opens above {thresholds} over {window}{runs}; cool-down {_cool_down(breaker)}"


def say_breaker(breaker: JsonRow | None) -> None:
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
        ("why", _why(breaker)),
        ("note", breaker["note"]),
        ("since", breaker["since"] and moment(breaker["since"])),
        ("until", is_open and until),
        ("cool-down", _cool_down(breaker)),
        ("set by", f"{breaker['set_by']} at {moment(breaker['set_at'])}"),
    ):
        if text:
            paragraph(text, f"  {label:<11}")
    say()
    fewest = (
        f"only with {breaker['min_runs']:,} or more" if breaker["min_runs"] else "with any number"
    )
    rows = [[f"LAST {format_duration(breaker['window_ms'])}", "NOW", "OPENS"]]
    rows.append(["runs", f"{breaker['runs']:,}", fewest])
    for title, (_, key, unit) in zip(("steps a run", "cost an hour"), _GAUGES, strict=True):
        most = breaker[f"max_{key}"]
        opens = f"above {format_amount(most, unit)}" if most else "never"
        rows.append([title, format_amount(breaker[key], unit), opens])
    table(rows, right={1}, indent="  ")
    if is_open:
        say()
        say(f"To close it: {command_line('breaker close')}")


def _why(breaker: JsonRow) -> str | None:
    if breaker["cause"] == "operator":
        return f"{breaker['by']} {'opened' if breaker['state'] == 'open' else 'closed'} it"
    return "its cool-down ended" if breaker["cause"] == "cool_down" else breaker["detail"]


def _cool_down(breaker: JsonRow) -> str:
    return format_duration(breaker["cool_down_ms"]) if breaker["cool_down_ms"] else "off"
