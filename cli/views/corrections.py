"""Corrected prices, as `reprice`, `show`, `why` and the pages word them."""

from collections.abc import Sequence

from cli.terminal import heading, paragraph
from cli.views.actor import beside
from cli.views.formats import counted, dollars, moment
from ledger.queries.run.corrections import CorrectionRow
from projections.money import Rates, TokenRates
from projections.tool_charges import PER_CALL


def price_terms(price: Rates) -> str:
    if PER_CALL in price.extras:
        return f"{dollars(int(price.extras[PER_CALL]))} a call"
    rates = ((name.replace("_", " "), getattr(price, name)) for name in TokenRates.model_fields)
    terms = ", ".join(f"${rate:f} {name}" for name, rate in rates if rate is not None)
    if (premium := price.extras.get("cache_write_1h")) is not None:
        terms += f", ${price.cache_write_rate + premium:f} one-hour cache write"
    return f"{terms} per million tokens"


def correction_words(row: CorrectionRow) -> str:
    whose = " in its sub-runs" if row["of_sub_runs"] else ""
    why = f": {row['note']}" if row["note"] else ""
    return (
        f"{counted(row['calls'], 'call')} of {row['model']}{whose}, "
        f"from {dollars(row['was_micros'])} to {dollars(row['cost_micros'])}, "
        f"at {price_terms(row['price'])}; by {row['by']} at {moment(row['at'])}{why}"
        f"{beside(row['actor'])}"
    )


def say_corrections(rows: Sequence[CorrectionRow]) -> None:
    if not rows:
        return
    heading("Corrections")
    for row in rows:
        paragraph(correction_words(row), "  ")
    paragraph("Totals include these. A decision keeps the numbers that it was made with.", "  ")
