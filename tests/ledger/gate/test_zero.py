import warnings
from decimal import Decimal

import pytest

from ledger import Budget, Halted, Ledger, Limits, Usage, at_most
from projections.zero import warn_once
from tests.ledger.gate.shared.work import job, spend
from tests.support.ledger_reader import findings

FIELDS = ("max_cost", "max_total_tokens", "max_model_calls", "max_tool_calls")


def test_zero_stays_off_and_warns_once_at_the_callers_line(book):
    warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(3):
            assert job(book, 1, limits=Limits(max_cost=0.0, tools={"a": {"max_calls": 0}})) is None
        Limits(max_cost=None, cycle_threshold=0)
        assert Limits.model_validate_json('{"max_cost": "0"}').max_cost is None
    (warning,) = (each for each in seen if each.category is UserWarning)
    assert warning.filename == __file__
    assert "max_cost=0" in str(warning.message)
    assert "tools.a.max_calls=0" in str(warning.message)


def test_nothing_refuses_the_first_request_and_audits(book, db):
    for field in FIELDS[:3]:
        halt = job(book, 1, limits=Limits(**{field: at_most(-1)}, wrap_up_cost="0.02"))
        assert f'{field} is "nothing"' in str(halt)
    for limits in Limits(max_tool_calls="nothing"), Limits(tools={"a": {"max_calls": "nothing"}}):
        with pytest.raises(Halted, match='is "nothing"'), book.run("job", limits) as run:
            spend(run, 1)
            with run.tool_call("a", {}):
                pytest.fail("the tool ran")
    with pytest.raises(Halted, match='max_cost is "nothing"'), book.run("job") as run:
        spend(run, 1)
        book.amend(run.id, Limits(max_cost="nothing"), by="ops")
        spend(run, 1)
    assert findings(db) == []


def test_at_most_keeps_what_is_left_and_refuses_what_is_no_amount():
    assert [at_most(n) for n in (3, "0.40", 0, -0.5, 1e-17, Decimal("-0"))] == [
        *(3, "0.40"),
        *["nothing"] * 4,
    ]
    for bad in None, float("nan"), "lots", True:
        with pytest.raises(ValueError, match="not an amount"):
            at_most(bad)


def test_the_file_can_allow_nothing_and_its_zero_warns(tmp_path, monkeypatch):
    path = tmp_path / "haltledger.toml"
    path.write_text('[limits]\nmax_model_calls = "nothing"\nmax_cost = 0\n')
    monkeypatch.setenv("HALTLEDGER_CONFIG", str(path))
    with pytest.warns(UserWarning, match="max_cost=0") as seen:
        book = Ledger(str(tmp_path / "a.db"))
    with book:
        assert job(book, 1, limits=Limits(max_steps=5)).reason == "limit_model_calls"
    assert (seen[0].filename, seen[0].lineno) == (str(path), 3)


@pytest.mark.parametrize("is_amended", [False, True])
def test_the_last_cents_all_go_to_the_wrap_up_and_no_more(book, db, is_amended):
    last_cents = at_most("0.001")
    limits = Limits(max_cost="1" if is_amended else last_cents, wrap_up_cost="0.02")
    with pytest.raises(Halted, match=r"\$0.001 held") as caught, book.run("job", limits) as run:
        if is_amended:
            book.amend(run.id, Limits(max_cost=last_cents), by="ops")
        spend(run, 1)

    def wrap_up(input_tokens):
        with book.wrap_up(caught.value):
            with run.model_call(
                "house", "", input_tokens=input_tokens, max_output_tokens=1
            ) as call:
                call.record("ok", Usage(input=input_tokens, output=1))

    with pytest.raises(Halted):
        wrap_up(991)
    wrap_up(990)
    assert (book.runs()[0]["cost_micros"], findings(db)) == (1_000, [])


def test_a_wrap_up_cannot_pass_a_limit_that_was_lowered_to_what_is_spent(book, db):
    limits = Limits(max_cost="1", wrap_up_cost="0.5")
    with pytest.raises(Halted) as caught, book.run("job", limits) as run:
        with run.model_call("house", "", input_tokens=990, max_output_tokens=1) as call:
            call.record("ok", Usage(input=990, output=1))
        book.amend(run.id, Limits(max_cost="0.001"), by="ops")
        spend(run, 1)
    with pytest.raises(Halted, match="no wrap-up"), book.wrap_up(caught.value):
        with run.model_call("house", "", input_tokens=1, max_output_tokens=1):
            pytest.fail("the call was admitted")
    assert findings(db) == []


def test_a_budgets_zero_stays_off_and_warns_too():
    warn_once.cache_clear()
    with pytest.warns(UserWarning, match="max_cost=0 turns that limit of the budget off") as seen:
        assert Budget("free", window="1d", max_cost=0, max_runs=5).max_cost is None
    assert [warning.filename for warning in seen] == [__file__]
