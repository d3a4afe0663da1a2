"""No edit of a table beside the log passes for the truth."""

from contextlib import closing

import pytest

from ledger import Ledger
from ledger.log.connect import open_store
from ledger.log.schema import column_names
from ledger.queries.logged_runs import TESTS, logged_run_ids
from ledger.queries.selection import RunFilter
from tests.cli.scenes import abandon, execute, loop, one_store, play, rewrite, use


def kinds(cli, *arguments):
    result = cli(*(arguments or ["audit"]), "--json")
    found = {one["kind"] for one in result.json["findings"]}
    assert result.code == bool(found)
    return found


def refund(run):
    use(run, "refund", {"order": "ORD-1"}, "card 4111")


def test_every_filter_has_a_test_against_the_log():
    assert set(TESTS) == set(RunFilter._fields)


def test_the_log_and_the_read_models_choose_the_same_runs(book, db, clock):
    play(book, user="ann", tags={"deploy": "v1"}, route="cheap")
    play(book, loop, name="other", user="bob")
    abandon(book, db)
    wanted = {
        "until": clock().replace(year=2100),
        "since": clock(),
        "status": ("halted", "interrupted"),
        "reason": ("loop_detected",),
        "name": ("other",),
        "user": ("ann",),
        "route": ("cheap",),
        "model": ("house",),
        "tool": ("search",),
        "tag": (("deploy", "v1"),),
    }
    with closing(open_store(db, "read")) as store:
        filters = [RunFilter(**{field: wanted[field]}) for field in RunFilter._fields]
        listed = [list(each.run_ids(store)) for each in filters]
        for table in "run_rows", "run_tags", "model_calls", "tool_calls":
            execute(db, f"DELETE FROM {table}")
        execute(db, "DELETE FROM secrets WHERE user_key IS NOT NULL")
        assert all(listed) and [logged_run_ids(store, each) for each in filters] == listed


@one_store
def test_damage_hides_no_run_and_erases_none(book, db, cli):
    run_id = play(book, user="ann")
    rewrite(db, run_id, b'"name":"agent"', b'"name":"other"', rehash=False)

    assert "broken_chain" in kinds(cli, "audit", "--name", "agent")
    erasure = cli("erase", "--user", "bob", "--yes", "--json").json
    assert (erasure["erased"], erasure["refused"][0]["cause"]) == ([], "damaged")


@one_store
def test_filters_that_match_nothing_do_not_pass(book, cli):
    assert cli("audit", "--name", "nobody").code == 0  # an empty ledger
    play(book)
    assert cli("audit", "--name", "nobody").code == 2


@one_store
@pytest.mark.parametrize("table", ["run_rows", "run_tags", "steps", "model_calls", "tool_calls"])
def test_a_change_to_any_column_is_found_and_rebuild_mends_it(book, db, cli, table):
    play(book, loop, user="ann", tags={"deploy": "v1"})
    for column in column_names(table):
        execute(db, f"UPDATE {table} SET {column} = 'x' || COALESCE({column}, '')")
        assert kinds(cli) == {"wrong_read_model"}, column
        cli("rebuild")
    assert kinds(cli) == set()


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ("UPDATE content SET data = '\"ORD-2\"'", "altered_content"),
        ("UPDATE content SET data = '\"ORD-2\"', form = 'redacted'", "altered_content"),
        ("UPDATE content SET form = 'cut' WHERE form = 'redacted'", "altered_content"),
        ("DELETE FROM content WHERE form = 'redacted'", "removed_content"),
        ("DELETE FROM secrets WHERE user_key IS NULL", "wrong_secret"),
        ("UPDATE secrets SET secret = 'x' WHERE user_key IS NULL", "altered_content"),
        ("UPDATE secrets SET secret = 'x' WHERE user_key IS NOT NULL", "wrong_secret"),
    ],
)
def test_changed_content_is_a_finding_and_is_never_shown(db, cli, change, kind):
    with closing(Ledger(db, redact=lambda text: text.replace("4111", "****"))) as book:
        play(book, refund, user="ann")
    cli("keygen", "k")
    cli("seal", "--key", "k", "--out", "c")
    assert kinds(cli) == set() and "(redacted) card ****" in cli("show", "last").out
    execute(db, change)

    assert kind in kinds(cli) & kinds(cli, "verify", "--checkpoint", "c", "--key", "k.pub")
    for command in ["show", "last"], ["why", "last"], ["report", "--json"]:
        result = cli(*command)
        assert result.code == 1 and "ORD-2" not in result.out


def test_content_that_was_never_kept_and_a_live_run_are_no_findings(db, cli):
    with closing(Ledger(db, content=False)) as book:
        play(book, loop, user="ann")
        with book.run("live") as run:
            refund(run)
            assert kinds(cli) == set()


def test_content_put_back_after_an_erasure_is_a_finding(book, db, cli):
    run_id = play(book, refund, user="ann")
    cli("erase", run_id, "--yes")
    assert kinds(cli) == set()
    execute(db, "INSERT INTO secrets (owner, secret) VALUES (?, ?)", run_id, b"x" * 32)

    assert kinds(cli) == {"not_erased"}
    cli("erase", run_id, "--yes")
    assert kinds(cli) == set()
