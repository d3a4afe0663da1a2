"""A run's limits as names and values, for the pages and `limits --at`."""

from cli.views.formats import cut, dollars
from projections.limits import Limits
from projections.money import parse_dollars, to_micros
from projections.zero import NOTHING

_MOST_CHARS = 600


def limit_pairs(given: Limits) -> list[tuple[str, str]]:
    """The limits that are on, with those of single tools last."""
    limits = given.model_dump(mode="json")
    flat = {name: value for name, value in limits.items() if name != "tools"}
    for tool, own in limits["tools"].items():
        flat |= {f"{tool}.{name}": value for name, value in own.items()}
    flat["enforce"] = None if given.enforce else "off: observed only"
    for name in "max_cost", "wrap_up_cost":
        if flat[name] not in (None, NOTHING):
            flat[name] = dollars(to_micros(parse_dollars(flat[name])))
    return [
        (name, f"{value:,}" if isinstance(value, int) else cut(str(value), _MOST_CHARS))
        for name, value in flat.items()
        if value
    ]
