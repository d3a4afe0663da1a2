"""Prices, token usage, and the arithmetic of money.

Money is integer micro-dollars, rounded up once per call. A rate in dollars per million tokens is
also micro-dollars per token, so a cost is a plain sum of products.
"""

from collections.abc import Iterable, Mapping
from decimal import ROUND_CEILING, Context, Decimal, InvalidOperation
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, PositiveInt, model_serializer, model_validator

from projections.values import EMPTY, MAX_TOTAL, Setting, Value, saturate

# Our own context: the application may have lowered the precision of the thread's.
EXACT = Context(prec=120, rounding=ROUND_CEILING)
_MAX_DOLLARS = EXACT.scaleb(MAX_TOTAL, -6)
# Tokens outside the usual counts, and the rate that stands in where they have none of their own.
_STAND_INS = {"reasoning_tokens": "output", "citation_tokens": "input"}


def parse_dollars(given: object) -> Decimal:
    """Take dollars as a string, Decimal or number. A float means what it prints as."""
    try:
        dollars = Decimal(str(given).strip().removeprefix("$"))
    except InvalidOperation:
        raise ValueError(f'{given!r} is not an amount; give dollars, such as "0.40"') from None
    if not dollars.is_finite() or not 0 <= dollars <= _MAX_DOLLARS:
        raise ValueError(f"{given!r} is out of range; give dollars from 0 to {_MAX_DOLLARS}")
    return dollars


def to_micros(dollars: Decimal) -> int:
    """Turn a limit into micro-dollars, rounded down so that it allows no more than was asked."""
    return int(EXACT.scaleb(dollars, 6))


def format_dollars(micros: int) -> str:
    """Write an amount exactly, with two to six decimals."""
    whole, fraction = divmod(micros, 1_000_000)
    decimals = f"{fraction:06}".rstrip("0").ljust(2, "0")
    return f"${whole:,}.{decimals}"


Dollars = Annotated[Decimal, BeforeValidator(parse_dollars)]


class Usage(Value):
    """The tokens that a provider reported for one call.

    `input` includes `cached_input` and `cache_write`; `output` includes reasoning. Impossible
    counts are accepted here, so that the log can show what the provider really said.
    """

    input: int
    output: int
    cached_input: int = 0
    cache_write: int = 0


class TokenRates(Setting):
    """Dollars per million tokens of each kind. The two cache rates default to `input`."""

    input: Dollars
    output: Dollars
    cached_input: Dollars | None = None
    cache_write: Dollars | None = None


class Price(TokenRates):
    """A model's price, in dollars per million tokens. The cache rates default to `input`.

    `cache_write` is for the usual cache and `cache_write_1h` for the one-hour cache. A price in
    `above` replaces this one for a call with more input tokens than its key, and one in
    `service_tiers` for a call served in that tier.
    """

    cache_write_1h: Dollars | None = None
    above: Mapping[PositiveInt, "Price"] = EMPTY
    service_tiers: Mapping[str, "Price"] = EMPTY

    @model_validator(mode="after")
    def _refuse_other_nesting(self) -> Self:
        if any(price.above or price.service_tiers for price in self.above.values()):
            raise ValueError("a price in `above` takes only rates; list each size side by side")
        if any(price.service_tiers for price in self.service_tiers.values()):
            raise ValueError("a service tier has no tiers of its own; list them side by side")
        return self

    @model_serializer(mode="wrap")
    def _without_unused(self, dump: Any) -> Any:
        fields = dump(self).items()
        return {k: v for k, v in fields if k in TokenRates.model_fields or v not in (None, {})}

    def __hash__(self) -> int:
        return hash((self.input, self.output))  # the mappings have no hash


class Rates(TokenRates):
    """The price that applied to one call, as its event holds it.

    `extras` prices what a provider bills on top of the four token counts, in dollars per million
    units: a web search, say, or the premium on a token written to a long-lived cache.
    """

    extras: Mapping[str, Dollars] = EMPTY

    @property
    def cached_input_rate(self) -> Decimal:
        return self.input if self.cached_input is None else self.cached_input

    @property
    def cache_write_rate(self) -> Decimal:
        return self.input if self.cache_write is None else self.cache_write

    @property
    def dearest_input_rate(self) -> Decimal:
        return max(self.input, self.cached_input_rate, self.cache_write_rate)

    def with_extras_of(self, other: "Rates | None") -> "Rates":
        """These rates, with the other's for each extra that they do not price."""
        kept = dict(other.extras if other else {})
        for unit, kind in _STAND_INS.items():
            if unit in kept and kept[unit] == getattr(other, kind):
                kept[unit] = getattr(self, kind)
        return self.model_copy(update={"extras": kept | dict(self.extras)})

    def with_stand_ins(self, counts: Mapping[str, int]) -> "Rates":
        """Price the tokens outside the usual counts that have no rate of their own."""
        added = {unit: getattr(self, kind) for unit, kind in _STAND_INS.items() if counts.get(unit)}
        return self.model_copy(update={"extras": added | dict(self.extras)})

    @property
    def is_free(self) -> bool:
        return not (self.dearest_input_rate or self.output or any(self.extras.values()))


def cost_micros(terms: Iterable[tuple[int, Decimal]]) -> int:
    """Add up (count, rate) pairs exactly, and round up once."""
    total = Decimal(0)
    for count, rate in terms:
        total = EXACT.fma(count, rate, total)
    return saturate(int(EXACT.to_integral_value(total)))
