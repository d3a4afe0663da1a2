import pytest

from ledger.log.schema import READ_MODELS
from tests.cli.scenes import abandon, execute, loop, one_store, play, rewrite, unlock
from tests.cli.transcripts import save, transcript


def test_a_clean_audit_says_what_it_could_not_check(book, db, cli):
    halted = play(book, loop)
    abandon(book, db)

    result = cli("audit")
    assert result.code == 0
    assert "Confirmed 2 of 2 runs and 1 of 1 halt" in result.words
    assert "1 run that is still open" in result.words and "no whole run" in result.words
    named = cli("audit", halted, halted, "--json").json
    assert (named["runs"], named["confirmed"], named["findings"]) == (1, 1, [])


def test_a_tampered_log_exits_1(book, db, cli):
    run_id = play(book)
    play(book)
    rewrite(db, run_id, b'"cost_micros":200', b'"cost_micros":2', rehash=False)

    report = cli("audit", "--json").json
    assert (report["runs"], report["confirmed"]) == (2, 1)
    assert [(one["run_id"], one["version"], one["kind"]) for one in report["findings"]] == [
        (run_id, 4, "broken_chain"),
        (run_id, 4, "wrong_charge"),
    ]
    assert "recorded: cost_micros=2 replayed: cost_micros=200" in cli("audit").words
    for command in ["audit"], ["why", run_id], ["show", run_id], ["rebuild"]:
        assert cli(*command).code == 1
    assert cli("events", run_id).code == 0
    assert list(cli("rebuild", "--json").json["damaged"]) == [run_id]


@one_store
@pytest.mark.parametrize("version", [2, 3, 5, 6, 20, 21])
def test_a_run_with_an_event_removed_can_still_be_read(book, db, cli, version):
    play(book, loop)
    unlock(db)
    execute(db, "DELETE FROM events WHERE originator_version = ?", version)

    for command in "show", "why", "audit":
        result = cli(command, "last")
        assert result.code == 1 and "missing_event" in result.out


@one_store
def test_a_listed_run_with_no_events_is_not_confirmed(book, db, cli):
    play(book)
    unlock(db)
    execute(db, "DELETE FROM events")

    assert cli("audit", "--name", "agent").code == 1


@one_store
def test_newer_rules_are_an_error_and_no_finding(book, db, cli):
    rewrite(db, play(book), b'"rules":2', b'"rules":99', rehash=True)

    for command in "audit", "why", "show", "cancel":
        result = cli(command, "last")
        assert (result.code, result.out) == (2, "") and "upgrade haltledger" in result.err


def test_the_log_alone_is_enough_and_rebuild_restores_the_rest(book, db, cli):
    play(book, loop, user="ann", tags={"deploy": "v1"})
    commands = [("events", "last"), ("why", "last"), ("show", "last")]
    before, listed = [cli(*command) for command in commands], cli("runs", "--json")
    for table in READ_MODELS:
        execute(db, f"DELETE FROM {table}")

    assert [cli(*command) for command in commands] == before
    assert {one["kind"] for one in cli("audit", "--json").json["findings"]} == {"wrong_read_model"}
    assert cli("rebuild", "--json").json == {"rebuilt": 1, "damaged": {}}
    assert cli("audit").code == 0
    assert cli("runs", "--json") == listed


@one_store
@pytest.mark.parametrize("change", ["originator_version = 'x'", "hash = x'ff'", "topic = x'ff'"])
def test_a_column_of_the_wrong_type_is_a_finding(book, db, cli, change):
    play(book, loop)
    unlock(db)
    execute(db, f"UPDATE events SET {change} WHERE originator_version = 4")

    for command in "show", "why", "audit":
        assert cli(command, "last").code == cli(command, "last", "--json").code == 1
    assert cli("events", "last").out.startswith('{"version": 1')


def test_an_import_that_skips_a_step_is_a_finding(db, cli):
    cli("import", save("logs/a.jsonl", transcript(2)))
    rewrite(db, cli("runs", "--json").json[0]["id"], b'"step":2', b'"step":3', rehash=True)

    result = cli("audit", "--json")

    assert (result.code, result.json["confirmed"]) == (1, 0)
    assert [(each["version"], each["replayed"]) for each in result.json["findings"]] == [
        (3, "step 3 cannot follow step 1")
    ]


@one_store
def test_what_was_found_before_a_run_of_newer_rules_is_still_told(book, db, cli):
    first, second = sorted([play(book), play(book)])
    execute(db, f"DELETE FROM content WHERE run_id = '{first}'")
    rewrite(db, second, b'"rules":2', b'"rules":99', rehash=True)

    result = cli("audit")

    assert result.code == 2 and first in result.out and "upgrade haltledger" in result.err
