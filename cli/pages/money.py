"""Amounts in dollars and cents, for a reader who needs no more. JSON and CSV stay exact."""

from cli.views.formats import dollars
from ledger.queries.rows import Spend, known_micros

_CENT_MICROS = 10_000


def cents(micros: int | None) -> str:
    """To the nearest cent. Less than a cent is written in full, so that it never reads as zero."""
    if micros is None or micros < _CENT_MICROS:
        return dollars(micros)
    return dollars((micros + _CENT_MICROS // 2) // _CENT_MICROS * _CENT_MICROS)


def cents_down(micros: int) -> str:
    """For an amount that must never be overstated, such as what is left."""
    return cents(micros - micros % _CENT_MICROS or micros)


def signed_cents(micros: int) -> str:
    return f"-{cents(-micros)}" if micros < 0 else cents(micros)


def cents_or_dash(micros: int) -> str:
    return cents(micros) if micros else "-"


def total_cents(figures: Spend) -> str:
    """A total, or where some calls have no price a floor, which is rounded down to stay true."""
    known = known_micros(figures)
    if figures["cost_micros"] is not None:
        return cents(known)
    return f"at least {cents_down(known)}" if known else "unknown"
