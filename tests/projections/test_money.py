from decimal import Decimal

import pytest

from projections.money import Rates, format_dollars, parse_dollars, to_micros

LARGEST = "9223372036854.775807"


@pytest.mark.parametrize(
    ("given", "micros"),
    [(" $0.40 ", 400_000), (0.1, 100_000), (0, 0), ("0.0000019", 1), (LARGEST, 2**63 - 1)],
)
def test_dollars_are_read_exactly_and_a_limit_is_rounded_down(given, micros):
    assert to_micros(parse_dollars(given)) == micros


@pytest.mark.parametrize("given", ["-0.01", "nan", "inf", LARGEST + "1"])
def test_an_amount_out_of_range_is_refused(given):
    with pytest.raises(ValueError, match=f"'{given}' is out of range"):
        parse_dollars(given)


@pytest.mark.parametrize("given", ["", "1,5", "5$"])
def test_text_that_is_no_amount_is_refused(given):
    with pytest.raises(ValueError, match="is not an amount"):
        parse_dollars(given)


@pytest.mark.parametrize(
    ("micros", "text"),
    [(0, "$0.00"), (1, "$0.000001"), (500_000, "$0.50"), (1_234_567_800, "$1,234.5678")],
)
def test_an_amount_is_written_exactly(micros, text):
    assert format_dollars(micros) == text


@pytest.mark.parametrize("rate", ["input", "output", "cached_input", "cache_write"])
def test_a_model_is_free_only_if_every_rate_is_zero(rate):
    zero = {"input": 0, "output": 0}
    assert Rates(**zero, extras={"web": 0}).is_free
    assert not Rates(**zero | {rate: 1}).is_free
    assert not Rates(**zero, extras={"web": 1}).is_free


def test_a_cache_rate_of_zero_is_not_the_input_rate():
    given, left_out = (
        Rates(input=3, output=0, cached_input=0, cache_write=0),
        Rates(input=3, output=0),
    )
    assert (given.cached_input_rate, given.cache_write_rate) == (0, 0)
    assert (left_out.cached_input_rate, left_out.cache_write_rate) == (Decimal(3), Decimal(3))
