import re
import tempfile
import threading
from contextlib import closing
from pathlib import Path

from cli.console import background
from cli.console.jobs import Job
from ledger import Limits
from ledger.log.connect import open_store
from ledger.log.streams import read_stream
from projections.access import READS_STREAM
from projections.chain import decode
from tests.cli.console.test_routes import all_text
from tests.cli.scenes import ask, crash, loop, one_store, play, rewrite, use
from tests.support.eventually import eventually
from tests.support.processes import PATIENCE_SECONDS

SECRET = "card-4242"


def download(client, address):
    link = re.search(r'href="(/jobs/\w+/file)"', client.get(address).text)[1]
    file = client.get(link)
    assert file.headers["Content-Disposition"].startswith("attachment")
    return file.text


def private(run):
    ask(run)
    use(run, arguments={"card": SECRET}, result=SECRET)
    ask(run)


def test_a_viewers_files_are_the_commands_and_hold_no_content(book, site, cli, clock):
    play(book, private, name="earlier")
    clock.advance(days=1)
    play(book, private)
    play(book, crash)
    halted = play(book, loop)
    assert cli("review", halted, "--note", SECRET, "--by", "eli").code == 0
    period, viewer = ("--since", "2026-11-03", "--until", "2026-11-03"), site.client("viewer")
    cli("report", "--out", "report.html", *period)
    cli("export", "--out", "bundle.jsonl", *period)

    report = download(viewer, "/reports/report?since=2026-11-03&until=2026-11-03")
    bundle = download(viewer, "/reports/bundle?since=2026-11-03&until=2026-11-03")

    def undated(text):
        return re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d(:\d\d)?", "", text)

    assert undated(report) == undated(Path("report.html").read_text())
    assert bundle == Path("bundle.jsonl").read_text()
    assert SECRET not in report + bundle and "earlier" not in report + bundle
    for role in "viewer", "approver":
        assert site.client(role).get("/reports/bundle-with-content").status_code == 403
    assert "with-content" not in viewer.get("/reports").text


def test_a_kept_bundle_has_no_name_on_disk_and_goes_with_an_erasure(
    book, site, cli, tmp_path_factory, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path_factory.mktemp("temporary")))
    run, investigator = play(book, private), site.client("investigator")
    page = investigator.get("/reports/bundle-with-content").text
    link = re.search(r'href="(/jobs/\w+/file)"', page)[1]
    assert [SECRET in investigator.get(link).text for _ in "12"] == [True, True]
    assert list(folder.iterdir()) == []
    assert cli("erase", run, "--yes").code == 0
    assert investigator.get(link).status_code == 404
    assert SECRET not in download(investigator, "/reports/bundle-with-content")


@one_store
def test_a_search_that_ended_before_an_erasure_is_made_again(book, site, cli, monkeypatch):
    may_start, jobs, run_job = threading.Event(), [], Job.run

    def held(job, *arguments):
        jobs.append(job)
        may_start.wait(PATIENCE_SECONDS)
        run_job(job, *arguments)

    monkeypatch.setattr(Job, "run", held)
    monkeypatch.setattr(background, "QUICK_SECONDS", 0)
    run, investigator = play(book, private), site.client("investigator")
    assert investigator.get("/search?q=card-42").status_code == 202
    may_start.set()
    eventually(lambda: [job.finished.is_set() for job in jobs], [True])
    assert SECRET in str(jobs[0].result())
    assert len(cli("reads", "--json").json) == 1
    assert cli("erase", run, "--yes").code == 0
    assert SECRET not in re.sub("<.*?>", "", all_text(investigator, "/search?q=card-42"))


def reads(db):
    with closing(open_store(db, "read")) as store:
        return [(read.by, *read.run_ids) for read in map(decode, read_stream(store, READS_STREAM))]


def test_only_a_bundle_with_content_is_recorded_and_it_verifies(book, db, site, cli, haltledger):
    run, investigator = play(book, private, Limits(max_steps=1)), site.client("investigator")
    assert cli("review", run, "--note", SECRET).code == 0
    for kind in "report", "bundle":
        assert SECRET not in download(investigator, f"/reports/{kind}")
    assert reads(db) == []

    bundle = download(investigator, "/reports/bundle-with-content")

    assert reads(db) == [("dana", run)]

    Path("b.jsonl").write_text(bundle)
    assert SECRET in bundle
    assert "Content matches its digest" in haltledger("verify", "--bundle", "b.jsonl").words


@one_store
def test_it_tells_of_findings_and_of_nothing_to_make(book, db, site):
    viewer = site.client("viewer")
    assert "No run was selected, so there is no verdict" in viewer.get("/reports/report").text
    assert "choose a longer period" in viewer.get("/reports/bundle").text
    assert viewer.get("/reports/report?since=soon").status_code == 400
    rewrite(db, play(book), b"house", b"mouse", rehash=False)

    for kind, said in ("report", "in the audit"), ("bundle", "It will not verify"):
        text = viewer.get(f"/reports/{kind}").text
        assert said in text and "verdict failed" in text and "No findings" not in text


@one_store
def test_downloading_a_period_in_a_browser(book, site, browser, haltledger):
    play(book, loop)
    with site.page(browser, "viewer") as page:
        page.goto("/reports")
        page.get_by_role("link", name="This month").click()
        for kind in "report", "bundle":
            page.get_by_role("button", name=f"Make the {kind}").click()
            with page.expect_download() as started:
                page.get_by_role("link", name=f"Download the {kind}").click()
            started.value.save_as(kind)

    assert "loop_detected" in Path("report").read_text()
    assert (
        "confirmed 1 of 1 run and 1 of 1 halt" in haltledger("verify", "--bundle", "bundle").words
    )
