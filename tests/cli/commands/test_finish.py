"""Keyed runs, as the commands see them."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

import openai
import pytest

from ledger import Halted, Limits
from tests.cli.scenes import one_store
from tests.ledger.gate.test_turns import halt_of, talk, turn
from tests.support.ledger_reader import rows, statuses
from tests.support.raw_sql import execute


def test_finishing_by_age_lets_retention_reach_idle_runs(book, db, cli, clock):
    clock.now = datetime.now(UTC) - timedelta(days=40)
    old, _ = talk(book, user="ann"), talk(book, key="b")
    clock.now = datetime.now(UTC)
    talk(book, key="b")
    assert [run["status"] for run in cli("top", "--json").json["runs"]] == ["idle"]
    refused = cli("erase", "--user", "ann", "--yes")
    assert refused.code == 2
    assert f"finish {old}" in refused.words
    assert cli("finish").code == cli("finish", "--idle-for", "30").code == 2
    assert "Would finish" in cli("finish", "--idle-for", "30d", "--dry-run").out
    assert statuses(db) == ["idle", "idle"]

    done = cli("finish", "--idle-for", "30d", "--by", "ops", "--json").json
    assert done == [{"id": old, "finished": True, "status": "completed", "reason": None}]
    assert "Finished by ops" in cli("why", old).words
    assert cli("erase", "--older-than", "30d", "--yes", "--json").json["erased"] == [old]
    assert cli("audit").code == 0


def test_a_cancelled_run_keeps_its_key_until_it_is_erased(book, db, cli):
    run_id = talk(book, user="ann")
    assert cli("cancel", "--user", "ann", "--json").json[0]["cancelled"]
    assert halt_of(book, user="ann").reason == "operator_cancelled"
    assert cli("erase", "--user", "ann", "--yes").code == 0
    assert rows(db, "SELECT * FROM run_keys") == []
    assert talk(book, user="ann") != run_id
    assert cli("audit").code == 0


@one_store
def test_a_halted_turn_shows_wherever_halts_do(book, db, cli, tmp_path):
    talk(book, Limits(max_steps=2), calls=2)
    halt_of(book, calls=3)
    why = cli("why", "last", "--json").json
    assert (why["status"], why["confirmed"]) == ("idle", True)
    assert why["halt"]["replayed"]["settled"] == 2
    assert "ended only its last turn" in cli("why", "last").words
    assert "Its last turn was halted" in cli("show", "last").words
    assert cli("show", "last", "--html", str(tmp_path / "run.html")).code == 0
    assert "Turn 2" in (tmp_path / "run.html").read_text()

    talk(book)
    why = cli("why", "last", "--json").json
    assert (why["halt"], why["turns"]) == (None, 3)
    assert [(t["turn"], t["reason"]) for t in why["stopped_turns"]] == [(2, "limit_steps")]
    assert "1 halted turn" in cli("runs", "--status", "idle").words
    assert "limit_steps 1" in cli("stats").words
    halts = cli("report", "--json").json["halts"]
    assert [(row["reason"], row["halts"], row["confirmed"]) for row in halts] == [
        ("limit_steps", 1, 1)
    ]
    assert cli("rebuild").code == cli("audit").code == 0
    assert cli("export", "last", "--content", "--out", "run.zip").code == 0
    assert cli("verify", "--bundle", "run.zip").code == 0


@one_store
def test_whatif_saves_only_the_turn_that_a_limit_would_end(book, cli):
    talk(book, Limits(max_steps=4), calls=2)
    talk(book, calls=4)
    talk(book, calls=2)

    def tried(*flags):
        [run] = cli("whatif", *flags, "--json").json["runs"]
        return run["verdict"], run["steps_saved"], run["cost_saved_micros"]

    assert tried("--set", "max_steps=4") == ("same", 0, 0)
    assert tried("--set", "max_steps=3") == ("halts", 1, 200)
    assert tried("--set", "max_model_calls=3")[::2] == ("halts", 1_000)


@one_store
def test_recover_leaves_a_keyed_run_idle(book, db, cli):
    dead = turn(book).__enter__()
    execute(db, "UPDATE leases SET expires_ms = 1")
    assert "is now idle" in cli("recover").words
    assert talk(book) == dead.id


@one_store
@pytest.mark.parametrize(
    ("again", "is_same"), [("abc", True), ("ab", False), ("abcd", False), ("abx", False)]
)
def test_a_conversation_replays_turn_by_turn(book, provider, again, is_same):
    client = book.wrap(openai.OpenAI(base_url=provider.url, api_key="k"))

    def chat(words):
        for word in words:
            with suppress(Halted), turn(book, Limits(max_steps=1)) as run:
                for _ in range(2 if word == "b" else 1):
                    messages = [{"role": "user", "content": word}]
                    client.chat.completions.create(model="house", messages=messages)
        return run.id

    replay = book.replay(chat("abc"), lambda: chat(again))
    assert (replay.divergence is None, len(provider.requests)) == (is_same, 3)
