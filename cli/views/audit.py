"""Findings, and the verdict of an audit."""

import shlex

from cli.options import command_line
from cli.terminal import heading, paragraph, say, to_json
from cli.views.formats import counted
from ledger.log.streams import is_run
from ledger.queries.audit import AuditTotals, FindingRow

_COMPARE = "Compare the log with a backup."
_RESTORE = "Restore it from a backup, or erase the run."
_WRITER = "Check which program and release wrote the run."
# For each kind of finding: what it means, and what to do.
_KINDS = {
    "broken_chain": ("This event was edited or moved after it was written.", _COMPARE),
    "missing_event": ("An event was removed at this point.", _COMPARE),
    "inconsistent": ("This event cannot follow the ones before it.", _COMPARE),
    "halt_not_due": ("The run was halted, but no limit was reached.", _WRITER),
    "notice_not_due": ("This warning or observed limit was recorded, but was not due.", _WRITER),
    "notice_missed": ("A warning or an observed limit was due here, and is missing.", _WRITER),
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
    "wrong_read_model": (
        "A read model disagrees with the log, so `runs`, `cost` and `sql` may be wrong.",
        "Run `haltledger rebuild`, unless it is the log that lost events.",
    ),
    "wrong_view": ("The view `runs` was redefined.", "Restore its definition from a backup."),
    "altered_content": ("Content was changed after it was recorded.", _RESTORE),
    "removed_content": ("Content was removed, but not by an erasure.", _RESTORE),
    "wrong_secret": ("A secret behind this run's digests was removed or changed.", _RESTORE),
    "not_erased": ("The run was erased, but some of its data is there.", "Erase it again."),
}


def say_finding(finding: FindingRow) -> None:
    meaning, advice = _KINDS[finding["kind"]]
    stream = str(finding["run_id"])
    place = f"{'Run' if is_run(stream) else 'Stream'} {stream}, event {finding['version']}"
    say(f"{place}: {finding['kind']}", "red", bold=True)
    say(f"  {meaning}")
    for side, value in ("recorded", finding["recorded"]), ("replayed", finding["replayed"]):
        if isinstance(value, dict):
            value = ", ".join(f"{name}={to_json(part)}" for name, part in value.items())
        paragraph(str(value).removeprefix("hash=").replace('"', ""), f"  {side}: ")
    paragraph(f"{advice} To see its events:", "  ")
    say(f"    {command_line('events ' + shlex.quote(stream))}")


def say_verdict(totals: AuditTotals) -> None:
    unconfirmed = {
        "run": totals.runs - totals.confirmed,
        "shared stream": totals.shared_streams - totals.confirmed_shared_streams,
    }
    failed = " and ".join(counted(number, noun) for noun, number in unconfirmed.items() if number)
    if totals.read_model_findings:
        failed = " and ".join(filter(None, [failed, "the read models"]))
    *firsts, last = [
        f"{confirmed:,} of {counted(number, noun)}"
        for confirmed, number, noun in (
            (totals.confirmed, totals.runs, "run"),
            (totals.confirmed_halts, totals.halts, "halt"),
            (totals.confirmed_shared_streams, totals.shared_streams, "shared stream"),
        )
        if number or noun == "run"
    ]
    listed = f"{', '.join(firsts)} and {last}" if firsts else last
    paragraph(
        (f"Findings in {failed}. " if failed else "No findings. ") + f"Confirmed {listed}, "
        f"from {counted(totals.events, 'event')}.",
        colour="red" if failed else "green",
    )
    if totals.unchecked_content:
        values = counted(totals.unchecked_content, "value")
        paragraph(f"Of the content, {values} of format 1 cannot be checked.", colour="yellow")
    if totals.imported_runs:
        imported = counted(totals.imported_runs, "imported run")
        paragraph(f"For {imported}, only integrity was checked: no limit was enforced there.")


def say_not_checked(totals: AuditTotals) -> None:
    heading("What this audit could not check")
    for gap in totals.not_checked:
        paragraph(gap, "  - ")
