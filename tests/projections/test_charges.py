from decimal import Decimal, localcontext

import pytest

from projections.charges import Totals, charge_answer, outcome_of_status, overrun, project
from projections.limits import Limits
from projections.money import Rates, Usage, cost_micros
from projections.requests import UsageCheck
from tests.support.history import RATES, History, ask

LARGEST = 2**63 - 1
PROJECTION = Totals(input_tokens=100, output_tokens=50, cost_micros=600)


def in_flight(rates=RATES):
    return History().step().dispatch(ask(100, 50, rates))


def test_a_call_with_no_outcome_stays_held():
    state = in_flight().state
    assert (state.held, state.settled) == (PROJECTION, Totals())


@pytest.mark.parametrize(
    ("outcome", "settled", "estimated_micros"),
    [
        (Usage(input=7, output=2), Totals(7, 0, 2, 27), 0),
        (Usage(input=0, output=0), Totals(), 0),
        (Usage(input=7, output=0, cached_input=4, cache_write=3), Totals(7, 4, 0, 7), 0),
        (None, PROJECTION, 600),
        ("refused", Totals(), 0),
        ("ambiguous", PROJECTION, 600),
    ],
)
def test_each_outcome_counts_as_a_call_and_has_its_charge(outcome, settled, estimated_micros):
    given = in_flight()
    state = (given.fail if isinstance(outcome, str) else given.answer)(1, outcome).state
    assert (state.model_calls, state.held, state.settled) == (1, Totals(), settled)
    assert state.estimated_micros == estimated_micros
    assert given.decide(UsageCheck()) is None


@pytest.mark.parametrize(
    "counts",
    [
        {"input": -1},
        {"output": -1},
        {"cached_input": -1},
        {"cache_write": -1},
        {"cached_input": 4, "cache_write": 4},
    ],
)
def test_impossible_usage_costs_the_projection_and_halts(counts):
    given = in_flight().answer(1, Usage(**{"input": 7, "output": 2} | counts))
    halt = given.decide(UsageCheck())
    assert given.state.settled == PROJECTION
    assert (halt.reason, halt.cause, halt.events) == ("model_unavailable", "impossible_usage", (4,))
    assert halt.scope == "run"


def test_only_502_and_504_are_ambiguous_statuses():
    assert [s for s in range(400, 600) if outcome_of_status(s, 1) == "ambiguous"] == [502, 504]


def test_a_late_outcome_replaces_a_provisional_estimate():
    given = in_flight().fail(1, "ambiguous", provisional=True)
    assert given.state.settled == PROJECTION
    state = given.answer(1, Usage(input=7, output=2)).state
    assert (state.held, state.settled, state.estimated_micros) == (Totals(), Totals(7, 0, 2, 27), 0)


def test_an_unknown_price_is_unknown_unless_the_call_was_refused():
    assert in_flight(None).answer(1, Usage(input=7, output=2)).state.settled.unpriced_calls == 1
    assert in_flight(None).fail(1, "refused").state.settled == Totals()


def test_the_rates_of_the_answer_replace_those_that_were_held():
    given = in_flight().answer(1, Usage(input=7, output=2), rates=Rates(input=2, output=3))
    assert given.state.settled.cost_micros == 20


@pytest.mark.parametrize(
    ("asked", "limit", "held"), [(None, None, 0), (9, None, 9), (None, 5, 5), (9, 5, 5), (3, 5, 3)]
)
def test_the_limit_sets_or_lowers_the_cap_of_each_choice(asked, limit, held):
    hold = project(ask(100, asked, choices=2), Limits(max_output_tokens_per_call=limit))
    assert (hold.input_tokens, hold.output_tokens) == (100, 2 * held)


def test_input_is_held_at_the_dearest_rate_and_each_part_is_charged_once():
    rates = Rates(input=3, output=15, cached_input="0.30", cache_write="3.75", extras={"web": 500})
    hold = project(ask(10_000, 100, rates), Limits())
    usage = Usage(input=10_000, output=40, cached_input=9_000, cache_write=990)
    assert hold.cost_micros == 37_500 + 1_500
    # 30 + 2,700 + 3,712.5 + 600 + 1,000
    assert charge_answer(hold, usage, rates, {"web": 2}).cost_micros == 8_043


def test_a_call_is_rounded_up_once_whatever_the_threads_precision():
    assert cost_micros([(1, Decimal("0.4")), (1, Decimal("0.4"))]) == 1
    with localcontext(prec=2):
        assert cost_micros([(1_234_567, Decimal("0.1"))]) == 123_457


def test_usage_past_the_projection_is_an_overrun():
    hold = project(ask(100, 50), Limits())
    for input_tokens, then in (99, (0, 0)), (100, (0, 0)), (101, (1, 1)):
        charge = charge_answer(hold, Usage(input=input_tokens, output=50), RATES, {})
        assert overrun(hold, charge) == then


def test_the_figures_of_a_halt_saturate():
    given = History(max_cost=1).step()
    for call in 1, 2:
        given.dispatch(ask()).answer(call, Usage(input=10**30, output=10**30))
    given.dispatch(ask(10**30)).dispatch(ask(10**30))
    halt = given.decide(ask(10**30))
    assert (halt.settled, halt.held, halt.requested) == (LARGEST, LARGEST, LARGEST)
    assert History(max_total_tokens=1).decide(ask(10**30, 10**30)).requested == LARGEST


def test_a_saturated_hold_is_given_back_exactly():
    given = History().step().dispatch(ask(10**30)).dispatch(ask(100, 50)).fail(1, "refused")
    assert given.state.held == PROJECTION


def test_extras_are_held_at_their_rates_and_one_without_a_rate_adds_nothing():
    rates = Rates(input=1, output=10, extras={"web": 500})
    assert (
        project(ask(100, 50, rates, extras={"web": 2, "other": 9}), Limits()).cost_micros == 1_600
    )


def test_a_charge_keeps_the_cache_counts():
    usage = Usage(input=9, output=0, cached_input=4, cache_write=3)
    charge = charge_answer(project(ask(), Limits()), usage, RATES, {})
    assert (charge.cached_input_tokens, charge.cache_write_tokens) == (4, 3)


@pytest.mark.parametrize(("held_at", "charged_at"), [(None, RATES), (RATES, None), (None, None)])
def test_an_overrun_has_no_cost_unless_both_prices_are_known(held_at, charged_at):
    hold = project(ask(100, 50, held_at), Limits())
    assert overrun(hold, charge_answer(hold, Usage(input=107, output=50), charged_at, {})) == (7, 0)
