"""What the rules, the fold and the audit skip for speed changes no result."""

import random
from contextlib import closing, suppress

import pytest

from ledger.log.connect import open_store
from ledger.log.streams import read_streams
from projections import approvals, recorded_requests, run_streaks, state
from projections import events as ev
from projections.audit import claims
from projections.chain import decode
from projections.limits import Limits
from projections.money import Usage
from projections.requests import ExitRequest, LinePlace, ProceedRequest, RetryRequest, ToolRequest
from projections.rules import gauges
from projections.shared.state import NO_SHARED_STATE, SharedState
from tests.formats.releases import restore
from tests.support.history import RATES, STEP, History, ask

CHOICES = {
    "max_steps": [1, 3],
    "max_consecutive_tool_failures": [1, 2],
    "loop_threshold": [1, 2],
    "cycle_threshold": [1, 2],
    "max_active_time": ["1s", "1h"],
    "max_elapsed_time": ["1s", "1h"],
    "max_model_calls": ["nothing", 2],
    "max_total_tokens": ["nothing", 500],
    "max_cost": ["nothing", "0.001"],
    "max_tool_calls": ["nothing", 3],
    "max_output_tokens_per_call": [5],
    "enforce": [False],
    "warn_at": ["0.1"],
    "tools": [{"A": {"loop_threshold": 1}}, {"A": {"max_calls": 1}}],
}
NEVER_SKIPPED = {"approval_ttl", "grant_ttl", "wrap_up_cost"}
WITHOUT_A_GAUGE = {"ignore_argument_keys", "ignore_patterns"}
RETRY = RetryRequest(call=1, retries=0, max_retry_after_ms=60_000, backoff_ms=900)
REQUESTS = [
    STEP,
    ask(100, 50),
    ask(100, None, rates=None),
    ToolRequest(names=("A", "B")),
    ToolRequest(names=("A",), prices_micros={"A": 900}),
    RETRY,
    ProceedRequest(),
    ExitRequest(failed=True),
]


def random_history(rng):
    given = History(**{k: rng.choice(CHOICES[k]) for k in rng.sample(list(CHOICES), 2)})
    for call in range(1, rng.randrange(5)):
        given.step().dispatch(ask(100, 50), place=LinePlace(follows=call - 1)).wait(400)
        given.answer(call, Usage(input=90, output=9), empty=rng.random() < 0.5)
        given.observe(rng.choice(["", "", "A", "B", "AB", "a", "?"]))
    return given


def those_that_matter(readings):
    return [g for g in readings if g.fires or (g.warn_at and g.value and "limit_" in g.reason)]


def test_a_decision_skips_no_gauge_that_fires_or_could_warn():
    assert {*CHOICES, *NEVER_SKIPPED, *WITHOUT_A_GAUGE} == set(Limits.model_fields)
    rng, fired = random.Random(1), set()
    for _ in range(600):
        given, parent = random_history(rng), random_history(rng)
        run, shared = given.state, SharedState({}, {"parent": parent.state})
        for request in REQUESTS:
            every = those_that_matter(gauges(run, request, given.at, shared))

            assert those_that_matter(gauges(run, request, given.at, shared, every=False)) == every
            fired |= {gauge.limit for gauge in every if gauge.fires}

    assert set(CHOICES) - fired == {"max_output_tokens_per_call", "enforce", "warn_at", "tools"}


@pytest.fixture
def runs(tmp_path):
    """The events of some runs, with an example of every type."""
    restore(2, db := str(tmp_path / "ledger.db"))
    with closing(open_store(db, "read")) as store:
        streams = [list(map(decode, records)) for _, records in read_streams(store)]
    return [rare_events(), *(each for each in streams if isinstance(each[0], ev.RunStarted))]


def rare_events():
    child = {"run_id": "child", "run_version": 2}
    given = History().step().dispatch(ask(1, 1)).fail(1, "refused")
    given.add(ev.RetryScheduled, request=RETRY, wait_ms=900).add(ev.DecisionInvalid, detail="d")
    given.start_tool("A", observed=True, price_micros=5).add(ev.ToolEntered, call=1, approval=1)
    given.add(ev.ToolPaused, call=1, signal="s", detail="d").add(ev.ToolSettled, call=1)
    timed_out = {"outcome": "tool_error", "result": "r", "fingerprint": "f", "overdue": True}
    given.add(ev.ToolFinished, call=1, **timed_out)
    given.add(ev.ToolReturned, call=1, outcome="tool_result", result="r")
    given.add(ev.RunResumed, owner="o").add(ev.BudgetsBound, definitions=0)
    given.add(ev.ChildWarned, limit="max_cost", value=1, **child)
    prices = {"model": "house", "price": RATES, "was_micros": 1, "cost_micros": 2}
    given.add(ev.ChildRepriced, call=1, by="o", **prices, **child)
    return given.finish().add(ev.KeyReleased, by="o").events


def outcomes(runs):
    """What the audit and the fold make of an event of each type, after one of each type."""
    examples = {event.type: event for events in runs for event in events}
    starts = {event.type: events[:n] for events in runs for n, event in enumerate(events, 1)}
    assert set(examples) == set(ev.EVENT_TYPES)
    pairs = [(events[:n], events[n]) for events in runs for n in range(1, len(events))]
    pairs += [(start, event) for start in starts.values() for event in examples.values()]
    for start, event in pairs:
        run, request = state.fold(start[:1]), recorded_requests.request_behind(event)
        for earlier in start[1:]:
            with suppress(state.InconsistentLog):
                state.apply(run, earlier)
        try:
            yield request, list(claims.check_claims(run, event, request, NO_SHARED_STATE))
            state.apply(run, event)
        except state.InconsistentLog as error:
            yield str(error)
        yield run


def test_an_event_is_passed_over_only_where_it_would_have_no_effect(runs, monkeypatch):
    quick = list(outcomes(runs))
    for module, name, types in [
        (approvals, "_MAY_BE_OUT_OF_TURN", ev.EVENT_TYPES),
        (approvals, "_FIRST_TO_MATTER", ev.EVENT_TYPES),
        (claims, "_ABOUT_A_TOOLS_RUNNING", ev.EVENT_TYPES),
        (recorded_requests, "_COMMON_OUTCOMES", ()),
        (run_streaks, "_LEAVE_STREAKS", ()),
        (state, "_ALWAYS_THE_RUNS_OWN", ()),
    ]:
        monkeypatch.setattr(module, name, types)

    assert list(outcomes(runs)) == quick
