import pytest

from cli.console import reads
from cli.console.pages import api
from ledger.errors import StoreUnavailable
from tests.cli.console.test_routes import PLANTED, all_text, plant

on_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


def test_a_read_is_recorded_once_in_ten_minutes_for_each_person(site, book, clock, cli):
    run = plant(book)["halted"]
    for name, minutes in [("ann", 0), ("ann", 9), ("bob", 0), ("ann", 1)]:
        clock.advance(minutes=minutes)
        with site.client("investigator", name) as client:
            assert PLANTED.search(client.get(f"/api/show/{run}").text)
    assert [read["by"] for read in cli("reads", run, "--json").json] == ["ann", "bob", "ann"]
    assert f"{run} login" in (listed := cli("reads", "--by", "bob").words)
    assert ("named by token" in listed, "ann" in listed) == (True, False)


@on_sqlite
def test_a_search_records_the_runs_that_it_showed_but_not_its_text(site, book, cli):
    runs = plant(book)
    with site.client("investigator") as client:
        for text in ("planted-halted", "planted-nowhere"):
            all_text(client, f"/api/search?text={text}")
    found = [(read["run_ids"], read["searched_runs"]) for read in cli("reads", "--json").json]
    assert found == [([runs["halted"]], 2), ([], 2)]
    assert "planted" not in cli("events", "access:reads", "--json").out


@on_sqlite
def test_content_stays_in_if_its_read_cannot_be_recorded(site, book, monkeypatch):
    def fail(*arguments, **keywords):
        raise StoreUnavailable("cannot write to the ledger")

    run = plant(book)["halted"]
    monkeypatch.setattr(reads, "record_read", fail)
    with site.client() as client:
        for _ in range(2):
            response = client.get(f"/api/show/{run}")
            assert (response.status_code, PLANTED.search(response.text)) == (503, None)


@on_sqlite
def test_a_viewer_gets_the_user_and_the_same_proof(site, book):
    run = plant(book)["halted"]
    with site.client("viewer") as client:
        assert "u-17" in client.get(f"/api/show/{run}").text
        assert client.get(f"/api/why/{run}").json()["confirmed"]


def test_reads_and_tokens_pass_through_audit_seal_export_erase_and_copy(
    site, book, db, cli, haltledger
):
    runs = plant(book)
    cli("token", "create", "ann", "--role", "viewer")
    cli("token", "revoke", "ann")
    with site.client() as client:
        client.get(f"/api/show/{runs['halted']}")
    steps = [
        "keygen key",
        "seal --key key --out checkpoint",
        f"export {runs['halted']} --checkpoint checkpoint --out bundle",
        "verify --bundle bundle --key key.pub",
        f"erase {runs['halted']} --yes",
        "audit",
        "report --json",
    ]
    for step in steps:
        assert (result := cli(*step.split())).code == 0, (step, result)
    assert haltledger("--db", "copied.db", "copy", db).code == 0
    for step in ("audit", "verify --checkpoint checkpoint --key key.pub"):
        assert haltledger("--db", "copied.db", *step.split()).code == 0
    assert len(haltledger("--db", "copied.db", "reads", "--json").json) == 1
    assert haltledger("--db", "bundle", "reads", "--json").json == []


@on_sqlite
def test_an_answer_over_the_limit_is_refused_whole(site, book, monkeypatch):
    address, client = f"/api/events/{plant(book)['halted']}", site.client()
    whole = client.get(address).content
    monkeypatch.setattr(api, "MAX_ANSWER_BYTES", len(whole))
    assert client.get(address).content == whole
    monkeypatch.setattr(api, "MAX_ANSWER_BYTES", len(whole) - 1)
    assert "ask for fewer runs" in client.get(address).json()["error"]
