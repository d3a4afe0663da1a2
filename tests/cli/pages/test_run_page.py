import re

from ledger import Budget, Limits
from ledger.queries.run.history import read_history
from ledger.report.usage_series import usage_series
from tests.cli.operating import refunder
from tests.cli.parsed_page import Page
from tests.cli.scenes import ask, loop, one_store, play, use

pytestmark = one_store


def drawn(cli, run="last"):
    assert cli("show", run, "--html", "run.html").code == 0
    return Page("run.html").words


def test_a_hold_rises_and_settles_on_the_run_and_on_its_budget(book, cli):
    book.set_budget(Budget("hourly", max_cost=1, max_runs=2, window="1h"))
    play(book)
    run_id = play(book, lambda run: [ask(run) for _ in range(3)], Limits(max_cost="0.0006"))

    levels = {
        (series.limit, series.scope): [level[1:] for level in series.levels]
        for series in usage_series(read_history(book._context.store, run_id))
    }
    assert levels["max_cost", "run"] == [(0, 0), (0, 300), (200, 0), (200, 300), (400, 0)]
    assert levels["max_cost", "budget:hourly"] == [(200, 300), (400, 0), (400, 300), (600, 0)]
    assert ("max_total_tokens", "run") not in levels
    words = drawn(cli)
    assert "Halted: its limit on cost did not" in words and "confirmed by replay" in words
    assert "max_cost: stopped the run peak $0.0005 of $0.0006; $0.0003 refused" in words

    play(book)
    assert "max_runs: stopped the run budget hourly: peak 2 of 2; 1 refused" in drawn(cli)


def test_it_says_who_reviewed_held_and_erased_the_run(book, cli):
    play(book, loop)
    cli("review", "last", "--by", "lee", "--note", "<b>fair</b>")
    cli("hold", "last", "--by", "kim")
    assert re.search("Reviewed by lee at .*: <b>fair</b> Held against erasure, by kim", drawn(cli))

    cli("hold", "last", "--release")
    cli("erase", "last", "--yes", "--by", "omar", "--reason", "asked")
    assert re.search(r"not kept\) Erased its content, by omar at .* UTC: asked", drawn(cli))


def test_repeats_are_folded_and_a_long_timeline_loses_its_middle(book, cli, monkeypatch):
    play(book, loop, Limits(loop_threshold=5))
    words = drawn(cli)
    assert "Steps 2 to 5: the step above, 4 more times" in words
    assert "loop_threshold: stopped the run peak 5 of 5" in words and "peak 0" not in words

    monkeypatch.setattr("cli.pages.run_page.MOST_ROWS", 2)
    words = drawn(cli)
    assert "Step 1 2 rows left out" in words and "4 more times" in words


def test_only_a_completed_run_is_green(book, cli):
    for body, colour in (ask, "good"), (loop, "warning"), (lambda run: 1 / 0, "warning"):
        play(book, body)
        drawn(cli)
        assert f'class="verdict {colour}"' in Page("run.html").source


def test_a_page_without_content_holds_none(book, cli):
    def body(run):
        with run.model_call("house", "PRIVATE", input_tokens=1, max_output_tokens=1) as call:
            call.record("PRIVATE", None)
        while True:
            with run.step():
                use(run, arguments={"PRIVATE": "PRIVATE"}, result="PRIVATE")

    book.set_budget(Budget("each", max_runs=1, window="1h", per="tag:customer"))
    looped, refused = (play(book, body, user="PRIVATE", tags={"customer": "PRIVATE"}) for _ in "12")
    cli("review", looped, "--by", "lee", "--note", "PRIVATE")
    cli("hold", looped, "--by", "kim", "--reason", "PRIVATE")
    rejected = refunder(book, "PRIVATE").run("r", "PRIVATE").run_id
    book.reject(rejected, by="lee", note="PRIVATE")

    for run_id in looped, refused, rejected:
        assert "PRIVATE" in drawn(cli, run_id)
        assert cli("show", run_id, "--html", "run.html", "--no-content").code == 0
        page = Page("run.html")
        assert "PRIVATE" not in page.source and "left out of this page" in page.words
    assert "give --html" in cli("show", looped, "--no-content").err
