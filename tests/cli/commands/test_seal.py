import os
from contextlib import closing
from pathlib import Path

import pytest

from ledger.evidence import seal as sealer
from ledger.evidence.keys import read_private_key
from ledger.log.connect import open_store
from ledger.log.streams import read_back, read_stream
from projections.chain import encode
from projections.evidence.events import SEALS_STREAM, SealAdded
from tests.cli.scenes import ask, execute, one_store, play, rewrite, unlock
from tests.support.raw_sql import writers_held


@pytest.fixture
def seal(cli):
    cli("keygen", "key")
    return lambda out="seal": cli("seal", "--key", "key", "--out", out, "--json")


@pytest.fixture
def verify(cli):
    def call(file="seal", *more, key="key.pub"):
        return cli("verify", "--checkpoint", file, "--key", key, *more)

    return call


def found(result):
    assert result.code == 1, result
    return [(each["kind"], each["run_id"], each["version"]) for each in result.json["findings"]]


def head_of(store, stream):
    return read_back(store, stream, 0, 99, 1)[0].head


def test_an_old_checkpoint_verifies_and_says_what_is_newer(book, db, cli, seal, verify):
    assert seal("empty").code == 0
    play(book)
    with book.run("live") as live:
        seal("old")
        ask(live)
    play(book)

    assert seal().json["added"] == {"runs": 2, "other_streams": 0, "events": 9}
    signed = Path("seal").read_bytes()
    assert seal().json["added"]["events"] == 0 and Path("seal").read_bytes() == signed
    with writers_held(db):
        old = verify("old", "--json").json
    assert (old["verified"], old["sealed"]["events"], old["newer"]["events"]) == (True, 6, 9)
    assert "so not proven: 15 events in 3 runs" in verify("empty").words
    assert f"{seal().json['sealed_at'][11:19]} UTC: 15 events" in verify().words
    assert cli("audit", "--json").json["confirmed_shared_streams"] == 1


def test_each_kind_of_damage_is_named_and_never_sealed_over(book, db, cli, seal, verify):
    edited, removed, cut, holed, rewritten, _ = (play(book) for _ in range(6))
    seal()
    signed = Path("seal").read_bytes()
    rewrite(db, edited, b'"cost_micros":200', b'"cost_micros":2', rehash=False)
    rewrite(db, rewritten, b'"agent"', b'"other"', rehash=True)
    delete = "DELETE FROM events WHERE originator_id = ? AND originator_version"
    execute(db, f"{delete} > 0", removed)
    execute(db, f"{delete} > 3", cut)
    execute(db, f"{delete} = 2", holed)

    expected = [
        ("edited", edited, 4),
        ("cut_tail", cut, 4),
        ("missing_event", holed, 2),
        ("rewritten", rewritten, 5),
        ("removed", removed, None),
    ]
    assert found(verify("seal", "--json")) == found(seal()) == found(seal("new")) == expected
    assert f"Run {cut}, event 4: cut_tail The seal covers events 4 to 5" in verify().words
    assert Path("seal").read_bytes() == signed and not Path("new").exists()


def test_a_restored_backup_is_caught_even_once_it_is_sealed_again(book, db, seal, verify):
    play(book)
    seal("old")
    execute(db, "CREATE TABLE backup AS SELECT * FROM events")
    play(book)
    seal()
    unlock(db)
    execute(db, "DELETE FROM events")
    execute(db, "INSERT INTO events SELECT * FROM backup")

    assert verify("old").code == 0
    missing = [("seals_missing", SEALS_STREAM, None)]
    assert found(verify("seal", "--json")) == found(seal()) == missing
    play(book)
    assert seal("fork").code == 0
    assert found(verify("seal", "--json")) == [("seals_rewritten", SEALS_STREAM, None)]


@one_store
def test_seal_events_forged_to_fit_a_rewritten_run_are_caught(book, db, clock, seal, verify):
    run, store = play(book), book._context.store
    seal()
    true = head_of(store, run)
    rewrite(db, run, b'"agent"', b'"other"', rehash=True)
    forged = head_of(store, run)

    added = SealAdded(at=clock(), heads=((run, *forged),))
    store.append([encode(SEALS_STREAM, head_of(store, SEALS_STREAM), added)], [])
    assert found(seal("new")) == [("rewritten", run, 5)]
    rewrite(db, SEALS_STREAM, true.hash.encode(), forged.hash.encode(), rehash=False)
    assert found(verify("seal", "--json"))[0] == ("edited", SEALS_STREAM, 1)
    rewrite(db, SEALS_STREAM, b"", b"", rehash=True)
    rewritten = [("seals_rewritten", SEALS_STREAM, None)]
    assert found(verify("seal", "--json")) == found(seal()) == rewritten


def test_a_wrong_key_or_ledger_is_a_finding(book, db, cli, seal, verify):
    seal()
    cli("keygen", "other")

    assert found(verify("seal", "--json", key="other.pub")) == [("wrong_key", None, None)]
    execute(db, "UPDATE haltledger SET id = 'another'")
    assert found(verify("seal", "--json")) == [("wrong_ledger", None, None)]
    assert "checkpoint of another ledger" in seal().err


def test_a_writer_and_a_rival_sealer_get_through_in_the_middle_of_a_seal(
    book, db, clock, seal, verify, monkeypatch
):
    monkeypatch.setattr(sealer, "MAX_HEADS_PER_EVENT", 2)
    for _ in range(5):
        play(book)
    rivals = []

    def interrupted():
        if not rivals:  # between reading the end of the seals and appending to it
            rivals.append(play(book))
            assert seal().code == 0
        return clock()

    with closing(open_store(db, "write")) as store:
        ours = sealer.seal(store, read_private_key(Path("key")), Path("seal"), interrupted)
        assert len(list(read_stream(store, SEALS_STREAM))) == 3

    assert (ours.added.runs, ours.sealed.runs) == (0, 6)
    assert "Nothing is newer" in verify().words


@one_store
@pytest.mark.parametrize(
    "change", ["originator_version = 'x'", "hash = x'ff'", "originator_id = x'ff'", "state = ''"]
)
def test_damage_that_was_never_sealed_stops_a_seal(book, db, seal, change):
    play(book)
    unlock(db)
    execute(db, f"UPDATE events SET {change} WHERE originator_version = 4")

    assert found(seal())[0][2] == 4


@one_store
def test_no_key_and_no_other_file_is_overwritten(book, db, cli, seal, verify):
    Path("lone.pub").write_text("mine")
    key = Path("key").read_bytes()

    assert os.stat("key").st_mode & 0o777 == 0o600
    refused = [cli("keygen", "key"), cli("keygen", "lone"), cli("keygen", "no/key")]
    refused += [seal("key"), seal(db), seal("."), seal("no/seal")]
    assert {result.code for result in refused} == {2}
    assert Path("key").read_bytes() == key and not Path("lone").exists()
    assert seal().code == 0 and "private one of a pair" in verify(key="key").err
    for file in Path("seal"), Path("key.pub"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b" \r\n"))
    assert verify().code == 0
