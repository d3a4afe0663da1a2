import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from cli.console.kept_answers import MAX_ANSWERS, KeptAnswers
from ledger.errors import StoreUnavailable
from tests.support.eventually import eventually


@pytest.fixture
def ask(clock):
    with closing(KeptAnswers(lambda: SimpleNamespace(now=clock, close=lambda: None))) as kept:

        def value(work, question="total"):
            answer = kept.get(question, clock.now, lambda context: work())
            return answer and answer.value

        yield value


def test_the_last_answer_is_given_while_the_next_is_worked_out(ask, clock):
    assert ask(lambda: 1) is None
    eventually(lambda: ask(lambda: 2), 1)
    clock.advance(seconds=3)
    may_end = threading.Event()
    assert ask(lambda: may_end.wait(30) and 3) == ask(lambda: 4) == 1
    may_end.set()
    eventually(lambda: ask(lambda: 5), 3)


def test_an_old_answer_is_not_shown(ask, clock):
    eventually(lambda: ask(lambda: 1), 1)
    clock.advance(minutes=5, seconds=1)
    assert ask(lambda: 2) is None


def test_a_failure_is_raised_in_place_of_the_last_answer_and_then_tried_again(ask, clock):
    def fail():
        raise StoreUnavailable("away")

    eventually(lambda: ask(lambda: 1), 1)
    clock.advance(seconds=3)
    with pytest.raises(StoreUnavailable):
        eventually(lambda: ask(fail), "raised")
    eventually(lambda: ask(lambda: 2), 2)


def test_only_so_many_answers_are_kept(ask):
    eventually(lambda: ask(lambda: 1), 1)
    for question in range(MAX_ANSWERS):
        ask(lambda: 0, question)
    assert ask(lambda: 2) is None
