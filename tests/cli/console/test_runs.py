import re

from cli.console.pages import runs as runs_page
from ledger import Limits, Usage
from ledger.queries import run_pages
from tests.cli.console.site import PHONE
from tests.cli.scenes import ask, loop, one_store, play, use
from tests.support.eventually import eventually


def listed(response):
    return re.findall(r'data-run="(\w+)"', response.text)


def costing(book, *micros, **labels):
    return [
        play(book, lambda run, n=n: ask(run, usage=Usage(input=n, output=0)), **labels)
        for n in micros
    ]


def test_it_lists_what_the_command_lists(site, book, cli):
    costing(book, 30, 10, user="ann", tags={"team": "a"})
    costing(book, 20, name="other", route="/chat")
    play(book, loop, Limits(max_steps=1))
    with site.client("viewer") as client:
        for query in (
            "", "sort=cost", "user=ann&tag=team", "status=halted&reason=limit_steps",
            "name=other&name=agent", "route=/chat&model=house", "tool=search&since=2026-11-02",
        ):  # fmt: skip
            flags = [f"--{pair}" for pair in query.split("&") if pair]
            expected = [run["id"] for run in cli("runs", "--json", *flags).json]
            assert listed(client.get(f"/runs?{query}")) == expected != []


@one_store
def test_a_mistake_is_explained_beside_what_was_typed(site):
    with site.client() as client:
        assert "No runs yet" in client.get("/runs").text
        for query, words in {
            "since=soon": "is no time", "sort=id;": "give one of cost", "order=up": "give asc",
            "status=haltd": "halted",
        }.items():  # fmt: skip
            page = client.get(f"/runs?q=kept&{query}")
            assert (page.status_code, 'value="kept"' in page.text) == (400, True)
            assert words in page.text.partition('role="alert"')[2]


def test_recorded_text_stays_text_and_unknown_cost_is_not_zero(site, book):
    play(book, lambda run: ask(run, "nobody-knows"), name="<i>x", user="<i>y", route="<i>z")
    with site.client("viewer") as client:
        page = client.get("/runs", params={"q": "<i>"}).text
        assert "<i>" not in page and "unpriced" in page and "$0.0" not in page
        assert client.get("/runs?q=%00&after=%00&name=%00").status_code == 200


def test_a_large_ledger_is_sorted_in_the_background_and_gives_its_age(
    site, book, clock, monkeypatch
):
    monkeypatch.setattr(run_pages, "FEW_RUNS", 2)
    middle, dear, cheap = costing(book, 20, 30, 10)
    with site.client("viewer") as client:
        assert listed(client.get("/runs")) == [cheap, dear, middle]
        eventually(lambda: "3 runs" in client.get("/runs").text, True)
        assert client.get("/runs?sort=cost").status_code == 202
        eventually(lambda: listed(client.get("/runs?sort=cost")), [dear, middle, cheap])
        (dearest,) = costing(book, 40)
        clock.advance(seconds=40)
        assert "found 40s ago" in client.get("/runs?sort=cost").text
        eventually(lambda: listed(client.get(f"/runs?sort=cost&before={dear}"))[0], dearest)


def test_content_is_searched_as_the_command_does_for_those_who_may(site, book, cli):
    wanted = play(book, lambda run: use(run, result="<b>ORD-77</b> was sent"), name="a")
    play(book, lambda run: use(run, result="ORD-77 again"), name="b")
    with site.client("viewer") as viewer, site.client("investigator") as investigator:
        assert viewer.get("/search?q=ord-77").status_code == 403
        by_label = viewer.get("/runs?q=ord-77")
        assert listed(by_label) == [] and "/search" not in by_label.text
        while (page := investigator.get("/search?q=ord-77&name=a")).status_code == 202:
            pass
    assert listed(page) == [wanted]
    assert "&lt;b&gt;ORD-77" in page.text
    assert (
        "Found in 1 of 1 run." in page.text
        and "1 of 1 run" in cli("search", "ord-77", "--name=a").out
    )


@one_store
def test_somebody_filters_sorts_pages_and_searches_in_a_browser(site, book, browser, monkeypatch):
    monkeypatch.setattr(runs_page, "PAGE_SIZE", 2)
    monkeypatch.setattr(run_pages, "FEW_RUNS", 2)
    middle, dear, cheap = costing(book, 20, 30, 10, name="billing")
    costing(book, 50, name="other")
    with site.page(browser, viewport=PHONE) as page:

        def shows(*ids):
            page.wait_for_selector(f'[data-run="{ids[0]}"]')
            rows = page.locator("[data-run]").all()
            assert tuple(row.get_attribute("data-run") for row in rows) == ids

        page.goto("/runs")
        page.get_by_label("Search").fill("BILL")
        page.keyboard.press("Enter")
        page.wait_for_url("**q=BILL*")
        shows(cheap, dear)
        page.get_by_role("link", name="Cost").click()
        page.wait_for_url("**sort=cost")
        shows(dear, middle)
        page.get_by_role("link", name="Next").click()
        page.reload()
        shows(cheap)
        page.get_by_role("link", name="Previous").click()
        shows(dear, middle)
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        page.get_by_label("Search").fill("hello")
        page.get_by_role("button", name="Search in content").click()
        page.get_by_text("Found in 4 of 4 runs.").wait_for()
