import json
import sqlite3
from contextlib import closing, suppress

import pytest

from ledger import Halted, Ledger, Limits, Usage
from ledger.queries.content.matcher import Matcher
from tests.conftest import PRICES

MODEL = next(iter(PRICES))


def ask(run, messages, reply="ok"):
    with run.model_call(MODEL, {"messages": messages}) as call:
        call.record(reply, Usage(input=1, output=1))


def look_up(book, result, **options):
    with book.run("support", **options) as run, run.tool_call("find", {"n": 1}) as call:
        call.record(result)
    return run.id


@pytest.mark.parametrize(
    ("text", "value", "is_found"),
    [
        ("STRASSE", "Hauptstraße", True),
        ("MÜLLER", "mu\u0308ller", True),
        ("istanbul", "İSTANBUL", True),
        ("a%c", "abc", False),
        ("a_c", "abc", False),
        ('"hi"\n\\', json.dumps({"a": json.dumps({"b": 'say "hi"\n\\'})}), True),
        ("müller", "Error 400: " + json.dumps({"name": "Müller"}), True),
        ('"order": "A"', '{"order": "A"}', True),
        ("order", [{"order": 1}, '{"order": 1}'], False),
        ("u00fc", json.dumps(["ü"]), False),
        ("ord-9", {"ORD-9": "sent"}, True),
        ("4711", {"order": 4711}, True),
        ("null", [None], False),
    ],
)
def test_text_is_literal_whatever_its_case_or_escapes(text, value, is_found):
    assert bool(list(Matcher(text).texts_in(value))) == is_found


def test_an_excerpt_holds_the_match_after_letters_that_fold_to_two():
    text = "ß" * 200 + "ORD-9" + "x" * 200
    assert Matcher("ord-9").excerpt(text) == f"...{'ß' * 30}ORD-9{'x' * 30}..."


def test_a_message_is_reported_where_it_first_came(book, cli):
    messages = [{"role": "user", "content": "Where is Ördér-9?"}]
    with suppress(Halted), book.run("support", Limits(max_model_calls=2)) as run:
        ask(run, messages, "ördér-9 is late")
        messages.append({"role": "assistant", "content": "ördér-9 is late"})
        ask(run, messages)
        ask(run, [*messages, {"role": "user", "content": "Cancel ördér-9\x1b[2J"}])

    hits = cli("search", "ÖRDÉR-9", "--json").json
    events = map(json.loads, cli("events", run.id, "--json").out.splitlines())
    topics = {event["version"]: event["type"] for event in events}
    assert [(hit["run_id"], topics[hit["version"]], hit["kind"]) for hit in hits] == [
        (run.id, "model.dispatched", "prompt"),
        (run.id, "model.completed", "reply"),
        (run.id, "limit.exceeded", "prompt"),
    ]
    assert r"Cancel ördér-9\x1b[2J" in cli("search", "ördér-9").out
    for word in "role", "assistant", "pieces":
        assert cli("search", word).words == "Nothing matched in 1 run."


def test_it_counts_the_runs_that_it_could_not_search(book, db, cli):
    kept = look_up(book, "ORD-9", tags={"deploy": "v12"})
    look_up(book, "ORD-9", user="ann")
    for policy in {"content": False}, {"redact": lambda text: text.replace("9", "#")}:
        with Ledger(db, **policy) as other:
            look_up(other, "ORD-9")
    assert cli("erase", "--user", "ann", "--yes").code == 0

    found = cli("search", "ord-9", "--json")
    assert [hit["run_id"] for hit in found.json] == [kept]
    assert "3 runs could not be searched in full: 1 erased, 1 withheld, 1 redacted." in found.err
    assert cli("search", "ord-9", "--tag", "deploy=v12").words.endswith("Found in 1 of 1 run.")
    assert cli("search", "absent", "--json").json == []
    assert cli("search", "").code == 2


def test_an_imported_run_is_searched(cli, tmp_path):
    chat = [{"role": "user", "content": "Find ORD-9"}, {"role": "assistant", "content": "No ord-9"}]
    (tmp_path / "chat.json").write_text(json.dumps({"messages": chat}))
    assert cli("import", "chat.json").code == 0

    assert [hit["kind"] for hit in cli("search", "ord-9", "--json").json] == ["goal", "reply"]


def test_altered_content_is_never_shown_as_fact(sqlite_db, haltledger):
    with Ledger(sqlite_db, prices=PRICES) as book, book.run("support") as run:
        ask(run, [{"role": "user", "content": "Find ORD-9"}])
    with closing(sqlite3.connect(sqlite_db)) as connection, connection:
        connection.execute("UPDATE content SET data = CAST(replace(data, 'ORD', 'BAD') AS BLOB)")

    for words in "search bad", "show last --json", "show last --call 1", "diff last last":
        result = haltledger("--db", sqlite_db, *words.split())
        assert result.code == 1 and "BAD" not in result.out
        assert "1 damaged" in result.out or "altered" in result.out
