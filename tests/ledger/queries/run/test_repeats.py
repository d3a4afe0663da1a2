from hypothesis import given
from hypothesis import strategies as st

from ledger.queries.run.repeats import repeats


def test_the_shortest_period_that_covers_most_is_folded():
    assert list(repeats("aaaabcbcbcb")) == [(0, 1, 3), (4, 2, 2), (10, 1, 0)]


@given(st.text("abc", max_size=40))
def test_folding_loses_nothing(text):
    blocks = [text[start : start + period] * (times + 1) for start, period, times in repeats(text)]

    assert "".join(blocks) == text
