"""Findings, and the verdict of an audit."""

import shlex
from collections.abc import Iterable

from cli.options import command_line
from cli.terminal import heading, paragraph, say, to_json
from cli.views.formats import counted
from ledger.log.streams import is_run
from ledger.queries.audit import AuditTotals
from ledger.queries.rows import JsonRow

_COMPARE = "Compare the log with a backup."
_WRITER = "Check which program and release wrote the run."
# For each kind of finding: what it means, and what to do.
_KINDS = {
    "broken_chain": ("This event was edited or moved after it was written.", _COMPARE),
    "missing_event": ("An event was removed at this point.", _COMPARE),
    "inconsistent": ("This event cannot follow the ones before it.", _COMPARE),
    "halt_not_due": ("The run was halted, but no limit was reached.", _WRITER),
    "halt_missed": ("This was admitted, but should have been refused.", _WRITER),
    "wrong_reason": ("The rules give another reason.", _WRITER),
    "wrong_numbers": ("The rules give other numbers.", _WRITER),
    "wrong_charge": ("The charge does not follow from its facts.", "Check the provider's bill."),
    "no_grant": (
        "Neither the policy nor a person had allowed this.",
        "Check what the tool did, and which program wrote the run.",
    ),
    "wrong_takeover": ("The run changed hands with no sign that its lease had lapsed.", _WRITER),
    "wrong_binding": (
        "The run's budgets, breaker or ancestors are not those that were defined.",
        _WRITER,
    ),
    "wrong_echo": ("A run and a stream that it shares disagree about this event.", _COMPARE),
}


def say_finding(finding: JsonRow) -> None:
    meaning, advice = _KINDS[finding["kind"]]
    stream = str(finding["run_id"])
    place = f"{'Run' if is_run(stream) else 'Stream'} {stream}, event {finding['version']}"
    say(f"{place}: {finding['kind']}", "red", bold=True)
    say(f"  {meaning}")
    for side in "recorded", "replayed":
        value = finding[side]
        if isinstance(value, dict):
            value = ", ".join(f"{name}={to_json(part)}" for name, part in value.items())
        paragraph(str(value).removeprefix("hash=").replace('"', ""), f"  {side}: ")
    paragraph(f"{advice} To see its events:", "  ")
    say(f"    {command_line('events ' + shlex.quote(stream))}")


def say_verdict(tally: AuditTotals) -> None:
    unconfirmed = {
        "run": tally.runs - tally.confirmed,
        "shared stream": tally.shared_streams - tally.confirmed_shared_streams,
    }
    failed = " and ".join(counted(number, noun) for noun, number in unconfirmed.items() if number)
    *firsts, last = [
        f"{confirmed:,} of {counted(number, noun)}"
        for confirmed, number, noun in (
            (tally.confirmed, tally.runs, "run"),
            (tally.confirmed_halts, tally.halts, "halt"),
            (tally.confirmed_shared_streams, tally.shared_streams, "shared stream"),
        )
        if number or noun == "run"
    ]
    paragraph(
        (f"Findings in {failed}. " if failed else "No findings. ")
        + f"Confirmed {', '.join(firsts)}{' and ' * bool(firsts)}{last}, "
        f"from {counted(tally.events, 'event')}.",
        colour="red" if failed else "green",
    )
    if tally.imported_runs:
        imported = counted(tally.imported_runs, "imported run")
        paragraph(f"For {imported}, only integrity was checked: no limit was enforced there.")


def say_not_checked(tally: AuditTotals) -> None:
    heading("What this audit could not check")
    for gap in tally.not_checked:
        paragraph(gap, "  - ")


def say_audit_json(findings: Iterable[JsonRow], tally: AuditTotals) -> None:
    """Write each finding as it comes. The totals are known only after the last."""
    line = '{"findings": ['
    for number, finding in enumerate(findings):
        print(line + "," * bool(number))
        line = f"  {to_json(finding)}"
    print(line + "],")
    print(to_json(tally.totals | {"not_checked": tally.not_checked}, indent=2).removeprefix("{\n"))
