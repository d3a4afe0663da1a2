import html
import re
from contextlib import suppress

from cli.pages.money import total_cents
from ledger import ApprovalNeeded, Breaker, Budget, Limits, Usage
from ledger.queries import run_pages
from tests.cli.console.site import words
from tests.cli.scenes import ask, loop, one_store, play
from tests.support.eventually import eventually


def spend_a_dollar(run):
    ask(run, usage=Usage(input=1_000_000, output=0))


def wait_for_approval(book, key):
    @book.tool(needs_approval=True)
    def refund(card):
        return "refunded"

    with suppress(ApprovalNeeded), book.run("support", key=key) as run:
        refund("4111-secret")
    return run.id


def test_its_figures_are_those_of_the_commands_and_link_to_their_runs(site, book, clock, cli):
    play(book, spend_a_dollar)
    clock.advance(days=7)
    book.set_budget(Budget("daily", per="user", max_cost="5", window="1d"))
    play(book, spend_a_dollar, user="ann")
    play(book, loop, Limits(max_steps=2))
    clock.advance(seconds=61)
    with site.client("viewer") as client, book.run("busy") as run:
        spend_a_dollar(run)
        page = client.get("/?period=7d")
        total = cli("cost", "--since=2026-11-03", "--json").json["total"]
        stats = cli("stats", "--since=2026-11-03", "--json").json
        assert (total_cents(total), stats["total"]["runs"]) == ("$2.00", 3)
        for figures in (
            "In the last minute $1.00 Running 1",
            "Spent $2.00 Runs started 3 Completed 1 Halted 1 Failed 0",
            "To approve 0 Halts to review 1",
            "2026-11-09: $2.00",
            "it reached its limit on steps 1 33.3% $0.0004",
            "$4.00 left of $5.00 for ann",
        ):
            assert figures in words(page)
        assert "Spent $3.00" in words(client.get("/"))
        assert "2026-11-09 09:00: $2.00" in words(client.get("/?period=24h"))
        counts = re.findall(r'<dd><a href="(/runs[^"]*)">(\d+)<', page.text)
        assert len(counts) >= 6
        for link, count in counts:
            assert client.get(html.unescape(link)).text.count("data-run=") == int(count)


@one_store
def test_it_counts_only_what_nobody_has_decided_and_shows_no_content(site, book, cli):
    wait_for_approval(book, "a")
    book.approve(wait_for_approval(book, "b"), by="ann")
    book.set_breaker(Breaker(max_average_steps=8))
    assert cli("breaker", "open", "--by=bo").code == 0
    with site.client() as client:
        page = words(client.get("/"))
    assert "To approve 1" in page and "support refund" in page and "secret" not in page
    assert "The breaker is open, so new runs are refused Bo opened it." in page


@one_store
def test_unknown_cost_is_never_zero(site, book):
    with site.client("viewer") as client:
        assert "No runs yet" in words(client.get("/"))
        assert client.get("/?period=ever").status_code == 400
        play(book, lambda run: ask(run, "nobody-knows"), name="<i>")
        page = client.get("/")
    assert "In the last minute unknown" in words(page) and "Spent unknown" in words(page)
    assert "leaves out 1 call with no known price" in words(page) and "<i>" not in page.text


def test_a_large_ledger_is_added_up_in_the_background(site, book, clock, monkeypatch):
    monkeypatch.setattr(run_pages, "FEW_RUNS", 0)
    play(book, spend_a_dollar)
    with site.client("viewer") as client:
        assert "Adding up every run" in words(client.get("/"))
        eventually(lambda: client.get("/").status_code, 200)
        play(book, spend_a_dollar)
        clock.advance(seconds=20)
        page = words(client.get("/"))
        assert "Spent $1.00" in page and "as of 20s ago" in page
        eventually(lambda: "Spent $2.00" in words(client.get("/")), True)


@one_store
def test_it_updates_by_itself_and_leads_to_the_halted_runs(site, book, browser):
    with site.page(browser, "viewer") as page:
        page.clock.install()
        page.goto("/")
        page.get_by_text("No runs yet").wait_for()
        halted = play(book, loop, Limits(max_steps=1))
        page.clock.run_for(5_000)
        page.get_by_role("link", name="it reached its limit on steps").click()
        page.wait_for_selector(f'[data-run="{halted}"]')
