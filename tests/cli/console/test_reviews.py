"""The halts that await review, and reviewing one."""

import re
from html import unescape

import pytest

from ledger import Call, Driver, Halted, Limits, tool
from tests.support.ledger_reader import rows

one_store = pytest.mark.parametrize("db", ["sqlite"], indirect=True)
FIRST = {"reviews": "0", "reopenings": "0"}


def halt(book, name="job"):
    with pytest.raises(Halted) as caught, book.run(name, Limits(max_steps=1)) as run:
        for _ in range(5):
            with run.step():
                pass
    return caught.value.run_id


def listed(client, address="/reviews"):
    found = []
    while address:
        page = client.get(address).text
        found += re.findall(r'<strong><a href="/runs/(\w+)', page)
        address = (link := re.search(r'href="([^"]+)" rel="next"', page)) and unescape(link[1])
    return found


def reviewed(db):
    sql = "SELECT originator_id FROM events WHERE topic = 'custody.reviewed'"
    return [stream.removeprefix("custody:") for (stream,) in rows(db, sql)]


@one_store
def test_a_reviewed_halt_leaves_the_list_and_the_filter_stays(site, book, browser, db):
    run_id, _ = halt(book, "billing"), halt(book, "search")
    with site.page(browser, "investigator") as page:
        page.goto("/reviews?name=billing")
        page.locator(".halt summary").click()
        page.get_by_label("What you found").fill("the limit was right")
        page.keyboard.press("Enter")
        assert "dana reviewed" in page.get_by_role("status").inner_text()
        assert page.locator(".halt").count() == 0
        page.get_by_role("link", name="Clear").click()
        page.wait_for_url(lambda url: "billing" not in url)
        assert page.locator(".halt strong").all_inner_texts() == ["search"]
    assert reviewed(db) == [run_id]


def test_a_form_sent_twice_records_one_review_and_keeps_the_note(site, book, db):
    run_id, client = halt(book), site.client("investigator")
    assert client.post(f"/reviews/{run_id}", data=FIRST).status_code == 303
    again = client.post(f"/reviews/{run_id}", data=FIRST | {"note": "also this"})
    assert (again.status_code, 'value="also this"' in again.text) == (409, True)
    assert reviewed(db) == [run_id]


def test_a_review_is_of_the_halt_that_was_seen(site, book, clock):
    @tool(effect="read_only")
    def look(page: int) -> int:
        return page

    driver = Driver(book, lambda turn: Call("look", {"page": len(turn.steps)}), [look])
    client, run_id = site.client(), driver.run("job", "read", Limits(max_steps=1)).run_id
    client.post(f"/reviews/{run_id}", data=FIRST)
    assert listed(client) == []
    clock.advance(seconds=1)
    book.reopen(run_id, Limits(max_steps=3), by="lee")
    driver.resume(run_id)
    assert client.post(f"/reviews/{run_id}", data=FIRST | {"reviews": "1"}).status_code == 409
    assert listed(client) == [run_id]
    client.post(f"/reviews/{run_id}", data={"reviews": "1", "reopenings": "1"})
    assert listed(client) == []


def test_paging_passes_over_reviewed_halts_and_misses_none(site, book, monkeypatch):
    monkeypatch.setattr("cli.console.pages.reviews.PAGE_HALTS", 2)
    monkeypatch.setattr("ledger.queries.unreviewed.HALTS_SEARCHED", 3)
    client, halts = site.client(), sorted((halt(book) for _ in range(12)), reverse=True)
    with book.run("completes"):
        pass
    for run_id in halts[:7]:
        client.post(f"/reviews/{run_id}", data=FIRST)
    assert "older ones to search" in client.get("/reviews").text
    assert listed(site.client("viewer")) == halts[7:]
    assert halts[7] in client.get(f"/reviews?before={halts[2]}").text
