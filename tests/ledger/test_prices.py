from datetime import UTC, datetime
from decimal import Decimal
from math import ceil

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from ledger import Limits, Price, Usage
from ledger.prices import BilledUsage, PriceList, PriceQuery
from projections.charges import charge_answer, project
from projections.requests import ModelRequest

AT = datetime(2026, 11, 2, tzinfo=UTC)
SONNET = "claude-sonnet-4-5"
SEARCHES = {"web_searches": 2}
PRIORITY = (("service_tier", "priority"),)


def hold(query, usage, prices=None):
    rates = (prices or PriceList({})).held(query, usage.input, AT)
    sizes = {"input_tokens": usage.input, "output_cap": usage.output, "extras": query.extras}
    return project(ModelRequest(model="m", input_method="given", rates=rates, **sizes), Limits())


def micros(query, usage, prices=None, **said):
    billed_usage = BilledUsage(usage, **{"extras": query.extras, **said})
    rates = (prices or PriceList({})).billed(query, billed_usage, AT)
    return charge_answer(hold(query, usage), usage, rates, billed_usage.extras).cost_micros


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
@pytest.mark.parametrize("size", [10_000, 200_000, 200_001, 272_001])
def test_the_catalogue_agrees_and_the_hold_covers_the_charge(provider, size):
    usage = Usage(input=size, cached_input=9_000, cache_write=990, output=333)
    theirs = genai_prices.Usage(
        input_tokens=size, cache_read_tokens=9_000, cache_write_tokens=990, output_tokens=333
    )
    compared = 0
    for model in get_snapshot().find_provider(None, provider, None).models:
        for variant in (), PRIORITY, (("service_tier", "flex"),), (("speed", "fast"),):
            query = PriceQuery(model.id, catalogue=provider, variant=variant)
            if (cost := micros(query, usage)) is not None:
                known = genai_prices.calc_price(
                    theirs,
                    model.id,
                    provider_id=provider,
                    genai_request_timestamp=AT,
                    price_context=dict(variant),
                )
                assert cost == ceil(known.total_price * 10**6), query
                assert cost <= hold(query, usage).cost_micros, query
                compared += 1
    assert compared > 40


def test_one_token_past_a_tier_prices_the_whole_call():
    costs = [micros(PriceQuery(SONNET), Usage(input=n, output=0)) for n in (200_000, 200_001)]
    assert costs == [600_000, 1_200_006]


def test_a_cache_write_is_held_only_where_it_can_happen():
    usage = Usage(input=1000, output=0)
    orders = [
        PriceQuery(SONNET, may_write_cache=False),
        PriceQuery(SONNET),
        PriceQuery(SONNET, extras={"cache_write_1h": 1000}),
    ]
    assert [hold(query, usage).cost_micros for query in orders] == [3_000, 3_750, 6_000]


def test_only_the_long_lived_part_of_a_cache_write_costs_double():
    usage = Usage(input=1000, cache_write=1000, output=0)
    assert micros(PriceQuery(SONNET), usage, extras={"cache_write_1h": 400}) == 600 * 3.75 + 400 * 6


def test_a_cheap_tier_is_held_at_the_standard_rate_and_billed_as_served():
    query, usage = (
        PriceQuery("gpt-5", variant=(("service_tier", "flex"),)),
        Usage(input=0, output=100),
    )
    assert (hold(query, usage).cost_micros, micros(query, usage)) == (1_000, 500)
    assert micros(query, usage, variant=(("service_tier", "default"),)) == 1_000


def test_a_tier_that_the_account_chose_is_held_from_then_on():
    prices, query, usage = PriceList({}), PriceQuery("gpt-5"), Usage(input=0, output=100)
    assert micros(query, usage, prices, variant=PRIORITY) == 2_000
    assert hold(query, usage, prices).cost_micros == 2_000


@pytest.mark.parametrize(
    ("query", "fees"),
    [
        (PriceQuery(SONNET), 20_000),
        (
            PriceQuery("claude-3-haiku"),
            20_000,
        ),  # its entry lists no fee, but its provider's others do
        (PriceQuery("gpt-5"), 20_000),  # under a price of our own
        (PriceQuery("house", "https://api.anthropic.com/v1/messages"), 20_000),
        (PriceQuery("house", catalogue="openai"), 0),  # nothing says whose search this is
    ],
)
def test_a_search_fee_comes_from_the_catalogue(query, fees):
    prices = PriceList(dict.fromkeys(["gpt-5", "house"], Price(input=1, output=1)))
    query, usage = query._replace(extras=SEARCHES), Usage(input=0, output=0)
    assert micros(query, usage, prices) == hold(query, usage, prices).cost_micros == fees


def test_an_own_price_comes_before_the_catalogue():
    prices = PriceList({"gpt-5": Price(input="0.5", output=0)})
    assert prices.held(PriceQuery("gpt-5"), 1, AT).input == Decimal("0.5")
    assert micros(PriceQuery("gpt-5", variant=PRIORITY), Usage(input=3, output=9), prices) == 2


@pytest.mark.parametrize(
    "query",
    [
        PriceQuery("my-azure-deploy", catalogue="openai"),
        PriceQuery("gpt-5", catalogue=""),
        PriceQuery("gpt-5", "https://api.anthropic.com/v1/messages"),
        PriceQuery("whisper-1"),
    ],
)
def test_a_price_that_nobody_knows_is_not_guessed(query):
    assert PriceList({}).held(query, 1, AT) is None


TIERED = Price(
    input=1,
    output=10,
    cache_write=2,
    cache_write_1h=5,
    above={1000: Price(input=3, output=30)},
    service_tiers={"priority": Price(input=7, output=70)},
)


@pytest.mark.parametrize(
    ("asked", "usage", "expected"),
    [
        ({}, Usage(input=1000, output=1), 1_010),
        ({}, Usage(input=1001, output=1), 3_033),
        ({"variant": PRIORITY}, Usage(input=10, output=1), 140),
        ({"extras": {"cache_write_1h": 4}}, Usage(input=10, cache_write=10, output=0), 32),
    ],
)
def test_an_own_price_has_tiers_and_a_long_cache_rate(asked, usage, expected):
    prices, query = PriceList({"house": TIERED}), PriceQuery("house[1m]", **asked)
    assert micros(query, usage, prices) == expected <= hold(query, usage, prices).cost_micros


def test_a_plain_price_dumps_only_its_four_rates():
    assert len(Price(input=1, output=2).model_dump()) == 4
    assert Price.model_validate_json(TIERED.model_dump_json()) == TIERED
    with pytest.raises(ValueError, match="side by side"):
        Price(input=1, output=1, above={5: TIERED})
