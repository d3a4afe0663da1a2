"""What a person approves in the console is what the real tool then gets, once."""

import re
from concurrent.futures import ThreadPoolExecutor
from html import unescape

import pytest

from ledger import ApprovalNeeded, Call, Driver, Limits, tool
from ledger.admin import approvals
from tests.cli.console.site import PHONE
from tests.ledger.driver.scene import REFUND, lapse, logged, refunding, scripted
from tests.support.ledger_reader import findings

one_store = pytest.mark.parametrize("db", ["sqlite"], indirect=True)
AWKWARD = {
    "account": 2**70 + 1,
    "rate": 0.1 + 0.2,
    "whole": 5.0,
    "code": "007",
    "empty": "",
    "letter": "\n  Dear Zoë,\n\n</textarea><b>&amp; ",
    "hidden": "pay\u202egnp.exe\r\n\0\u200b",
    "lookalike": "p\u0430ypal",
    "nested": {"a b": [None, True, 2**53 + 1], "": "x" * 3_000},
}


def two_refunds(book, ran):
    @tool(effect="remote_mutation")
    def refund(order: str) -> str:
        ran.append(order)
        return "refunded"

    return Driver(book, scripted(REFUND, REFUND), [refund])


def digest_on(client, run_id):
    return re.search(r'name="request" value="(\w+)"', client.get(f"/approvals/{run_id}").text)[1]


def send(client, run_id, digest, choice="approve", **more):
    return client.post(f"/approvals/{run_id}", data={"request": digest, "choice": choice, **more})


@one_store
def test_on_a_phone_an_edit_changes_only_what_was_edited(site, book, browser, db):
    ran = []

    @tool(effect="remote_mutation")
    def pay(cents: int, **rest) -> str:
        ran.append({"cents": cents, **rest})
        return "paid"

    driver = Driver(book, scripted(Call("pay", {"cents": 500, "odd name": 1, **AWKWARD})), [pay])
    run_id = driver.run("task", "refund it").run_id
    with site.page(browser, "approver", viewport=PHONE, java_script_enabled=False) as page:
        page.goto("/approvals")
        page.get_by_role("link", name="Open to decide").click()
        shown = page.locator("#will-run").inner_text()
        for exact in r'"pay\u202egnp.exe\r\n\u0000\u200b"', r"p\u0430ypal", "x" * 3_000:
            assert exact in shown
        assert str(2**70 + 1) in shown
        assert "\u202e" not in page.content()
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        page.get_by_label("Note").fill("half")
        page.get_by_role("button", name="Edit first").click()
        page.get_by_label("cents").fill("many")
        page.get_by_role("button", name="See what will run").click()
        assert "cents is no JSON" in page.get_by_role("alert").inner_text()
        page.get_by_label("cents").fill("200")
        page.get_by_role("button", name="See what will run").click()
        page.get_by_role("button", name="Edit again").click()
        page.get_by_role("button", name="See what will run").click()
        assert page.get_by_label("Note").input_value() == "half"
        page.get_by_role("button", name="Approve with these changes").click()
        assert "approved with changes by dana" in page.get_by_role("status").inner_text()
    assert ran == []
    driver.resume(run_id)
    assert ran == [{"cents": 200, "odd name": 1, **AWKWARD}]
    assert type(ran[0]["whole"]) is float
    assert findings(db) == []


def test_a_stale_form_never_decides_the_next_request_even_for_the_same_call(site, book):
    ran, client = [], site.client("approver")
    driver = two_refunds(book, ran)
    run_id = driver.run("task", "refund it").run_id
    digest = digest_on(client, run_id)
    receipt = send(client, run_id, digest).headers["location"]
    assert driver.resume(run_id).status == "waiting"
    for choice in "approve", "reject", "reject_and_go_on":
        again = send(client, run_id, digest, choice)
        assert (again.status_code, 'name="choice"' in again.text) == (409, False)
    assert send(client, run_id, "").status_code == 400
    page = client.get(receipt).text
    assert "another request" in page
    assert 'name="choice"' not in page
    assert (driver.resume(run_id).status, ran) == ("waiting", ["A1"])


def test_a_run_that_moves_on_just_before_the_commit_is_not_decided(site, book, monkeypatch):
    ran, client, find_actor = [], site.client("approver"), approvals.find_actor
    driver = two_refunds(book, ran)
    run_id = driver.run("task", "refund it").run_id

    def overtaken(store):
        monkeypatch.setattr(approvals, "find_actor", find_actor)
        book.approve(run_id, by="lee")
        driver.resume(run_id)
        return find_actor(store)

    monkeypatch.setattr(approvals, "find_actor", overtaken)
    assert send(client, run_id, digest_on(client, run_id)).status_code == 409
    assert (driver.resume(run_id).status, ran) == ("waiting", ["A1"])


def test_of_several_people_at_once_one_decides(site, book, db):
    ran, clients = [], [site.client("approver", name) for name in "abcd"]
    driver = refunding(book, ran)
    run_id = driver.run("task", "refund it").run_id
    digest = digest_on(clients[0], run_id)
    with ThreadPoolExecutor(4) as pool:
        codes = [r.status_code for r in pool.map(lambda c: send(c, run_id, digest), clients)]
    assert sorted(codes) == [303, 409, 409, 409]
    [decided] = logged(db, run_id, "approval.decided")
    assert decided.by == "abcd"[codes.index(303)]
    driver.resume(run_id)
    assert ran == [("A1", 500)]


@one_store
@pytest.mark.parametrize(
    ("choice", "status"), [("reject", "cancelled"), ("reject_and_go_on", "completed")]
)
def test_a_rejected_tool_does_not_run(site, book, choice, status):
    ran, client = [], site.client("approver")
    driver = refunding(book, ran)
    run_id = driver.run("task", "refund it").run_id
    done = send(client, run_id, digest_on(client, run_id), choice, note="ask for a receipt")
    assert "was rejected by" in client.get(done.headers["location"]).text
    result = driver.resume(run_id)
    assert (result.status, ran) == (status, [])
    assert ("ask for a receipt" in str(result)) == (status == "completed")


@one_store
def test_a_keyed_run_gets_the_edit_with_the_defaults_that_were_shown(site, book):
    paid, client = [], site.client("approver")

    @book.tool(needs_approval=True)
    def refund(order: str, share: float = 1.0) -> str:
        paid.append((order, share))
        return "refunded"

    with pytest.raises(ApprovalNeeded) as caught, book.run("support", key="chat"):
        refund("A1", 0.5)
    run_id = caught.value.run_id
    digest = digest_on(client, run_id)

    def preview(name, text):
        fields = {"label": ["order", name], "kind": ["text", "json"], "text": ["A1", text]}
        return client.post(f"/approvals/{run_id}/edit", data={"request": digest, **fields})

    for wrong in "0.12345678901234567890", "1e999", "NaN", '"half"', "[" * 100_000:
        assert preview("share", wrong).status_code == 400
    assert "same name twice" in preview("share", '{"a": 1, "a": 2}').text
    shown = re.search('name="arguments" value="(.*?)"', preview("order", '"B2"').text)[1]
    assert unescape(shown) == '{"order": "B2", "share": 1.0}'
    assert send(client, run_id, digest, arguments=unescape(shown)).status_code == 303
    with book.run("support", key="chat") as run:
        book.run_approved(run, [refund])
    assert paid == [("B2", 1.0)]


@one_store
def test_a_second_try_says_so_and_can_be_skipped(site, book, db):
    tries, client = [], site.client("approver")

    @book.tool(needs_approval=True)
    def refund(order: str) -> str:
        tries.append(order)
        raise KeyboardInterrupt

    def turn():
        with book.run("support", key="chat"):
            refund("A1")

    with pytest.raises(ApprovalNeeded) as caught:
        turn()
    book.approve(run_id := caught.value.run_id, by="lee")
    with book.run("support", key="chat"), pytest.raises(KeyboardInterrupt):
        refund("A1")
    lapse(db)
    with pytest.raises(ApprovalNeeded):
        turn()
    page = client.get(f"/approvals/{run_id}").text
    assert "may have taken effect" in page
    assert "Edit first" not in page
    assert send(client, run_id, digest_on(client, run_id), "skip").status_code == 303
    assert logged(db, run_id, "approval.decided")[-1].decision == "skipped"
    assert tries == ["A1"]


@one_store
def test_a_request_that_expired_on_the_screen_is_not_approved(site, book, clock):
    ran, client = [], site.client("approver")
    driver = refunding(book, ran)
    run_id = driver.run("task", "refund it", Limits(approval_ttl="1m")).run_id
    digest = digest_on(client, run_id)
    clock.advance(seconds=61)
    assert 'name="choice"' not in client.get(f"/approvals/{run_id}").text
    assert "Expired" in client.get("/approvals").text
    assert "has expired" in client.get(send(client, run_id, digest).headers["location"]).text
    assert (driver.resume(run_id).reason, ran) == ("approval_expired", [])


def test_the_list_reaches_every_request_once(site, book, monkeypatch):
    monkeypatch.setattr("cli.console.pages.approvals.PAGE_REQUESTS", 2)
    client, found, address = site.client("approver"), [], "/approvals"
    assert "Nothing waits" in client.get(address).text
    waiting = [refunding(book, []).run("task", "refund it").run_id for _ in range(5)]
    while address:
        page = client.get(address).text
        found += re.findall(r'href="/approvals/(\w+)', page)
        address = (link := re.search(r'href="([^"]+)" rel="next"', page)) and unescape(link[1])
    assert sorted(found) == sorted(waiting)
    assert client.get("/approvals?before=x").status_code == 400
    assert client.get("/approvals/%00").status_code == 404
