"""Every route, under every role and with none."""

import re
from contextlib import closing, suppress

import httpx2
import pytest

from cli.console.routes import all_routes
from cli.console.server import LOGIN_PAGE_FILES, Console
from ledger import Halted, Ledger, Limits, Usage
from ledger.admin.reviews import review_run
from ledger.context import context_of
from ledger.log.connect import open_store
from ledger.queries.access import list_reads
from tests.cli.console.site import serving
from tests.support.clock import Clock
from tests.support.eventually import eventually

WHO_MAY = {
    "view": {"viewer", "investigator", "approver", "operator"},
    "read_content": {"investigator", "operator"},
    "review": {"investigator", "operator"},
    "approve": {"approver", "operator"},
    "operate": {"operator"},
}
ROLES = sorted(WHO_MAY["view"])
QUERIES = {"/search": "?q=planted", "/api/search": "?text=planted"}
PLANTED = re.compile(r"planted-(halted|waiting)-\w+")


def plant(book):
    """A halted run and a waiting one, with a marker in each kind of content."""

    @book.tool(needs_approval=True)
    def refund(order: str) -> str:
        return "done"

    def talk(run, mark):
        with run.step():
            asked = {"messages": [{"role": "user", "content": f"{mark}-prompt"}]}
            with run.model_call("house", asked, max_output_tokens=10) as call:
                call.record(f"{mark}-reply", Usage(input=20, output=8))
            with run.tool_call("look_up", {"q": f"{mark}-arguments"}) as call:
                call.record(f"{mark}-result")
            with suppress(KeyError), run.tool_call("fetch", {"q": f"{mark}-arguments"}):
                raise KeyError(f"{mark}-error")

    with pytest.raises(Halted), book.run("a", limits=Limits(max_steps=1), user="u-17") as halted:
        talk(halted, "planted-halted")
        talk(halted, "planted-halted")
    review_run(context_of(book), halted.id, "ann", "planted-halted-note")
    with pytest.raises(Halted), book.run("b", key="chat") as waiting:
        talk(waiting, "planted-waiting")
        refund("planted-waiting-approval")
    return {"halted": halted.id, "waiting": waiting.id}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    db, clock = str(tmp_path_factory.mktemp("planted") / "ledger.db"), Clock()
    with Ledger(db, prices={"house": {"input": "1", "output": "2"}}, clock=clock) as book:
        runs = plant(book)
    with serving(db, clock) as site, closing(open_store(db, "read")) as store:
        yield site, runs, store


def filled(path, value):
    return re.sub(r"\{.*?\}", value, path)


def test_without_a_login_only_the_health_check_and_the_login_page_answer(planted):
    site, runs, _ = planted
    router = Console(None, site.access).application().router
    asked = {(route.method, route.resource.canonical) for route in router.routes()}
    assert len(asked) > len(all_routes())
    answered = set()
    with httpx2.Client(base_url=site.url) as nobody:
        for method, path in {*asked, ("GET", "/nowhere"), ("DELETE", "/healthz")}:
            response = nobody.request(method, filled(path, runs["halted"]))
            assert "default-src 'none'" in response.headers["Content-Security-Policy"]
            if response.status_code != 401:
                answered.add(path)
    assert answered == {"/healthz", "/login", *(f"/static/{name}" for name in LOGIN_PAGE_FILES)}


@pytest.mark.parametrize("role", ROLES)
def test_a_route_refuses_just_the_roles_that_lack_its_right(planted, role):
    site, _, _ = planted
    with site.client(role) as client:
        for route in all_routes():
            status = client.request(route.method, filled(route.path, "none")).status_code
            assert (status == 403) == (role not in WHO_MAY[route.needs]), route.path
            assert status < 500, route.path


def test_a_viewer_can_change_only_their_own_jobs():
    changes = [r.path for r in all_routes() if r.method == "POST" and r.needs == "view"]
    assert [path for path in changes if not path.startswith("/jobs/")] == []


def test_every_change_needs_its_form_token_and_must_start_on_the_console(planted):
    site, runs, store = planted
    events = store.select("SELECT COUNT(*) FROM events")
    paths = [filled(r.path, runs["waiting"]) for r in all_routes() if r.method == "POST"]
    with httpx2.Client(base_url=site.url, cookies={site.cookie_name: site.token()}) as tab:
        [token] = set(re.findall(r'name="form_token" value="(\w+)"', tab.get("/nowhere").text))
        for path in [*paths, "/logout"]:
            for sent, headers in [
                ("", {}),
                (token[::-1], {}),
                ("é", {}),
                (token, {"Sec-Fetch-Site": "same-site"}),
                (token, {"Origin": "http://127.0.0.1:1"}),
                (token, {"Origin": "null"}),
            ]:
                response = tab.post(path, data={"form_token": sent}, headers=headers)
                assert response.status_code == 403, (path, sent, headers)
    assert store.select("SELECT COUNT(*) FROM events") == events


def all_text(client, address):
    """A page once its work is done, with any file that it offers."""
    answers = []

    def is_done():
        answers.append(client.get(address, follow_redirects=True))
        return answers[-1].status_code != 202

    eventually(is_done, True)
    assert answers[-1].status_code < 500, address
    files = re.findall(r'href="(/jobs/\w+/file)"', answers[-1].text)
    return "".join(answer.text for answer in [*answers, *map(client.get, files)])


@pytest.mark.parametrize("role", ROLES)
def test_content_reaches_only_those_who_may_read_it_and_is_recorded_first(planted, role):
    site, runs, store = planted
    seen = set()
    for route in all_routes():
        if route.method != "GET":
            continue
        may_read = role in WHO_MAY["read_content"] or (role, route.needs) == ("approver", "approve")
        query = QUERIES.get(route.path, "")
        for address in {filled(route.path, run_id) + query for run_id in runs.values()}:
            with site.client(role, name := f"{role} at {address}") as client:
                text = all_text(client, address)
            shown = {runs[which] for which in PLANTED.findall(text)}
            recorded = {run for read in list_reads(store, by=name) for run in read["run_ids"]}
            assert shown <= recorded, address
            assert may_read or not recorded, address
            seen |= {match[0].rpartition("-")[2] for match in PLANTED.finditer(text)}
    if role in WHO_MAY["read_content"]:
        assert seen >= {"prompt", "reply", "arguments", "result", "error", "note"}
    assert ("approval" in seen) == (role != "viewer")
