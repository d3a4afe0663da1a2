import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path

import pytest

from ledger import Budget, Halted, Ledger, Limits, Usage
from ledger.admin import erase as erasure
from ledger.admin.custody import attribute
from ledger.admin.holds import change_holds
from ledger.context import LedgerContext
from ledger.gate import run_start
from ledger.log import sqlite
from ledger.log.connect import open_store
from projections.chain import encode
from projections.custody import Erased, custody_stream
from tests.cli.operating import ago, refunder
from tests.cli.scenes import play, rewrite
from tests.cli.transcripts import chat, save, transcript
from tests.conftest import PRICES
from tests.ledger.driver.scene import lapse
from tests.support.ledger_reader import events_of, rows
from tests.support.postgres import find_binaries
from tests.support.raw_sql import connect, execute, is_postgres

USER, PLANTED = "ada@example.org", "my-diagnosis-7f3e"
only_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


def halted(book, user=USER, said=PLANTED, **options):
    run = book.run("chat", Limits(max_steps=2), user=user, **options)
    with suppress(Halted), run:
        for size in 1, 2_000, 1:  # the long one spills into overflow pages
            with run.step():
                with run.model_call("house", {"messages": [said * size]}) as call:
                    call.record(said, Usage(input=10, output=1))
                with run.tool_call("look", {"for": said}) as call:
                    call.record(f"{said} {size}")
    return run.id


def traces(db, *texts):
    """Those of `texts` that are in the files, or in a dump, which spells bytes in hex."""
    if is_postgres(db):
        [(schema,)] = rows(db, "SELECT current_schema()")
        command = [find_binaries().joinpath("initdb").resolve().with_name("pg_dump"), "-n", schema]
        command.append(db)
    else:
        # In another process: closing a file here would drop this one's locks on it.
        command = ["cat", *Path(db).parent.glob(Path(db).name + "*")]
    stored = subprocess.run(command, capture_output=True, check=True).stdout
    return [t for t in texts if t.encode() in stored or t.encode().hex().encode() in stored]


def test_erasing_a_user_leaves_no_trace_and_every_halt_audits_as_before(cli, book, db):
    book.set_budget(Budget("each", max_runs=2, window="1d", per="user"))
    first = halted(book)
    with book.run("parent", user=USER) as parent:
        inheriting = halted(book, user=None, parent=parent)
    refused, other = halted(book), halted(book, "bob", "bobs-words")
    log = save("a.jsonl", transcript(2, result=PLANTED))
    cli("import", log, "--user", USER)
    cli("review", first, "--by", "kim", "--note", f"about {PLANTED}")
    cli("hold", first, "--by", "kim", "--reason", f"claim of {USER}")
    cli("hold", first, "--release")
    if not is_postgres(db):  # as a build of SQLite that does not zero what it frees would leave it
        copies = "CREATE TABLE copy AS SELECT * FROM content", "DROP TABLE copy"
        execute(db, "PRAGMA secure_delete = OFF", *copies)
    audited, halt = cli("audit", "--json").json, cli("why", first, "--json").json["halt"]
    events = rows(db, "SELECT * FROM events ORDER BY 1, 2")

    preview = cli("erase", "--user", USER, "--json").json
    assert rows(db, "SELECT * FROM events ORDER BY 1, 2") == events
    assert traces(db, USER, PLANTED) == [USER, PLANTED]
    why = f"request from {USER.upper()}, ticket 12"
    done = cli("erase", "--user", USER, "--yes", "--by", USER, "--reason", why, "--json")

    assert (done.code, len(done.json["erased"]), done.json["users_forgotten"]) == (0, 5, 1)
    assert {first, parent.id, inheriting, refused} < set(done.json["erased"])
    assert (preview["erased"], preview["users_forgotten"]) == (done.json["erased"], 1)
    assert traces(db, USER, USER.upper(), PLANTED, "bobs-words") == ["bobs-words"]
    assert len(rows(db, "SELECT * FROM secrets")) == 2  # bob's and his run's
    after = cli("audit", "--json").json
    assert after["findings"] == []
    assert [after[n] for n in ("confirmed", "confirmed_halts")] == [audited["runs"], 4]
    assert cli("why", first, "--json").json["halt"] == halt
    for command in "show", "why":
        words = cli(command, first).words
        assert "Its content was erased by [user] at" in words
        assert "request from [user], ticket 12" in words
    assert "erased" not in cli("show", other).out

    assert "Left 1 erased run alone" in cli("import", log, "--user", USER).out
    assert cli("rebuild").code == 0
    again = cli("erase", first, "--yes", "--json")
    assert (again.code, again.json["erased"], again.json["already_erased"]) == (0, [], [first])
    assert "not kept" in cli("review", first, "--by", "kim", "--note", PLANTED).out
    assert traces(db, USER, PLANTED) == []
    reasons = [cli("why", run, "--json").json["reason"] for run in (refused, halted(book))]
    assert reasons == ["limit_shared_runs", "limit_steps"]


def test_a_late_outcome_is_charged_but_brings_no_content_back(cli, book, db):
    with suppress(Halted), book.run("slow", user=USER) as run:
        with run.model_call("house", "hello") as call:
            cli("cancel", run.id)
            assert cli("erase", run.id, "--yes").code == 0
            call.record(PLANTED, Usage(input=7, output=0))

    assert rows(db, "SELECT cost_micros, user_id FROM runs") == [(7, None)]
    assert traces(db, USER, PLANTED) == []
    assert cli("audit").code == 0


@only_sqlite
def test_live_and_held_runs_are_refused_and_keep_their_user_findable(cli, book, db):
    ended, held = halted(book), halted(book, tags={"who": USER})
    cli("hold", held, "--by", "kim", "--reason", "case {9}")
    waiting = refunder(book).run("refund", "Refund it", user=USER).run_id
    with book.run("live", user=USER) as live:
        result = cli("erase", "--user", USER, "--yes")
        lapse(db)
        causes = [run["cause"] for run in cli("erase", live.id, waiting, "--json").json["refused"]]

    assert (result.code, causes) == (2, ["interrupted", "waiting"])
    assert "cannot erase 3 runs: held, waiting, running" in result.err
    assert f"of 1 run: RUN LAST EVENT NAME {ended} 2026-11-02 09:00:00 UTC chat" in result.words
    for said in "case {9}", f"hold --release {held}", f"cancel {live.id}":
        assert said in result.words
    assert f"or tags of: {held}" in result.words
    assert len(rows(db, "SELECT id FROM runs WHERE user_id = ?", USER)) == 3
    cli("hold", "--release", "--user", USER)
    cli("cancel", waiting)
    assert len(cli("erase", "--user", USER, "--yes", "--json").json["erased"]) == 3
    assert rows(db, "SELECT * FROM secrets") == []


def test_a_users_secret_goes_with_their_last_run_even_if_their_id_was_never_kept(
    haltledger, sqlite_db
):
    with Ledger(sqlite_db, prices=PRICES, content=False) as book:
        first = halted(book, "7")
        with book.run("parent", user="7") as parent:
            child = halted(book, None, parent=parent)

    def erase(*runs):
        why = "user=7, ticket 1789"
        return haltledger("--db", sqlite_db, "erase", *runs, "--yes", "--reason", why, "--json")

    some = erase(first, parent.id).json
    assert (some["users_forgotten"], some["sub_runs_left"]) == (0, [child])
    assert some["reason"] == "user=[user], ticket 1789"
    assert erase(child).json["users_forgotten"] == 1
    assert rows(sqlite_db, "SELECT * FROM secrets") == []


def test_age_counts_from_the_last_event_and_a_hold_is_no_error(cli, book, clock):
    ago(clock, days=100)
    old, held = halted(book), halted(book)
    with book.run("long"):
        ago(clock, days=89)
    cli("import", save("untimed.jsonl", chat("hi")))
    cli("hold", held)

    result = cli("erase", "--older-than", "90d", "--yes", "--json")

    assert (datetime.now(UTC) - datetime.fromisoformat(result.json["older_than"])).days == 90
    assert (result.code, result.json["erased"]) == (0, [old])
    assert [(run["id"], run["cause"]) for run in result.json["refused"]] == [(held, "held")]
    assert len(cli("erase", "--older-than", "0s", "--json").json["erased"]) == 2


def test_a_reader_that_pins_old_pages_is_reported_and_erasing_again_finishes(
    haltledger, sqlite_db, monkeypatch
):
    monkeypatch.setattr(sqlite, "CHECKPOINT_WAIT_MS", 1)
    erase = "--db", sqlite_db, "erase", "--user", USER, "--yes"
    with Ledger(sqlite_db, prices=PRICES) as book, connect(sqlite_db) as reader:
        halted(book)
        reader.execute("BEGIN").execute("SELECT * FROM content").fetchall()
        blocked = haltledger(*erase)
        assert (blocked.code, traces(sqlite_db, PLANTED)) == (2, [PLANTED])
        assert "erased bytes may still be in the files" in blocked.err
        reader.execute("COMMIT")
        assert (haltledger(*erase).code, traces(sqlite_db, USER, PLANTED)) == (0, [])


def test_a_hold_and_an_outcome_that_arrive_during_an_erasure_both_lose(book, db, monkeypatch):
    signed = attribute(book._context.store, [], "kim", None)
    racing, sort_out = [], erasure._candidates

    def hold():
        with closing(open_store(db, "write")) as store:
            return change_holds(LedgerContext(store), [run.id], signed, release=False, advance=int)

    def then_race(*arguments):
        due = sort_out(*arguments)
        racing.extend([pool.submit(hold), pool.submit(call.record, PLANTED)])
        assert not wait(racing, timeout=0.3).done
        return due

    monkeypatch.setattr(erasure, "_candidates", then_race)
    with ThreadPoolExecutor() as pool, closing(open_store(db, "write")) as store:
        with suppress(Halted), book.run("slow", Limits(max_model_calls=1)) as run:
            with run.model_call("house", "hello") as call:
                with suppress(Halted), run.model_call("house", "one too many"):
                    pass
                erasure.erase(LedgerContext(store), [run.id], signed, int)
                [held], _ = (future.result() for future in racing)

    assert (held["outcome"], events_of(db, run.id)[-1].type) == ("erased", "model.completed")
    assert rows(db, "SELECT * FROM content") == []


@only_sqlite
def test_holds_and_reviews_are_shown_and_leave_the_runs_stream_alone(cli, book, db):
    run_id, other = halted(book), halted(book, "bob")
    with book.run("fine") as fine:
        pass
    before = events_of(db, run_id)

    cli("hold", "--user", USER, "--ended-for", "limit_steps", "--by", "kim", "--reason", "case 9")
    second = cli("hold", run_id, "--by", "lee", "--note", "case 9", "--json").json
    cli("review", run_id, "--by", "lee", "--note", "a \x1b[2Jfair halt")
    cli("erase", other, "--yes")

    assert [(run["outcome"], run["hold"]["by"]) for run in second] == [("already_held", "kim")]
    assert [(h["id"], h["reason"]) for h in cli("hold", "--list", "--json").json] == [
        (run_id, "case 9")
    ]
    assert "No run is held" in cli("hold", "--list", "--name", "fine").out
    words = cli("show", run_id).words
    for said in "Reviewed by lee", r"note: a \x1b[2Jfair halt", "Held against erasure by kim":
        assert said in words
    assert events_of(db, run_id) == before
    assert (cli("hold", other).code, cli("audit").code) == (2, 0)
    assert "no halt to review" in cli("review", fine.id).err


def test_a_run_that_starts_during_its_users_erasure_keeps_their_secret(cli, book, monkeypatch):
    play(book, user="u-9")
    ensure = run_start.ensure_user_key

    def erased_meanwhile(*arguments):
        key = ensure(*arguments)
        assert cli("erase", "--user", "u-9", "--yes", "--json").json["users_forgotten"] == 1
        return key

    with monkeypatch.context() as patch:
        patch.setattr(run_start, "ensure_user_key", erased_meanwhile)
        late = play(book, user="u-9")
    assert cli("audit").code == 0
    assert cli("erase", "--user", "u-9", "--yes", "--json").json["erased"] == [late]
    play(book, parent=late)  # it takes a key whose secret is gone
    assert cli("audit").code == 0


def test_no_edit_of_a_read_model_keeps_a_users_secret_unnoticed(cli, book, db):
    first, second = play(book, user="u-8"), play(book, user="u-9")
    execute(db, f"DELETE FROM run_rows WHERE id = '{first}'")
    assert cli("erase", first, "--yes", "--json").json["users_forgotten"] == 1
    other = play(book)
    key = "(SELECT MAX(user_key) FROM run_rows)"
    execute(db, f"UPDATE run_rows SET user_key = {key} WHERE id = '{other}'")
    kept = cli("erase", second, "--yes")
    assert kept.code == 2 and "rebuild" in kept.err
    cli("rebuild")
    assert cli("erase", second, "--yes", "--json").json["users_forgotten"] == 1


def test_a_damaged_run_is_held_in_case_and_never_released_on_a_guess(cli, book, db):
    run = play(book, name="other")
    rewrite(db, run, b'"other"', b'"agent"', rehash=False)
    held = cli("hold", "--name", "agent", "--matter", "m")
    assert held.code == 2 and "held in case" in held.err
    assert cli("hold", "--release", "--name", "agent", "--matter", "m").code == 2
    assert [hold["id"] for hold in cli("hold", "--list", "--json").json] == [run]


def test_a_damaged_hold_is_a_finding_wherever_it_is_shown(cli, book, db):
    run = play(book)
    cli("hold", run, "--matter", "claim 88")
    rewrite(db, f"custody:{run}", b"claim 88", b"claim 99", rehash=False)
    assert [cli(command, run).code for command in ("why", "show", "audit")] == [1, 1, 1]
    assert cli("hold", "--list").code == 2


@only_sqlite
def test_a_tree_with_an_unreadable_sub_run_is_not_green(cli, book, db):
    parent = play(book, lambda run: play(book, parent=run.id))
    child = cli("show", "last", "--json").json["id"]
    rewrite(db, child, b'"completed"', b'"complete"', rehash=False)
    shown = cli("show", parent, "--json")
    assert (shown.code, shown.json["tree"]["runs"][1]["status"]) == (1, "unreadable")


@only_sqlite
def test_a_selection_of_nothing_is_not_green(cli, book):
    play(book)
    assert cli("hold", "--name", "typo").code == cli("report", "--json", "--name", "typo").code == 2


@only_sqlite
def test_a_hold_names_the_sub_runs_that_it_leaves_open_to_erasure(cli, book):
    with book.run("parent") as parent:
        child = halted(book, parent=parent)

    assert f"1 sub-run with no hold, which `erase` can still reach: {child}" in (
        cli("hold", parent.id).err
    )
    assert cli("hold", child).err == cli("hold", parent.id).err == ""


@only_sqlite
def test_an_erasure_written_past_a_hold_fails_the_audit(cli, book, db, clock):
    run_id = halted(book)
    cli("hold", run_id)
    with closing(open_store(db, "write")) as store:
        head = erasure.read_custodies(store, [run_id])[0].head
        store.append([encode(custody_stream(run_id), head, Erased(at=clock(), by="x"))], [])

    found = {(one["run_id"], one["kind"]) for one in cli("audit", "--json").json["findings"]}
    assert found == {(custody_stream(run_id), "inconsistent"), (run_id, "not_erased")}
    assert cli("erase", run_id, "--yes", "--json").json["refused"][0]["cause"] == "damaged"


@only_sqlite
def test_an_unclear_request_erases_nothing(cli, book, db):
    run_id = halted(book)
    for arguments, said in (
        ([], "just one of"),
        ([run_id, "--user", USER], "just one of"),
        (["--user", USER, "--user", "bob"], "just one of"),
        (["--user", ""], "--user is empty"),
        (["--older-than", "90"], "with its unit"),
        (["--older-than", "6m"], "minutes or months"),
        ([run_id, "zzz"], "there is no run 'zzz'"),
        ([run_id, "--reason", "x" * 257], "256 characters"),
    ):
        result = cli("erase", *arguments, "--yes")
        assert (result.code, said in result.err) == (2, True), result.err
    assert rows(db, "SELECT user_id FROM runs") == [(USER,)]


@only_sqlite
def test_a_period_with_erasures_and_no_new_run_can_be_handed_over(cli, haltledger, book, clock):
    ago(clock, days=100)
    old = play(book)
    cli("erase", old, "--yes")
    cli("keygen", "key")
    cli("seal", "--key", "key", "--out", "seal.txt")
    export = "export", "--checkpoint", "seal.txt", "--out", "b.jsonl"
    assert cli(*export, "--since", "9d", "--until", "8d").code == 2
    assert cli(*export, "--since", "7d").code == 0
    checked = cli("verify", "--bundle", "b.jsonl", "--key", "key.pub", "--json").json
    assert (checked["verified"], checked["other_run_ids"]) == (True, [old])
    sealed = "--checkpoint", "seal.txt", "--key", "key.pub"
    report = haltledger("--db", "b.jsonl", "report", "--json", "--since", "6d", *sealed)
    assert (report.code, [row["run_id"] for row in report.json["erasures"]["rows"]]) == (0, [old])
