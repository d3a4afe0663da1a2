"""Who a budget would have refused, and when."""

from cli.terminal import clipped, paragraph, say, table
from cli.views.formats import counted, dollars, dollars_cell, moment
from cli.views.whatif import FIXES
from ledger.queries.whatif_budget import BudgetWhatIf, RefusedKey, RefusedRun

_ROWS_SHOWN = 15
_NOTES = FIXES | {
    "no_key": "would be refused for lack of the key that the budget requires.",
    "imported": "came from an import, which no budget binds, and so counted for nothing.",
    "cut_reply": "had a reply over that output cap, which was counted in full.",
    "already_refused": "met a real budget's refusal. The log cannot say what would have followed.",
}


def say_budget_trial(terms: str, answer: BudgetWhatIf) -> None:
    totals = answer["totals"]
    paragraph(f"With a budget of {terms}:")
    paragraph(
        f"{totals['refused']:,} of {counted(totals['runs'], 'run')} would be refused. "
        f"{totals['refused_succeeded']:,} of them had succeeded."
    )
    if answer["runs"]:
        bound = "at least " if totals["cost_saved_micros"] is None else ""
        paragraph(f"That saves {bound}{dollars(totals['known_cost_saved_micros'])}.")
        header = ["WHO", "FIRST REFUSED", "RUNS", "HAD SUCCEEDED", "SAVED"]
        _say_first(header, [_key_cells(each) for each in answer["keys"]], {2, 3, 4})
        header = ["RUN", "WHO", "REFUSED", "SAVED", "SUCCEEDED"]
        _say_first(header, [_run_cells(each) for each in answer["runs"]], {3})
    for note, count in totals["notes"].items():
        say()
        paragraph(f"{counted(count, 'run')} {_NOTES[note]}")


def _say_first(header: list[str], rows: list[list[str]], right: set[int]) -> None:
    say()
    table([header, *rows[:_ROWS_SHOWN]], right=right)
    if len(rows) > _ROWS_SHOWN:
        clipped(f"and {len(rows) - _ROWS_SHOWN:,} more; --json has them all")


def _key_cells(row: RefusedKey) -> list[str]:
    counts = f"{row['refused']:,}", f"{row['refused_succeeded']:,}"
    saved = dollars_cell(row["cost_saved_micros"])
    return [_who(row), moment(row["first_refused_at"]), *counts, saved]


def _run_cells(row: RefusedRun) -> list[str]:
    saved, succeeded = dollars_cell(row["cost_saved_micros"]), "yes" if row["succeeded"] else "no"
    return [row["id"], _who(row), moment(row["refused_at"]), saved, succeeded]


def _who(row: RefusedKey | RefusedRun) -> str:
    return row["value"] or row["key"] or "-"
