"""Wording that only the pages need."""

from datetime import datetime

from cli.terminal import to_json
from cli.time_options import local
from cli.views import evidence
from cli.views.formats import cut, recorded
from ledger.evidence.summaries import ExtentSummary
from ledger.evidence.verify_ledger import Extent
from ledger.queries.rows import ShownContent

_EXCERPT_CHARS, _SENTENCE_CHARS = 200, 600
_PERIOD_FORMATS = {"hour": "%Y-%m-%d %H:00", "day": "%Y-%m-%d", "month": "%Y-%m", "year": "%Y"}


def number(count: int) -> str:
    return f"{count:,}"


def minute(at: datetime) -> str:
    return f"{local(at):%Y-%m-%d %H:%M}"


def period_name(start: datetime, period: str) -> str:
    return start.strftime(_PERIOD_FORMATS[period])


def extent(of: ExtentSummary) -> str:
    return evidence.extent(Extent(**of))


def first_upper(text: str) -> str:
    return text[:1].upper() + text[1:]


def excerpt(content: ShownContent, chat: bool = False) -> str:
    return cut(recorded(content, chat=chat), _EXCERPT_CHARS)


def sentence(value: object) -> str:
    """Text of any length, or the fields that a finding recorded or replayed."""
    if isinstance(value, dict):
        value = ", ".join(f"{name}={to_json(part)}" for name, part in value.items())
    return cut(str(value), _SENTENCE_CHARS)
