import re
import threading
from dataclasses import replace
from functools import partial
from zoneinfo import ZoneInfo

import httpx2
import pytest
from aiohttp import web

from cli.console import background, jobs
from cli.console.pages import progress
from cli.console.routes import Route
from cli.time_options import chosen_zone
from ledger.admin.access import create_token, revoke_token
from ledger.context import context_of
from ledger.errors import LedgerError
from tests.cli.scenes import one_store
from tests.support.eventually import eventually

pytestmark = one_store


class Slow:
    """A page at /slow whose work has done 1 of 3, and goes on when it is released."""

    def __init__(self):
        self.released, self.jobs = threading.Event(), []

    def page(self, visit):
        return background.in_background(
            replace(visit, zone=ZoneInfo("Asia/Tokyo")),
            "Counting",
            partial(self.work, visit.query),
            lambda text: web.Response(text=text),
            keep="keep" in visit.query,
        )

    def work(self, query, job):
        job.new_file("count.txt").write("three")
        with job.progress(lambda: 3) as advance:
            advance(1)
            self.jobs.append(job)
            while not self.released.wait(0.01):
                advance(0)
        if "fail" in query:
            raise LedgerError("it could not count")
        return f"answer {len(self.jobs)} in {chosen_zone()}"

    def start(self, client, address="/slow"):
        before = len(self.jobs)
        assert client.get(address).status_code == 202
        eventually(lambda: len(self.jobs), before + 1)
        return self.jobs[-1]

    def finish(self):
        self.released.set()
        eventually(lambda: all(job.finished.is_set() for job in self.jobs), True)


@pytest.fixture(autouse=True)
def slow(monkeypatch):
    slow = Slow()
    monkeypatch.setattr(
        progress, "ROUTES", [*progress.ROUTES, Route("GET", "/slow", "view", slow.page)]
    )
    monkeypatch.setattr(background, "QUICK_SECONDS", 0)
    return slow


def test_it_shows_progress_and_then_gives_its_result_once(slow, site):
    dana = site.client()
    job = slow.start(dana)

    assert "1 of 3 done" in dana.get("/slow").text
    assert dana.get(f"/jobs/{job.id}/file").status_code == 404
    slow.finish()
    assert dana.get(f"/jobs/{job.id}", follow_redirects=True).text == "answer 1 in Asia/Tokyo"
    assert dana.get("/slow").text != "answer 1 in Asia/Tokyo"


def test_quick_work_is_answered_at_once_and_never_from_memory(slow, site, monkeypatch):
    monkeypatch.setattr(background, "QUICK_SECONDS", 60)
    slow.finish()
    dana = site.client()

    assert [dana.get("/slow?keep=1").text[:8] for _ in "12"] == ["answer 1", "answer 2"]
    failed = dana.get("/slow?fail=1")
    assert (failed.status_code, "It could not count" in failed.text) == (400, True)
    assert dana.get(f"/jobs/{slow.jobs[-1].id}/file").status_code == 404


def test_a_kept_result_lasts_until_it_is_old_or_asked_for_again(slow, site, clock):
    dana = site.client()
    job = slow.start(dana, "/slow?keep=1")
    slow.finish()
    for _ in range(2):
        clock.advance(minutes=4)
        assert dana.get("/slow?keep=1").text.startswith("answer 1")
    clock.advance(minutes=4)

    assert dana.get(f"/jobs/{job.id}/file").status_code == 404
    eventually(lambda: job.file.closed, True)
    slow.released.clear()
    job = slow.start(dana, "/slow?keep=1")
    slow.finish()
    assert dana.post(f"/jobs/{job.id}/again").headers["Location"] == "/slow?keep=1"
    eventually(lambda: job.file.closed, True)


@pytest.mark.parametrize("other", [("operator", "eli"), ("viewer", "dana")])
def test_only_its_owner_in_the_same_role_finds_it(slow, site, other):
    job = slow.start(site.client())
    slow.finish()
    them, path = site.client(*other), f"/jobs/{job.id}"

    answers = them.get(path), them.get(f"{path}/file"), them.post(f"{path}/stop")
    assert [answer.status_code for answer in answers] == [404] * 3
    assert site.client().get(f"{path}/file").text == "three"


def test_jobs_are_limited_and_a_stopped_one_makes_room(slow, site):
    people = [site.client(name=name) for name in "abcd"]
    first, _ = (slow.start(people[0], f"/slow?n={n}") for n in "12")
    refused = people[0].get("/slow?n=3")
    for person in people[1:3]:
        for n in "12":
            slow.start(person, f"/slow?n={n}")

    assert (refused.status_code, len(re.findall("/stop", refused.text))) == (429, 2)
    assert people[3].get("/slow").status_code == 429
    assert people[0].post(f"/jobs/{first.id}/stop").status_code == 303
    eventually(lambda: first.file.closed, True)
    slow.start(people[3])


def test_old_results_make_way_for_new_ones(slow, site, monkeypatch):
    monkeypatch.setattr(background, "QUICK_SECONDS", 60)
    slow.finish()
    dana = site.client()
    for _ in range(jobs.MAX_RESULTS_EACH + 1):
        dana.get("/slow")

    found = [dana.get(f"/jobs/{job.id}/file").status_code for job in slow.jobs]
    assert found == [404] + [200] * jobs.MAX_RESULTS_EACH


def test_the_work_of_a_revoked_token_stops(slow, site, book, clock):
    token = create_token(context_of(book), "ann", "viewer", by="root")["token"]
    with httpx2.Client(base_url=site.url, headers={"Authorization": f"Bearer {token}"}) as ann:
        job, others = slow.start(ann), slow.start(site.client("viewer", "ann"))
    revoke_token(context_of(book), "ann", by="root")
    clock.advance(seconds=5)
    eventually(job.is_gone.is_set, True)
    assert not others.stopped.is_set()


def test_work_that_nobody_watches_stops(slow, site, clock):
    job = slow.start(site.client())
    clock.advance(minutes=11)
    eventually(job.is_gone.is_set, True)


@pytest.mark.parametrize("has_script", [True, False])
def test_a_browser_comes_to_the_result_by_itself(slow, site, browser, has_script):
    with site.page(browser, java_script_enabled=has_script) as page:
        page.goto("/slow")
        page.get_by_role("progressbar").wait_for()
        slow.released.set()
        page.get_by_text("answer 1").wait_for()
