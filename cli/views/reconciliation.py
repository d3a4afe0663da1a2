"""A bill beside the ledger, for people."""

from collections.abc import Iterator

from cli.terminal import paragraph, say, table
from cli.views.formats import counted, dollars, dollars_cell, moment
from ledger.reconcile.reconciliation import Reconciliation
from projections.reconciliation.comparison import DIFFERENCES, Figures


def say_reconciliation(result: Reconciliation) -> None:
    if result["rows"]:
        _say_rows(result)
        say()
    for start, end in result["periods"]:
        paragraph(f"Compared from {moment(start)} until {moment(end)}.")
    for note in notes(result):
        paragraph(note)
    paragraph(verdict_words(result), colour="green" if result["verdict"] == "agrees" else "red")


def notes(result: Reconciliation) -> Iterator[str]:
    total, results = result["total"], {row["result"] for row in result["rows"]}
    for at in result["missing_pages"]:
        yield f"A page says has_more, and the next is missing: add the page from {moment(at)}."
    if left_out := result["left_out_calls"]:
        models = ", ".join(f"{name} ({counted(calls, 'call')})" for name, calls in left_out.items())
        yield f"Left out, as models that this export does not cover: {models}."
    if others := result["other_providers"]:
        listed = ", ".join(
            f"{each['model']} at {each['provider']} ({counted(each['calls'], 'call')})"
            for each in others
        )
        yield f"Left out, as another provider bills them: {listed}. To name the bill's: --provider"
    if imported := result["imported_calls"]:
        yield f"Left out: {counted(imported, 'imported call')}. To compare those: --status imported"
    if result["run_filters"]:
        yield f"Only the ledger's side is filtered by {', '.join(result['run_filters'])}."
    if total["explained_micros"] or total["explained_tokens"]:
        micros, tokens = total["explained_micros"], total["explained_tokens"]
        amount = dollars(micros) if micros else counted(tokens or 0, "token")
        yield (
            f"Estimates can explain {amount} that was booked and not billed: calls that reported "
            "no usage are booked at their worst case. They could also hide a call of that size."
        )
    if results & {"billed_more", "only_billed"}:
        yield "More was billed than booked: look for calls made around the gate, or a low price."
    if results & {"booked_more", "only_booked"}:
        yield "More was booked than billed: look for a high price, a discount, or another account."
    if unpriced := sum(row["unpriced_calls"] for row in result["rows"]):
        yield f"The booked cost leaves out {counted(unpriced, 'call')} with no known price."


def verdict_words(result: Reconciliation) -> str:
    rows, tolerance = counted(len(result["rows"]), "row"), result["tolerance"]
    if result["total_differs"]:
        return f"Differs: each row is within {tolerance}, but their total is not."
    return {
        "agrees": f"Agrees: no unexplained gap is over {tolerance}, in {rows}.",
        "differs": f"Differs by more than {tolerance} in {result['differences']:,} of {rows}.",
        "incomplete": "Incomplete: no gap was found, but not everything could be compared.",
        "nothing_checked": "Nothing was checked: neither side has anything to compare. "
        "Look at the export's dates, and at the filters.",
    }[result["verdict"]]


def _say_rows(result: Reconciliation) -> None:
    total = result["total"]
    has_cost, has_tokens = total["billed_micros"] is not None, total["billed_tokens"] is not None
    heads = ["BILLED", "BOOKED", "GAP", "EXPLAINED"] * has_cost
    heads += ["BILLED TOKENS", "BOOKED TOKENS"] * has_tokens + ["GAP", "EXPLAINED"] * (not has_cost)

    def cells(row: Figures) -> list[str]:
        cost = (
            row["billed_micros"],
            row["booked_micros"],
            row["gap_micros"],
            row["explained_micros"],
        )
        used = (
            row["billed_tokens"],
            row["booked_tokens"],
            row["gap_tokens"],
            row["explained_tokens"],
        )
        counts = ["-" if count is None else f"{count:,}" for count in used]
        return [*map(signed_dollars, cost if has_cost else ()), *counts][: len(heads)]

    rows = [
        [str(row["day"]), *cells(row), row["result"], row["model"] or "(all models)"]
        for row in result["rows"]
    ]
    colours = ["red" if row["result"] in DIFFERENCES else None for row in result["rows"]]
    table(
        [["DAY", *heads, "RESULT", "MODEL"], *rows, ["(total)", *cells(total), "", ""]],
        right=range(1, len(heads) + 1),
        colours=[None, *colours, None],
    )


def signed_dollars(micros: int | None) -> str:
    return "-" if micros is None else "-" * (micros < 0) + dollars_cell(abs(micros))
