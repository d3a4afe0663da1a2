from datetime import UTC, datetime, timedelta

from projections import events as ev
from projections.charges import project
from projections.limits import Limits
from projections.money import Rates, Usage
from projections.nearness import nearness
from projections.requests import ModelRequest

AT = datetime(2026, 11, 2, tzinfo=UTC)
RATES = Rates(input=1, output=10)


def peaks(limits, *events):
    started = ev.RunStarted(at=AT, name="agent", limits=limits, rules=1, owner="test")
    found = nearness([started, ev.StepStarted(at=AT, step=1), *events])
    return {near.limit: (near.peak, near.value) for near in found}


def call(used, rates=RATES):
    """It holds 120 tokens and 300 micro-dollars."""
    request = ModelRequest(
        model="m", input_tokens=100, input_method="given", output_cap=20, rates=rates
    )
    hold = project(request, Limits())
    return (
        ev.ModelDispatched(at=AT, call=1, step=1, request=request, hold=hold, body=""),
        ev.ModelCompleted(at=AT, call=1, charge=hold, usage=Usage(input=used, output=0), reply=""),
    )


def tool(number, outcome):
    return (
        ev.ToolStarted(at=AT, call=number, name="t", arguments=""),
        ev.ToolFinished(at=AT, call=number, outcome=outcome, result="", fingerprint=str(number)),
    )


def test_the_peak_is_the_hold_even_when_the_call_costs_less():
    found = peaks(Limits(max_cost="0.001"), *call(used=5))

    assert found["max_cost"] == (300, 1_000)
    assert found["max_total_tokens"] == (120, None)
    assert found["max_steps"] == (1, 50)


def test_an_overrun_after_the_last_decision_is_the_peak():
    assert peaks(Limits(max_cost="0.001"), *call(used=1_500))["max_cost"] == (1_500, 1_000)


def test_an_unpriced_call_makes_the_peak_cost_unknown():
    assert peaks(Limits(), *call(used=5, rates=None))["max_cost"] == (None, None)


def test_a_streak_keeps_its_peak_after_it_is_reset():
    failures = (*tool(1, "tool_error"), *tool(2, "tool_error"), ev.StepStarted(at=AT, step=2))
    found = peaks(Limits(tools={"t": {"max_calls": 4}}), *failures, *tool(3, "tool_result"))

    assert found["max_consecutive_tool_failures"] == (2, 3)
    assert found["max_calls"] == (3, 4)


def test_time_runs_to_the_end_of_the_run():
    end = ev.RunFinished(at=AT + timedelta(seconds=9), status="completed")

    assert peaks(Limits(max_active_time=10), end)["max_active_time"] == (9_000, 10_000)
