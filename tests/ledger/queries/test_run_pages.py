from datetime import timedelta

import pytest

from ledger import Limits, Usage
from ledger.queries import run_pages
from ledger.queries.run_pages import (
    Place,
    RunSearch,
    all_ids,
    all_ids_if_few,
    count_runs,
    page_if_near,
    page_of,
)
from ledger.queries.runs import SORT_KEYS, list_runs
from ledger.queries.selection import RunFilter
from tests.cli.scenes import ask, loop, play

EVERYTHING = RunFilter()


@pytest.fixture
def store(book, clock, monkeypatch):
    """Twelve runs, of which "few" is five."""
    monkeypatch.setattr(run_pages, "FEW_RUNS", 5)
    monkeypatch.setattr(run_pages, "_FEW_RUNS_BY_TEXT", 5)
    for number in range(11):
        usage = Usage(input=number % 4, output=1)
        labels = {
            "user": f"user-{number % 3}",
            "tags": {"a": "Zürich" if number else "100%", "b": "1"},
        }
        play(
            book, lambda run, usage=usage: ask(run, usage=usage), name=f"job-{number % 2}", **labels
        )
        clock.advance(minutes=1)
    play(book, loop, Limits(max_steps=1), name="ÉTÉ")
    return book._context.store


def test_every_way_to_a_page_agrees_with_the_list_of_the_command(store):
    for selection in EVERYTHING, RunFilter(name=("job-1",)), RunFilter(status=("halted",)):
        for sort in None, *SORT_KEYS:
            listed = [run["id"] for run in list_runs(store, selection, sort=sort)]
            for is_ascending in False, True:
                search = RunSearch(selection, "", sort, is_ascending)
                ids = all_ids(store, search)
                assert ids == (listed[::-1] if is_ascending else listed)
                assert count_runs(store, search) == len(ids)
                expected = {Place(): 0}
                expected |= {Place(after=run): n + 1 for n, run in enumerate(ids)}
                expected |= {Place(before=run): max(0, n - 2) for n, run in enumerate(ids)}
                for place, first in expected.items():
                    page = ids[first : first + 2], first > 0, first + 2 < len(ids)
                    assert page_of(ids, search, place, 2) == page
                    near = page_if_near(store, search, place, 2)
                    assert near == page or (near is None and (sort or selection != EVERYTHING))


def test_a_page_goes_on_from_a_run_that_no_longer_matches(store):
    everything = all_ids(store, RunSearch(EVERYTHING))
    search = RunSearch(RunFilter(name=("job-1",)))
    page = page_of(all_ids(store, search), search, Place(after=everything[3]), 2)
    assert page.ids == [everything[4], everything[6]]


def test_only_an_index_that_leaves_few_runs_gives_the_whole_list_at_once(store, clock):
    for selection, count in (
        (RunFilter(user=("user-1",), name=("job-1",)), 2),
        (RunFilter(since=clock.now - timedelta(minutes=2)), 3),
        (RunFilter(status=("running", "waiting")), 0),
    ):
        search = RunSearch(selection, sort="cost")
        assert all_ids_if_few(store, search) == all_ids(store, search)
        assert count_runs(store, search) == count
    for selection in EVERYTHING, RunFilter(until=clock.now), RunFilter(status=("halted",)):
        assert all_ids_if_few(store, RunSearch(selection)) is None


def test_a_text_is_literal_and_in_any_case(store):
    newest = all_ids(store, RunSearch(EVERYTHING))[0]
    expected = {"été": 1, "ZÜR": 10, "%": 1, "_": 0, "a=100": 1, "user-2": 3, "\0'": 0}
    expected |= {newest.upper(): 1, newest[:3]: 12}
    assert {text: count_runs(store, RunSearch(EVERYTHING, text)) for text in expected} == expected
