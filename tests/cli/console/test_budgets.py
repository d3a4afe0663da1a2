"""Budgets and the breaker as the console changes them, judged by which runs are then admitted."""

import re
from datetime import timedelta
from html import unescape

import pytest

from ledger import Breaker, Budget, Halted
from ledger.context import LedgerContext
from ledger.log.connect import open_store
from ledger.queries.budgets import definitions_in_force
from tests.cli.console.site import PHONE

one_store = pytest.mark.parametrize("db", ["sqlite"], indirect=True)
DAILY = {"max_runs": "2", "period": "day", "enforce": "on"}


def refusal(book, **who):
    try:
        with book.run("job", **who):
            return None
    except Halted as halt:
        return halt.reason


def in_force(db):
    context = LedgerContext(open_store(db, "read"))
    try:
        return definitions_in_force(context)
    finally:
        context.close()


def hidden(client, address, name="seen"):
    return {name: re.search(f'name="{name}" value="(.*?)"', client.get(address).text)[1]}


@one_store
def test_an_operator_adds_a_budget_overrides_a_user_and_works_the_breaker(site, book, browser):
    with site.page(browser, viewport=PHONE) as page:

        def press(name):
            page.get_by_role("button", name=name).click()
            assert page.get_by_role("status").inner_text()
            assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]

        page.goto("/budgets")
        page.get_by_text("Add a budget").click()
        page.get_by_label("Name", exact=True).fill("täglich")
        page.get_by_label("Separately for").fill("user")
        page.get_by_label("Most runs").fill("1")
        press("Add the budget")
        assert [refusal(book, user="a&b/c"), refusal(book, user="a&b/c")] == [
            None,
            "limit_shared_runs",
        ]
        page.reload()
        assert "nothing left" in page.locator(".key-use").inner_text()
        page.get_by_role("link", name="a&b/c").click()
        page.get_by_label("Most runs").fill("3")
        press("Save the override")
        assert refusal(book, user="a&b/c") is None
        press("Remove the override")
        assert refusal(book, user="a&b/c") == "limit_shared_runs"
        page.get_by_text("Remove it").click()
        press("Remove the budget")
        press("Open it")
        assert refusal(book, user="a&b/c") == "breaker_open"
        press("Close it")
        assert refusal(book, user="a&b/c") is None


@one_store
def test_saving_a_form_untouched_changes_nothing(site, book, browser, db, clock):
    limits = {"max_cost": "1234.567891", "max_runs": 7, "warn_at": "0.825"}
    book.set_budget(Budget("a", window="90.5s", per="tag:te\nam", enforce=False, **limits))
    book.set_budget(Budget("b", period="month", per="route", require_key=True, **limits))
    book.set_budget(Budget("c", period="week", timezone="Asia/Kolkata", **limits))
    book.override_budget("b", "eu", max_runs=9, until=clock.now + timedelta(seconds=7200.25))
    book.set_breaker(Breaker(max_average_steps="4.5", min_runs=0, cool_down=None))
    before = in_force(db)
    with site.page(browser) as page:
        for address in "/budgets/a", "/budgets/b", "/budgets/c", "/budgets/b?key=eu", "/budgets":
            page.goto(address)
            if address == "/budgets":
                page.get_by_text("Change its settings").click()
            page.get_by_role("button", name="Save the").click()
            assert "Nothing changed" in page.get_by_role("status").inner_text()
    assert in_force(db) == before


@one_store
def test_a_pasted_or_misspelt_key_is_noticed_and_a_block_replaces_a_limit(site, book):
    client, warning = site.client(), "Check the spelling"
    book.set_budget(Budget("plan", period="day", max_runs=5, per="tag:tenant"))
    for tenant in "acme", " spaced ":
        assert refusal(book, tags={"tenant": tenant}) is None

    def look_up(key):
        page = client.get("/budgets/plan", params={"key": key}).text
        return re.search(r'class="key">(.*?)<', page)[1], warning in page

    assert look_up(" acme ") == ("acme", False)
    assert look_up(" spaced ") == (" spaced ", False)
    assert look_up("amce") == ("amce", True)

    book.override_budget("plan", "acme", max_runs=9)
    form = hidden(client, "/budgets/plan") | {"max_runs": "9", "blocked": "on"}
    assert client.post("/budgets/plan/override?key=acme", data=form).status_code == 303
    assert refusal(book, tags={"tenant": "acme"}) == "limit_shared_runs"


def test_a_stale_form_undoes_nothing(site, book, db):
    client = site.client()
    book.set_budget(Budget("daily", period="day", max_runs=1, per="user"))
    book.override_budget("daily", "ann", max_runs=3)
    seen = hidden(client, "/budgets")
    book.set_budget(Budget("daily", period="day", max_runs=5, per="user"), by="lee")
    book.override_budget("daily", "ann", blocked=True)
    book.set_breaker(Breaker(max_average_steps=4))
    before = in_force(db)
    [stored] = before.budgets["daily"].overrides
    for address, fields in [
        ("/budgets/daily", DAILY),
        ("/budgets/daily/remove", {}),
        ("/budgets/daily/override?key=ann", {"max_runs": "4"}),
        (f"/budgets/daily/remove-override?stored={stored}", {}),
        ("/breaker", {"window": "1h"}),
    ]:
        assert client.post(address, data=seen | fields).status_code == 409, address
    assert client.post("/budgets", data={"name": "daily", **DAILY}).status_code == 400
    # A mistake must not bring the old values back in a form that is up to date.
    retyped = client.post("/budgets/daily", data=seen | DAILY | {"warn_at": "most"})
    assert retyped.status_code == 400
    assert re.search(f'value="{seen["seen"]}">\\s*<div class="row">', retyped.text)
    assert in_force(db) == before


def test_a_double_click_writes_once_and_another_budgets_change_is_no_conflict(site, book, db):
    client = site.client()
    book.set_budget(Budget("daily", period="day", max_runs=1))
    seen = hidden(client, "/budgets/daily")
    book.set_budget(Budget("other", period="day", max_runs=9))
    for _ in range(2):
        assert client.post("/budgets/daily", data=seen | DAILY).status_code == 303
    assert (in_force(db).version, in_force(db).budgets["daily"].event.by) == (3, "dana")
    assert [refusal(book) for _ in range(3)] == [None, None, "limit_shared_runs"]


def test_a_stale_page_does_not_close_a_later_opening(site, book, clock):
    client = site.client()
    client.post("/breaker/open")
    first = hidden(client, "/budgets", "opened_at")
    assert client.post("/breaker/close", data=first).status_code == 303
    clock.advance(seconds=1)
    client.post("/breaker/open")
    assert client.post("/breaker/close", data=first).status_code == 409
    assert refusal(book) == "breaker_open"


@one_store
def test_a_breaker_that_tripped_can_be_closed(site, book):
    book.set_breaker(Breaker(max_average_steps=1, min_runs=1))
    with book.run("job") as run:
        for _ in range(2):
            with run.step():
                pass
    assert refusal(book) == "breaker_open"
    client = site.client()
    client.post("/breaker/close", data=hidden(client, "/budgets", "opened_at"))
    assert refusal(book) is None


@one_store
def test_a_mistake_is_named_and_the_input_kept(site, book, db):
    for wrong, words in [
        ({"max_cost": "0.00"}, "0 is not a limit"),
        ({"max_cost": "1,50"}, "Most dollars"),
        ({"window": "1h"}, 'either "Window" or "Period"'),
        ({"timezone": "Mars"}, "Time zone"),
        ({"name": ""}, "Name"),
    ]:
        page = site.client().post("/budgets", data={"name": "n", "note": "kept", **DAILY, **wrong})
        assert page.status_code == 400
        assert words in unescape(re.search('role="alert">(.*)', page.text)[1])
        assert 'value="kept"' in page.text
    assert in_force(db).version == 0


def test_paging_reaches_every_key_and_the_ranking_finds_the_nearest(site, book, monkeypatch):
    monkeypatch.setattr("cli.console.pages.budgets.PAGE_KEYS", 2)
    book.set_budget(Budget("daily", period="day", max_runs=3, per="route"))
    for route in "a", "B", "b c", "é", "é", "z":
        refusal(book, route=route)
    book.override_budget("daily", "never seen", max_runs=8)
    client, found, address = site.client("viewer"), [], "/budgets/daily"
    row = r'key-use">\s*<div>\s*<a[^>]*><bdi>(.*?)<.*?<strong>(\d+) left'
    while address:
        page = client.get(address).text
        assert "Save" not in page
        found += re.findall(row, page, re.DOTALL)
        address = (link := re.search(r'href="([^"]+)" rel="next"', page)) and unescape(link[1])
    left = {"a": "2", "B": "2", "b c": "2", "é": "1", "z": "2", "never seen": "8"}
    assert sorted(found) == sorted(left.items())
    assert re.findall(row, client.get("/budgets/daily/nearest").text, re.DOTALL)[0] == ("é", "1")


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
def test_what_is_left_is_never_rounded_up(site, book):
    book.set_budget(Budget("small", max_cost="0.018964", period="day"))
    with site.client("viewer") as client:
        for path in ("/", "/budgets"):
            assert re.findall(r"(\$[\d.]+) left", client.get(path).text)[-1] == "$0.01"
