"""The rates for a model's name, and where they come from."""

from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from difflib import get_close_matches
from typing import TYPE_CHECKING, Literal, TypedDict

from ledger.catalogue.lookup import LOCAL, current_catalogue
from ledger.catalogue.updates import bundled_version, count_models, update_path
from ledger.config import find_config, load_config
from ledger.prices import PriceList, PriceQuery, find, listed_rates, own_rates
from projections.money import EXACT, Price, Rates
from projections.values import label

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

_LONG_WRITE = "cache_write_1h"


class RateRow(TypedDict):
    """Dollars per million tokens, as exact text."""

    tier: str | None
    above_tokens: int
    input: str
    output: str
    cached_input: str
    cache_write: str
    cache_write_1h: str | None


class ModelRates(TypedDict):
    name: str
    source: Literal["own", "bundled", "update"] | None
    provider: str | None
    entry: str | None
    rates: list[RateRow]  # empty if it has no price
    near: list[str]


class UpdateFacts(TypedDict):
    file: str
    fetched_at: datetime
    origin: str
    models: int
    superseded: bool


class Prices(TypedDict):
    file: str | None
    bundled_version: str
    update: UpdateFacts | None
    models: list[ModelRates]


def prices(names: Sequence[str], provider: str | None, at: datetime) -> Prices:
    """The rates of each name. With none, those of `provider`'s models, or else the user's own."""
    own, catalogue, config = load_config().prices, current_catalogue(), find_config()
    if not names and provider in catalogue.providers:
        listed = catalogue.providers[provider].models
        models = [_listed(each.id, provider, each, at) for each in listed if each.id not in own]
        models += [_own(each.id, own[each.id]) for each in listed if each.id in own]
    else:
        price_list = PriceList(own)
        models = [_named(label(name), price_list, list(own), provider, at) for name in names or own]
    update = catalogue.update
    return {
        "file": None if config is None else str(config),
        "bundled_version": bundled_version(),
        "update": None
        if update is None
        else {
            "file": str(update_path()),
            "fetched_at": update.kept.fetched_at,
            "origin": update.kept.origin,
            "models": count_models(update.providers),
            "superseded": catalogue.is_update_superseded,
        },
        "models": models,
    }


def _named(
    name: str, price_list: PriceList, own_names: list[str], provider: str | None, at: datetime
) -> ModelRates:
    if price := price_list.own_price(name):
        return _own(name, price)
    # As a call to an unknown host in OpenAI's format would find it.
    seller, model = find(name, PriceQuery(name, catalogue="openai", provider=provider))
    if seller and model:
        return _listed(name, seller.id, model, at)
    sellers = {
        model.id.lower(): each.id
        for each in reversed(current_catalogue().providers.values())
        if provider in (None, each.id) and provider != LOCAL
        for model in each.models
    }
    near = [
        each
        if each in own_names or provider or find(each, PriceQuery(each, catalogue="openai")).model
        else f"{each} --provider {sellers[each]}"
        for each in get_close_matches(name.lower(), {*own_names, *sellers}, n=3)
    ]
    return ModelRates(name=name, source=None, provider=provider, entry=None, rates=[], near=near)


def _own(name: str, price: Price) -> ModelRates:
    tiers: dict[str | None, Price] = {None: price}
    tiers.update(price.service_tiers.items())
    rows = [
        _row(tier, start, own_rates(each, start + 1, [_LONG_WRITE]))
        for tier, each in tiers.items()
        for start in (0, *sorted(each.above))
    ]
    return ModelRates(name=name, source="own", provider=None, entry=name, rates=rows, near=[])


def _listed(name: str, provider: str | None, model: "ModelInfo", at: datetime) -> ModelRates:
    variants = {" ".join(each.when.values()): each.when for each in model.price_variants or ()}
    rows = []
    for tier, variant in [(None, {}), *variants.items()]:
        price = model.get_prices(at, variant)
        steps = {step.start for rate in vars(price).values() for step in getattr(rate, "tiers", ())}
        for start in sorted({0, *steps}):
            if rates := listed_rates(price, start + 1, [_LONG_WRITE]):
                rows.append(_row(tier, start, rates))
    is_updated = current_catalogue().is_from_update(model)
    return ModelRates(
        name=name,
        source="update" if is_updated else "bundled",
        provider=provider,
        entry=model.id,
        rates=rows,
        near=[],
    )


def _row(tier: str | None, above_tokens: int, rates: Rates) -> RateRow:
    premium, write = rates.extras.get(_LONG_WRITE), rates.cache_write_rate
    return {
        "tier": tier,
        "above_tokens": above_tokens,
        "input": _text(rates.input),
        "output": _text(rates.output),
        "cached_input": _text(rates.cached_input_rate),
        "cache_write": _text(write),
        "cache_write_1h": None if premium is None else _text(EXACT.add(write, premium)),
    }


def _text(dollars: Decimal) -> str:
    return f"{EXACT.normalize(dollars):f}"
