"""Wording that only the pages need."""

from datetime import UTC, datetime

from cli.terminal import to_json
from cli.views import evidence
from cli.views.formats import dollars, recorded
from ledger.evidence.verify_ledger import Extent
from ledger.queries.rows import ShownContent
from ledger.report.build import ExtentRow
from projections.limits import Limits
from projections.money import parse_dollars, to_micros

_EXCERPT_CHARS, _SENTENCE_CHARS = 200, 600
_PERIOD_FORMATS = {"hour": "%Y-%m-%d %H:00", "day": "%Y-%m-%d", "month": "%Y-%m", "year": "%Y"}


def number(count: int) -> str:
    return f"{count:,}"


def minute(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%d %H:%M}"


def period_name(start: datetime, period: str) -> str:
    return start.strftime(_PERIOD_FORMATS[period])


def extent(of: ExtentRow) -> str:
    return evidence.extent(Extent(**of))


def excerpt(content: ShownContent, chat: bool = False) -> str:
    return _cut(recorded(content, chat=chat), _EXCERPT_CHARS)


def sentence(value: object) -> str:
    """Text of any length, or the fields that a finding recorded or replayed."""
    if isinstance(value, dict):
        value = ", ".join(f"{name}={to_json(part)}" for name, part in value.items())
    return _cut(str(value))


def limit_pairs(given: Limits) -> list[tuple[str, str]]:
    """The limits that are on, with those of single tools last."""
    limits = given.model_dump(mode="json")
    flat = {name: value for name, value in limits.items() if name != "tools"}
    for tool, own in limits["tools"].items():
        flat |= {f"{tool}.{name}": value for name, value in own.items()}
    if flat["max_cost"]:
        flat["max_cost"] = dollars(to_micros(parse_dollars(flat["max_cost"])))
    return [
        (name, number(value) if isinstance(value, int) else _cut(str(value)))
        for name, value in flat.items()
        if value
    ]


def _cut(text: str, most_chars: int = _SENTENCE_CHARS) -> str:
    return text if len(text) <= most_chars else text[:most_chars] + "..."
