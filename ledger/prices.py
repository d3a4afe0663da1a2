"""Which rates a call is held at, and which it is billed at.

The application's own prices come first, then the catalogue of genai-prices.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from ledger.catalogue.lookup import LOCAL, Found, current_catalogue
from ledger.catalogue.names import without_context_size
from projections.model_names import maker
from projections.money import EXACT, Price, Rates, Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

# Settings that select other prices, such as (("service_tier", "priority"),).
Variant = tuple[tuple[str, str], ...]

# Extras that are tokens billed above the usual rate, and the rate that is already charged for them.
_PREMIUMS = {
    "cache_write_1h": "cache_write",
    "input_audio": "input",
    "cache_audio_read": "cached_input",
    "output_audio": "output",
    "input_image": "input",
    "output_image": "output",
    "input_video": "input",
    "output_video": "output",
}
_AS_TEXT_UNLESS_LISTED = ("input_image", "input_video", "cache_audio_read")
# Extras that are tokens outside the usual counts, and the catalogue's rate for each.
_OTHER_TOKENS = {
    "reasoning_tokens": "output_reasoning_mtok",
    "citation_tokens": "output_citation_mtok",
}
# A provider's fee for one of its tools hardly depends on the model, and a `Price` cannot state it.
_TOOL_FEES = ("web_searches", "storage_searches")
_TOKEN_KINDS = ("input", "cached_input", "cache_write", "output")
_PRIORITY = ("service_tier", "priority")
_AT_VERTEX = re.compile(r"aiplatform\.|/publishers/google/|/locations/|^vertex_ai/")
# After this day the Gemini API serves these names by other models, and the catalogue has those
# models' prices. Vertex AI still serves the models themselves, at their own.
_LAST_SHARED_PRICE = dict.fromkeys(
    ("gemini-2.5-pro", "gemini-2.5-flash"), datetime(2026, 11, 30, 12, tzinfo=UTC)
)


class PriceQuery(NamedTuple):
    """What a request says about its price."""

    model: str
    address: str | None = None  # without its query
    catalogue: str | None = None  # whose list to try last; "" for a server with no public prices
    variant: Variant = ()
    may_write_cache: bool = True
    extras: Mapping[str, int] = {}
    provider: str | None = None  # whose prices the user said apply at this address


class BilledUsage(NamedTuple):
    """What a reply says about its price."""

    usage: Usage | None
    served_model: str | None = None
    variant: Variant | None = None  # None when the reply does not say
    extras: Mapping[str, int] = {}


class PriceList:
    """Finds a model's rates, among the application's prices and then in the catalogue."""

    def __init__(self, own: Mapping[str, Price | Mapping[str, object]]) -> None:
        self._own = {model: Price.model_validate(price) for model, price in own.items()}
        # An account's settings can choose a service tier that no request names.
        self._served: dict[str, frozenset[Variant]] = {}

    def own_price(self, model: str) -> Price | None:
        """The price that the application gave for this name."""
        return self._own.get(model) or self._own.get(without_context_size(model))

    def load_for(self, query: PriceQuery) -> None:
        """Load the catalogue if `held` will need it, since that is too slow within a commit."""
        if not self.own_price(query.model):
            find(query.model, query)

    def provider_of(self, query: PriceQuery) -> str | None:
        """Who bills a call: as the user said, or else by its host, or else by its model's name."""
        if query.provider or query.catalogue == "":
            return query.provider or LOCAL
        # Providers' own hosts use TLS. For any other, an own price spares loading the catalogue.
        if self.own_price(query.model) and not (query.address or "").startswith("https:"):
            return maker(query.model)
        seller = find(query.model, query).provider
        return seller.id if seller else maker(query.model)

    def held(self, query: PriceQuery, input_tokens: int, at: datetime) -> Rates | None:
        """The dearest rates that can apply to a request of this size."""
        variants = {(), query.variant, *self._served.get(query.model, ())}
        if own := self.own_price(query.model):
            candidates = [
                own_rates(tier, size, query.extras)
                for tier in (_service_tier(own, variant) for variant in variants)
                for size in (0, *(start + 1 for start in tier.above if start < input_tokens))
            ]
        elif model := find(query.model, query).model:
            candidates = [
                rates
                for variant in variants
                for size in (0, input_tokens)
                if (
                    rates := listed_rates(_prices_of(model, query, at, variant), size, query.extras)
                )
            ]
        else:
            return None
        if not candidates:
            return None
        if own and len(candidates) == 1:
            dearest = candidates[0]
        else:
            dearest = _dearest(candidates, may_write_cache=query.may_write_cache or bool(own))
        return _with_tool_fees(dearest, query, None, query.extras, at)

    def billed(self, query: PriceQuery, billed_usage: BilledUsage, at: datetime) -> Rates | None:
        """The rates for what was really served, or None where the held ones stand."""
        if billed_usage.usage is None:
            return None
        rates: Rates | None
        if own := self.own_price(query.model):
            rates = self._own_billed(own, query, billed_usage, billed_usage.usage.input)
        else:
            rates = self._listed(query, billed_usage, billed_usage.usage.input, at)
        return rates and _with_tool_fees(
            rates, query, billed_usage.served_model, billed_usage.extras, at
        )

    def lacks_priority_rates(self, query: PriceQuery, served: Variant | None) -> bool:
        """Whether a call had the priority tier, and only standard rates are known for it."""
        if _PRIORITY not in (query.variant if served is None else served):
            return False
        if own := self.own_price(query.model):
            return _service_tier(own, (_PRIORITY,)) is own
        model = find(query.model, query).model
        variants = (model.price_variants or ()) if model else ()
        return all(_PRIORITY not in known.when.items() for known in variants)

    @property
    def own_names(self) -> list[str]:
        """The models that the application has priced."""
        return list(self._own)

    def billed_in_shares(
        self,
        query: PriceQuery,
        shares: Sequence[BilledUsage],
        fees: Mapping[str, int],
        at: datetime,
    ) -> tuple[Rates | None, dict[str, int]]:
        """The rates and extras of a call that several models served, each at its own price.

        An event has one rate for each kind of token. That is the lowest of them, and what a model
        costs above it is an extra in that model's name, with no rate if the model has no price.
        """
        orders = [query._replace(model=share.served_model or query.model) for share in shares]
        priced = [self.billed(*each, at) for each in zip(orders, shares, strict=True)]
        known = [_token_rates(rates) for rates in priced if rates]
        if not known or self.held(query, 0, at) is None:
            return None, dict(fees)
        lowest = {kind: min(each[kind] for each in known) for kind in _TOKEN_KINDS}
        counts: Counter[str] = Counter(fees)
        premiums: dict[str, Decimal] = {}
        for share, rates in zip(shares, priced, strict=True):
            above = {} if rates is None else _above(lowest, rates)
            for kind, count in (_token_counts(share.usage) | dict(share.extras)).items():
                unit = f"{share.served_model or 'requested model'} {kind} premium"
                if count > 0 and above.get(kind) != 0:
                    counts[unit] += count
                    premiums |= {unit: above[kind]} if kind in above else {}
        return _with_tool_fees(Rates(**lowest, extras=premiums), query, None, fees, at), dict(
            counts
        )

    def _own_billed(
        self, own: Price, query: PriceQuery, billed_usage: BilledUsage, input_tokens: int
    ) -> Rates:
        variant = query.variant if billed_usage.variant is None else billed_usage.variant
        if (tier := _service_tier(own, variant)) is not own:
            self._served[query.model] = self._served.get(query.model, frozenset()) | {variant}
        return own_rates(tier, input_tokens, billed_usage.extras)

    def _listed(
        self, query: PriceQuery, billed_usage: BilledUsage, input_tokens: int, at: datetime
    ) -> Rates | None:
        seller, model = find(query.model, query)
        if seller is None or model is None:
            return None
        # Bedrock's price goes by the profile that was asked for, which its reply does not name.
        served = billed_usage.served_model
        if served is not None and served != query.model and seller.id != "aws":
            model = find(served, query).model or model
        variant = query.variant if billed_usage.variant is None else billed_usage.variant
        if any(known.when.items() <= dict(variant).items() for known in model.price_variants or ()):
            self._served[query.model] = self._served.get(query.model, frozenset()) | {variant}
        price = _prices_of(model, query, at, variant)
        return listed_rates(price, input_tokens, billed_usage.extras)


def _prices_of(
    model: "ModelInfo", query: PriceQuery, at: datetime, variant: Variant
) -> "ModelPrice":
    if model.id in _LAST_SHARED_PRICE and _AT_VERTEX.search(f"{query.model} {query.address}"):
        at = min(at, _LAST_SHARED_PRICE[model.id])
    return model.get_prices(at, dict(variant))


def _token_rates(rates: Rates) -> dict[str, Decimal]:
    each = (rates.input, rates.cached_input_rate, rates.cache_write_rate, rates.output)
    return dict(zip(_TOKEN_KINDS, each, strict=True))


def _token_counts(usage: Usage | None) -> dict[str, int]:
    if usage is None:
        return {}
    return usage.model_dump() | {"input": usage.input - usage.cached_input - usage.cache_write}


def _above(lowest: Mapping[str, Decimal], rates: Rates) -> dict[str, Decimal]:
    own = _token_rates(rates)
    return {kind: EXACT.subtract(own[kind], lowest[kind]) for kind in own} | dict(rates.extras)


def _with_tool_fees(
    rates: Rates, query: PriceQuery, served_model: str | None, units: Iterable[str], at: datetime
) -> Rates:
    """Add the fees that `rates` lack: the model's own, or else its provider's dearest."""
    fees: dict[str, Decimal] = {}
    for unit in units:
        if unit in _TOOL_FEES and unit not in rates.extras:
            found = (
                _tool_fee(unit, name, query, at) for name in (served_model, query.model) if name
            )
            if (fee := next(filter(None, found), None)) is not None:
                fees[unit] = fee
    return rates.model_copy(update={"extras": {**rates.extras, **fees}}) if fees else rates


def _tool_fee(unit: str, name: str, query: PriceQuery, at: datetime) -> Decimal | None:
    def dearest(models: Iterable["ModelInfo"]) -> Decimal | None:
        listed = (listed_rates(model.get_prices(at), 0, [unit]) for model in models)
        return max((r.extras[unit] for r in listed if r and unit in r.extras), default=None)

    provider, model = find(name, query)
    return dearest([model] if model else []) or dearest(provider.models if provider else [])


def find(model: str, query: PriceQuery) -> Found:
    """The catalogue's entry for a name, at the provider that `query` goes to."""
    if query.catalogue == "" and query.provider is None:
        return Found()  # without loading the catalogue
    return current_catalogue().find(model, query.address, query.catalogue, query.provider)


def _dearest(candidates: Sequence[Rates], *, may_write_cache: bool) -> Rates:
    writes = (rates.cache_write_rate for rates in candidates)
    return Rates(
        input=max(rates.input for rates in candidates),
        output=max(rates.output for rates in candidates),
        cached_input=max(rates.cached_input_rate for rates in candidates),
        cache_write=max(writes) if may_write_cache else None,
        extras={
            unit: max(rates.extras.get(unit, Decimal(0)) for rates in candidates)
            for unit in sorted({unit for rates in candidates for unit in rates.extras})
        },
    )


def _service_tier(price: Price, variant: Variant) -> Price:
    tiers = price.service_tiers
    return next((tiers[name] for _, name in variant if name in tiers), price)


@lru_cache(maxsize=256)
def _parsed_rates(*texts: tuple[str, str]) -> Rates:
    """Kept by their text, since an event spells 2.5 and 2.50 differently."""
    return Rates.model_validate(dict(texts))


def own_rates(price: Price, input_tokens: int, extras: Iterable[str]) -> Rates:
    """The application's price for a call of this size."""
    if passed := [start for start in price.above if input_tokens > start]:
        price = price.above[max(passed)]
    given = ((kind, getattr(price, kind)) for kind in _TOKEN_KINDS)
    rates = _parsed_rates(*((kind, str(rate)) for kind, rate in given if rate is not None))
    if price.cache_write_1h is None or "cache_write_1h" not in extras:
        return rates
    premium = max(Decimal(0), EXACT.subtract(price.cache_write_1h, rates.cache_write_rate))
    return rates.model_copy(update={"extras": {"cache_write_1h": premium}})


def listed_rates(price: "ModelPrice", input_tokens: int, extras: Iterable[str]) -> Rates | None:
    """A catalogue price for a call of this size, or None if it is not billed by tokens."""
    if vars(price).get("input_mtok") is None and any(vars(price).values()):
        return None
    texts = []
    for key, listed in vars(price).items():
        if isinstance(listed, Decimal):
            texts.append((key, str(listed)))
        elif hasattr(listed, "tiers"):
            # Tiers are cliffs: one token past the start prices the whole call.
            passed = [tier.price for tier in listed.tiers if input_tokens > tier.start]
            texts.append((key, str(Decimal(passed[-1] if passed else listed.base))))
    return _rates_with_extras(tuple(texts), tuple(extras))


@lru_cache(maxsize=256)
def _rates_with_extras(texts: tuple[tuple[str, str], ...], extras: tuple[str, ...]) -> Rates:
    """Kept by their text, as `_parsed_rates` are."""
    rate = {key: Decimal(text) for key, text in texts}.get
    rates = Rates(
        input=rate("input_mtok") or Decimal(0),
        output=rate("output_mtok") or Decimal(0),
        cached_input=rate("cache_read_mtok"),
        cache_write=rate("cache_write_mtok"),
    )
    usual = _token_rates(rates)
    priced: dict[str, Decimal] = {}
    for unit in extras:
        if (per_thousand := rate(f"{unit}_kcount")) is not None:
            priced[unit] = EXACT.multiply(per_thousand, 1_000)
        elif unit in _OTHER_TOKENS and (per_million := rate(_OTHER_TOKENS[unit])) is not None:
            priced[unit] = per_million
        elif unit in _PREMIUMS and (per_million := rate(f"{unit}_mtok")) is not None:
            priced[unit] = max(Decimal(0), EXACT.subtract(per_million, usual[_PREMIUMS[unit]]))
        elif unit in _AS_TEXT_UNLESS_LISTED:
            priced[unit] = Decimal(0)
    return rates.model_copy(update={"extras": priced})
