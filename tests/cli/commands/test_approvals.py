import json
import shlex
from datetime import datetime, timedelta

import pytest

from ledger import ApprovalNeeded, Ledger, Limits
from tests.cli.operating import ago, refunder
from tests.cli.scenes import execute, one_store, play
from tests.support.ledger_reader import findings, types_of


def test_the_suggested_approval_lets_the_tool_run_once_on_resume(book, db, cli, clock):
    ago(clock, minutes=30)
    done = []
    driver = refunder(book, effect=done.append)
    play(book)
    run_id = driver.run("support", "Refund", Limits(approval_ttl="2h", grant_ttl="1h")).run_id

    (asked,), shown = cli("approvals", "--json").json, cli("approvals")
    assert asked["arguments"] == {"value": {"cents": 500, "note": "none"}, "form": "exact"}
    assert datetime.fromisoformat(asked["expires_at"]) == clock.now + timedelta(hours=2)
    assert 'refund (remote_mutation) arguments cents = 500 note = "none" why it' in shown.words
    for stale in "0" * 16, "":
        assert cli("approve", run_id, "--by", "ann", "--digest", stale).code == 2
    assert cli("approve", run_id, "--by", " ").code == 2

    words = shlex.split(shown.out.splitlines()[-2])
    approved = cli(*words[words.index("approve") :], "--note", "checked")
    assert approved.code == 0 and f'driver.resume("{run_id}")' in approved.out and done == []
    (granted,) = cli("approvals", run_id, "--json").json
    assert (granted["decided_by"], granted["note"]["value"]) == ("NAME", "checked")
    expiry, grant = (datetime.fromisoformat(granted[key]) for key in ("expires_at", "decided_at"))
    assert expiry - grant == timedelta(hours=1)
    assert "is approved, and awaits a resume" in cli("approvals").out
    assert "already approved" in cli("reject", run_id, "--by", "bob").err

    assert (driver.resume(run_id).status, done) == ("completed", ["none"])
    assert cli("approvals", "--json").json == [] and findings(db) == []


@one_store
def test_arguments_are_whole_and_nothing_in_them_can_hide(book, cli):
    note = "p\u0430y\u202e\x1b[2J\u3164\ufe0f\xa0\\u0430\n  cents = 1" + " x" * 5_000
    refunder(book, note).run("support\x1b[2J", "Refund")

    for result in cli("approvals"), cli("reject", "last", "--by", "\x1b[2J"):
        (line,) = (line for line in result.out.splitlines() if line.lstrip().startswith("note ="))
        assert line.isascii() and json.loads(line.partition("=")[2]) == note
        assert result.out.replace("\n", "").isprintable()
    assert cli("runs", "--json").json[0]["reason"] == "approval_rejected"


@one_store
@pytest.mark.parametrize("form", ["missing", "redacted", "unreadable"])
def test_inexact_arguments_are_marked_and_can_only_be_rejected(db, cli, form):
    options = {"missing": {"content": False}, "redacted": {"redact": str.upper}}.get(form, {})
    with Ledger(db, **options) as book:
        refunder(book).run("support", "Refund")
    if form == "unreadable":
        execute(db, "UPDATE content SET data = ?", b'{"cents":5}')

    assert cli("approvals", "--json").json[0]["arguments"]["form"] == form
    assert "NOT EXACT" in cli("approvals").out and "cents = 5\n" not in cli("approvals").out
    assert [cli(verb, "last", "--by", "ann").code for verb in ("approve", "reject")] == [2, 0]


@one_store
@pytest.mark.parametrize("verb", ["approve", "reject"])
def test_an_expired_request_says_so_and_exits_1(book, db, cli, clock, verb):
    ago(clock, hours=2)
    run_id = refunder(book).run("support", "Refund", Limits(approval_ttl="1h")).run_id

    assert "has expired" in cli("approvals").out
    result = cli(verb, run_id, "--by", "ann")
    assert result.code == 1 and "expired" in result.out and "is cancelled" in result.words
    assert "tool.started" not in types_of(db, run_id) and findings(db) == []


@one_store
def test_a_second_try_shows_the_late_result_and_can_be_skipped(book, db, cli):
    seen = []

    def stall(note):
        execute(db, "UPDATE leases SET expires_ms = 0")
        seen.append(cli("recover", "--json").json["runs"])
        driver.resume(run_id)
        seen.append(cli("approvals").words)
        return "receipt 7"

    driver = refunder(book, effect=stall)
    run_id = driver.run("support", "Refund").run_id
    assert "no second try" in cli("approve", run_id, "--by", "ann", "--skip").err
    cli("approve", run_id, "--by", "ann")
    driver.resume(run_id)

    (recovered,), in_doubt = seen
    assert (recovered["resumable"], recovered["ended"]) == (True, False)
    assert "SECOND TRY The first gave no result, and may have taken effect" in in_doubt
    assert "--by NAME --skip\n" in cli("approvals").out
    assert "succeeded after all" in cli("approvals").out and '"receipt 7"' in cli("approvals").out
    assert "is not run again" in cli("approve", run_id, "--by", "ann", "--skip").words
    assert (driver.resume(run_id).status, len(seen)) == ("completed", 2)


@one_store
def test_a_keyed_runs_call_is_rejected_and_then_edited(book, cli, clock):
    ago(clock, minutes=1)
    refund = book.tool(name="refund", needs_approval=True)(lambda cents: cents)

    def ask(cents):
        with pytest.raises(ApprovalNeeded), book.run("support", key="chat"):
            refund(cents)

    ask(900)
    assert "The agent is told so" in cli("reject", "last", "--by", "ann", "--go-on").out
    ask(500)
    assert "cents = 500" in cli("approvals").out and "waiting" in cli("runs").out
    approve = ("approve", "last", "--by", "ann", "--arguments")
    assert [cli(*approve, bad).code for bad in ("{", "[]", '{"cent": 2}')] == [2, 2, 2]
    answer = cli(*approve, '{"cents": 2}', "--json").json
    assert answer["asked_arguments"]["value"] == {"cents": 500}
    assert "the run's next turn" in cli("why", "last").out
    with book.run("support", key="chat") as run:
        assert book.run_approved(run, [refund]).result == 2
    assert 'edited to: {"cents"' in cli("show", "last").out and cli("audit").code == 0
