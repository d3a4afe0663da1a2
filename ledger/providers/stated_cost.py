"""Read the cost that a provider or a gateway states for a call."""

from collections.abc import Mapping
from decimal import ROUND_HALF_EVEN, Decimal
from typing import Any, NamedTuple

from ledger.providers.base import dig
from projections.money import EXACT, cost_micros, parse_dollars

_XAI_TICKS_EXPONENT = -10  # ten thousand million ticks are a dollar
_FLOAT_NOISE = Decimal("1e-12")


class StatedCost(NamedTuple):
    """Micro-dollars. Unless `is_whole`, it is a gateway's fee on top of what the tokens cost."""

    micros: int
    is_whole: bool = True


def read_stated_cost(
    usage: Any, headers: Mapping[str, str], *, is_stream: bool
) -> StatedCost | None:
    """The cost in a reply's usage object, or else in its headers."""
    stated = cost_in_usage(usage)
    if not any(name.lower().startswith("x-litellm-") for name in headers):
        return stated
    # LiteLLM writes 0 for a model that it has no price for, and a stream's headers come too early.
    if stated is not None and stated.micros:
        return stated
    dollars = None if is_stream else _dollars(headers.get("x-litellm-response-cost"))
    return StatedCost(_micros(dollars)) if dollars else None


def cost_in_usage(usage: Any) -> StatedCost | None:
    """The cost in a usage object, in the words of OpenRouter, Perplexity, DeepInfra or xAI."""
    currency = dig(usage, "cost", "currency") or dig(usage, "currency") or "USD"
    said = (dig(usage, "cost"), dig(usage, "cost", "total_cost"), dig(usage, "estimated_cost"))
    cost = next((dollars for each in said if (dollars := _dollars(each)) is not None), None)
    if cost is None and (ticks := _dollars(dig(usage, "cost_in_usd_ticks"))):
        cost = EXACT.scaleb(ticks, _XAI_TICKS_EXPONENT)
    if cost is None or str(currency).upper() != "USD":
        return None
    # With the user's own key, OpenRouter's cost is its fee and the provider bills the rest.
    # Otherwise the upstream cost is already a part of it.
    upstream = _dollars(dig(usage, "cost_details", "upstream_inference_cost")) or Decimal(0)
    has_own_key = dig(usage, "is_byok")
    if has_own_key or (has_own_key is None and upstream > cost):
        return StatedCost(_micros(EXACT.add(cost, upstream)), is_whole=bool(upstream))
    return StatedCost(_micros(cost))


def _dollars(said: Any) -> Decimal | None:
    try:
        return parse_dollars(said) if type(said) in (int, float, str) else None
    except ValueError:
        return None


def _micros(dollars: Decimal) -> int:
    # A sum of floats, such as 0.030000000000000002, must not cost a micro-dollar more.
    return cost_micros([(1_000_000, dollars.quantize(_FLOAT_NOISE, ROUND_HALF_EVEN, EXACT))])
