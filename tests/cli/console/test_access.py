import json
import re
from datetime import UTC, datetime, timedelta
from ipaddress import ip_network
from pathlib import Path

import httpx2
import pytest
from eventsourcing.persistence import OperationalError

from cli.console import server
from cli.console.access import LINK_SECONDS, MAX_FAILURES_PER_MINUTE, SESSION_SECONDS, Access
from cli.console.roles import Person
from cli.console.server import MAX_FORM_BYTES
from cli.console.sign_on import SignOnProxy
from ledger import Halted, Limits
from ledger.admin.access import create_token, revoke_token
from ledger.context import context_of
from ledger.log.actor import named_by
from ledger.log.deadline import seconds_left
from tests.cli.console.site import serving
from tests.cli.console.test_routes import plant

on_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)
PAGE = "/nowhere"  # 404 for whoever is signed in, and 401 for others


@pytest.fixture
def console(book, db, clock, request):
    access = Access(**getattr(request, "param", {}), seconds=lambda: clock().timestamp())
    with serving(db, clock, access) as site, httpx2.Client(base_url=site.url) as client:
        site.tab = client
        yield site


def new_token(book, name="ann", role="operator", **lifetime):
    made = create_token(
        context_of(book), name, role, by="root", lifetime=timedelta(**lifetime) or None
    )
    return made["token"]


def status_with(console, token):
    return httpx2.get(console.url + PAGE, headers={"Authorization": f"Bearer {token}"}).status_code


def form_token(response):
    return re.search(r'name="form_token" value="(\w+)"', response.text)[1]


def halted_run(book):
    with pytest.raises(Halted), book.run("a", limits=Limits(max_steps=1)) as run:
        for _ in range(2):
            with run.step():
                pass
    return run.id


def test_a_revoked_token_ends_at_once_with_its_sessions(console, book):
    token = new_token(book)
    console.tab.post("/login", data={"token": f" {token}\n"})
    assert (status_with(console, token), console.tab.get(PAGE).status_code) == (404, 404)
    revoke_token(context_of(book), "ann", by="root")
    new_token(book)  # of the same name, which must not revive the old one
    assert (status_with(console, token), console.tab.get(PAGE).status_code) == (401, 401)


@on_sqlite
def test_tokens_and_sessions_expire(console, book, clock):
    short, lasting = new_token(book, hours=1), new_token(book, "bob")
    console.tab.post("/login", data={"token": short})
    clock.advance(minutes=59)
    assert (status_with(console, short), console.tab.get(PAGE).status_code) == (404, 404)
    clock.advance(minutes=1)
    assert (status_with(console, short), console.tab.get(PAGE).status_code) == (401, 401)
    console.tab.post("/login", data={"token": lasting})
    clock.advance(seconds=SESSION_SECONDS)
    assert (status_with(console, lasting), console.tab.get(PAGE).status_code) == (404, 401)


@on_sqlite
def test_a_link_works_once_and_not_for_long(console, clock):
    first, second = (console.access.new_link(Person("me", "operator", "a link")) for _ in "12")
    assert status_with(console, first) == 401
    assert console.tab.get("/login", params={"link": first}).status_code == 303
    assert console.tab.get(PAGE).status_code == 404
    assert "was used" in console.tab.get("/login", params={"link": first}).text
    clock.advance(seconds=LINK_SECONDS)
    assert console.tab.get("/login", params={"link": second}).status_code == 401


@on_sqlite
def test_signing_out_ends_the_session_and_not_only_the_cookie(console, book):
    token = new_token(book)
    signed_in = console.tab.post("/login", data={"token": token})
    cookie = signed_in.headers["Set-Cookie"]
    assert ("HttpOnly" in cookie, "SameSite=Lax" in cookie, token in cookie) == (True, True, False)
    console.tab.post("/logout", data={"form_token": form_token(console.tab.get(PAGE))})
    assert console.tab.get(PAGE, headers={"Cookie": cookie.split(";")[0]}).status_code == 401


@on_sqlite
def test_two_consoles_on_one_host_keep_their_own_sessions(console, book, db, clock):
    with serving(db, clock) as other:
        urls, token = [console.url, other.url], new_token(book)
        for url in urls:
            console.tab.post(f"{url}/login", data={"token": token})
        assert [console.tab.get(url + PAGE).status_code for url in urls] == [404, 404]


@on_sqlite
def test_a_database_that_is_away_is_not_waited_out_or_named(console, book, monkeypatch, caplog):
    def away(*arguments):
        waits.append(seconds_left())
        raise OperationalError("no connection")

    waits, client = [], console.client()
    with monkeypatch.context() as patch:
        patch.setattr(server, "_REACH_SECONDS", 0.05)
        patch.setattr(type(context_of(book).store), "_select", away)
        response = client.get("/api/runs")
        assert client.get("/metrics").status_code == 503
    assert "no connection" in caplog.text and "Traceback" not in caplog.text
    assert response.json() == {"error": "the database is away; try again in a moment"}
    assert (response.status_code, max(waits) <= 0.05) == (503, True)
    assert client.get("/api/runs").status_code == console.tab.head("/healthz").status_code == 200


@on_sqlite
def test_a_login_leads_only_to_the_console(console, book):
    token = new_token(book)
    for after, due in [
        ("/runs?name=a%20b", "/runs?name=a%20b"),
        *((each, "/") for each in ["//x.test", "/\\x.test", "/\t/x.test", "https://x.test", ""]),
    ]:
        response = console.tab.post("/login", data={"token": token, "after": after})
        assert response.headers["Location"] == due
    elsewhere = {"Sec-Fetch-Site": "cross-site"}
    assert console.tab.post("/login", data={"token": token}, headers=elsewhere).status_code == 403


@on_sqlite
def test_failed_logins_are_limited_but_lock_nobody_else_out(console, book, clock):
    token = new_token(book)
    console.tab.post("/login", data={"token": token})
    for _ in range(MAX_FAILURES_PER_MINUTE):
        assert console.tab.post("/login", data={"token": "wrong"}).status_code == 401
    assert (status_with(console, "wrong"), status_with(console, token)) == (429, 404)
    link = console.access.new_link(Person("me", "operator", "a link"))
    assert console.tab.get(PAGE).status_code == 404
    assert console.tab.post("/login", data={"token": token}).status_code == 303
    assert console.tab.get("/login", params={"link": link}).status_code == 303
    clock.advance(minutes=1)
    assert status_with(console, "wrong") == 401


@on_sqlite
@pytest.mark.parametrize("console", [{"hosts": ["ledger.test"]}], indirect=True)
def test_only_known_host_names_are_answered(console):
    def status(host, path="/healthz"):
        return console.tab.get(path, headers={"Host": host}).status_code

    assert {status(h) for h in ["localhost:1", "[::1]:1", "Ledger.test", "ledger.test.:443"]} == {
        200
    }
    assert {status(h) for h in ["x.test", "localhost.x.test", "x.test@localhost", ""]} == {400}
    assert status("x.test", "/static/console.css") == status("x.test", PAGE) == 400


@on_sqlite
def test_odd_requests_get_a_page_that_says_what_is_wrong(console):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    with console.client() as client:
        for response, status, words in [
            (client.get(PAGE), 404, "no page at this address"),
            (client.get("/logout"), 405, "takes only POST"),
            (client.post("/login", data={"token": "x" * MAX_FORM_BYTES}), 413, "at most 1 MiB"),
            (client.post("/login", json={}), 415, "Send a form"),
            (client.post("/login", content=b"token=\xff", headers=form), 400, "UTF-8"),
        ]:
            assert (response.status_code, words in response.text) == (status, True)
        assert "no page" in client.get("/api/nowhere/at/all").json()["error"]


def behind(address):
    roles = {"ann": "investigator"}
    return {"proxy": SignOnProxy([ip_network(address)], "X-Forwarded-User", roles)}


@on_sqlite
@pytest.mark.parametrize("console", [behind("127.0.0.2")], indirect=True)
def test_the_users_header_counts_for_nothing_from_another_address(console):
    headers = {"X-Forwarded-User": "ann", "X-Forwarded-For": "127.0.0.2"}
    assert console.tab.get(PAGE, headers=headers).status_code == 401


@on_sqlite
@pytest.mark.parametrize("console", [behind("127.0.0.1")], indirect=True)
def test_a_trusted_proxy_names_the_user_and_their_act_says_so(console, book, cli):
    def as_user(*names):
        return console.tab.get(PAGE, headers=[("X-Forwarded-User", name) for name in names])

    statuses = [as_user(*names).status_code for names in [[], ["bob"], ["ann", "bob"], ["a, ann"]]]
    assert statuses == [401, 403, 400, 400]
    run, ann = halted_run(book), {"X-Forwarded-User": "ann", "Authorization": "Bearer its-own"}
    assert console.tab.post(f"/reviews/{run}", headers=ann).status_code == 403
    token = form_token(console.tab.get(f"/runs/{run}", headers=ann))
    form = {"form_token": token, "reviews": 0, "reopenings": 0, "note": "fine"}
    assert console.tab.post(f"/reviews/{run}", data=form, headers=ann).status_code == 303
    assert re.search(r"by ann .* named by the sign-on proxy at 127\.0\.0\.1", cli("why", run).words)


@on_sqlite
@pytest.mark.parametrize("console", [{"is_read_only": True}], indirect=True)
def test_everybody_is_a_viewer_where_nothing_can_be_recorded(console, book):
    with console.client("operator") as client:
        assert "role viewer" in client.post(f"/reviews/{halted_run(book)}").text


@on_sqlite
def test_a_person_signs_in_and_out_in_a_browser(console, book, browser):
    with browser.new_context(base_url=console.url) as context:
        page = context.new_page()
        page.goto("/runs?name=a")
        for token in ("wrong", new_token(book, "<b>ann", "viewer")):
            assert page.get_by_role("alert").count() == (token != "wrong")
            page.get_by_label("Your token").fill(token)
            with page.expect_navigation():
                page.keyboard.press("Enter")
        assert page.url.endswith("/runs?name=a")
        assert page.locator(".person").inner_text() == "<b>ann viewer"
        page.get_by_role("button", name="Sign out").click()
        page.wait_for_url("**/login")
        assert page.goto("/runs").status == 401


@on_sqlite
@pytest.mark.parametrize(
    ("words", "is_of_a_run"),
    [
        ("cancel {waiting}", True),
        ("approve {waiting}", True),
        ("reject {waiting}", True),
        ("amend {waiting} --set max_steps=9", True),
        ("reopen {halted} --set max_steps=9", True),
        ("review {halted} --note fine", True),
        ("budget set daily --window 1d --max-cost 2", False),
        ("budget override daily u-17 --max-cost 3", False),
        ("budget remove daily", False),
        ("breaker set --max-cost-per-hour 2", False),
        ("breaker open", False),
        ("breaker close", False),
    ],
)
def test_each_act_keeps_and_shows_how_its_name_was_established(
    book, cli, clock, words, is_of_a_run
):
    clock.now = datetime.now(UTC)
    runs = plant(book)
    cli(*["budget", "set", "daily", "--window", "1d", "--max-cost", "1", "--per", "user"])
    cli(*["breaker", "set", "--max-cost-per-hour", "1"])
    if "close" in words:
        cli("breaker", "open")
    words = words.format(**runs).split()
    with named_by("a console token"):
        assert (done := cli(*words, "--by", "dana")).code == 0, done
    stored = context_of(book).store.select("SELECT state FROM events")
    acts = [event for (data,) in stored if (event := json.loads(data)).get("by") == "dana"]
    assert {act["actor"]["named_by"] for act in acts} == {"a console token"}
    cli("report", "--out", "report.html")
    assert "named by a console token" in Path("report.html").read_text()
    if is_of_a_run:
        assert "named by a console token" in cli("why", words[1]).words
