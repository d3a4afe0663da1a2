from datetime import timedelta
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from projections.durations import format_duration, parse_duration
from projections.limits import IGNORE_FIELDS, Limits
from projections.money import Price, format_dollars, to_micros

ALWAYS_ON = {"max_steps": 50, "max_consecutive_tool_failures": 3, "loop_threshold": 3}
OPTIONAL = [
    name
    for name in Limits.model_fields
    if name not in {*ALWAYS_ON, "tools", "enforce", *IGNORE_FIELDS}
]


def test_only_three_limits_are_on_by_default():
    assert {name: value for name, value in Limits() if value} == ALWAYS_ON | {"enforce": True}


@pytest.mark.filterwarnings("ignore:.*turns that limit off")
@pytest.mark.parametrize("off", [0, "0", None])
def test_zero_or_none_is_off_but_not_for_the_first_three(off):
    assert Limits(**dict.fromkeys(OPTIONAL, off)) == Limits()
    for name in ALWAYS_ON:
        with pytest.raises(ValueError, match="cannot be off"):
            Limits(**{name: off})


@pytest.mark.parametrize(
    ("length", "ms"),
    [
        ("90s", 90_000),
        ("15m", 900_000),
        ("2h", 7_200_000),
        ("7d", 604_800_000),
        ("1.5m", 90_000),
        ("250ms", 250),
        ("90", 90_000),
        (90, 90_000),
        (1.1, 1_100),
        (0.1 + 0.2, 300),
        (Decimal("0.0011"), 2),
        (1e-12, 1),
        (timedelta(microseconds=1), 1),
    ],
)
def test_a_duration_is_rounded_up_to_a_millisecond(length, ms):
    assert Limits(max_active_time=length).max_active_time == timedelta(milliseconds=ms)


@given(st.integers(0, 10**12))
def test_a_written_duration_reads_back(ms):
    assert parse_duration(format_duration(ms)) == timedelta(milliseconds=ms)


@pytest.mark.parametrize(
    ("dollars", "micros"),
    [("0.40", 400_000), ("$2", 2_000_000), (0.29, 290_000), (3, 3_000_000), (Decimal("19e-7"), 1)],
)
def test_a_cost_limit_is_exact_and_never_rounded_up(dollars, micros):
    assert to_micros(Limits(max_cost=dollars).max_cost) == micros


def test_dollars_are_written_exactly():
    written = [format_dollars(micros) for micros in (0, 1, 400_000, 1_234_567_800)]
    assert written == ["$0.00", "$0.000001", "$0.40", "$1,234.5678"]


@pytest.mark.parametrize(
    ("name", "values", "advice"),
    [
        ("max_steps", [-1, 1.5, True, "ten", 2**63], "whole number of 1 or more"),
        ("max_tool_calls", [-1, float("inf"), False, []], "or 0 or None for off"),
        ("max_cost", ["ten", "1,50", True, ""], 'give dollars, such as "0.40"'),
        ("max_cost", [-1, "nan", float("inf"), "1e30"], "give dollars from 0"),
        ("max_cost", ["0.0000001"], "under a millionth"),
        ("max_active_time", ["soon", "-1s", "1w", -1, True, float("nan"), 10**400], '"90s"'),
        ("max_active_time", [timedelta(seconds=-1), "36501d"], "from 0 to 36500d"),
        ("max_costs", [1], "did you mean 'max_cost'"),
        ("tools", [{"mail": {"max_call": 1}}], "did you mean 'max_calls'"),
        ("tools", [{"mail": {"ignore_keys": "pid"}}], "valid tuple"),
    ],
)
def test_a_bad_limit_is_named_with_its_fix(name, values, advice):
    for value in values:
        with pytest.raises(ValueError, match=advice) as raised:
            Limits(**{name: value})
        assert name in str(raised.value)


def test_a_negative_price_is_refused():
    with pytest.raises(ValueError, match="give dollars from 0"):
        Price(input=-1, output=1)
