"""The evidence that `why` gives for a loop."""

import json
from pathlib import Path

import pytest

from ledger import Halted, Ledger, Limits
from tests.cli.scenes import one_store
from tests.ledger.providers.dialects import CHAT, HELLO, Caller

IGNORED = ["argument note", r"pattern \d+ms", "wall time"]


@one_store
@pytest.mark.parametrize("keep", [True, False])
def test_it_names_what_was_ignored_with_or_without_content(db, cli, keep):
    limits = Limits(ignore_patterns=[r"\d+ms", "unused"], ignore_argument_keys=["note"])
    with Ledger(db, content=keep) as book, pytest.raises(Halted), book.run("t", limits) as run:
        for n in range(4):
            with run.step(), run.tool_call("sh", {"note": f"try {n}"}) as call:
                call.record(f"Wall time: {n} seconds\nOutput:\n{n}ms")

    loop, words = cli("why", "last", "--json").json["halt"]["loop"], cli("why", "last").words
    assert (list(map(len, loop["batches"])), loop["ignored"]) == ([1, 1, 1], IGNORED)
    assert "Ignored in comparing: " + "; ".join(IGNORED) in words
    assert ("try 0" in words and "try 2" in words) is keep


@one_store
def test_it_shows_the_calls_by_batch(book, cli, provider):
    tools = [("c1", "read", {"path": "a"}), ("c2", "read", {"path": "b"})]
    provider.answers(CHAT.reply(tools))
    with Caller(book, provider, CHAT) as ask, pytest.raises(Halted), book.run("t"):
        history = list(HELLO)
        for _ in range(4):
            ask(history)
            history = history + [m for tool in tools for m in CHAT.turn(tool, "same")]

    batches = cli("why", "last", "--json").json["halt"]["loop"]["batches"]
    assert [[call["name"] for call in batch] for batch in batches] == [["read", "read"]] * 3
    assert "(a batch of 2 calls)" in cli("why", "last").words


@one_store
def test_an_import_is_compared_as_the_file_says(cli, tmp_path, monkeypatch):
    messages = [{"role": "user", "content": "go"}]
    for n in range(3):
        call = {"id": f"c{n}", "function": {"name": "sh", "arguments": json.dumps({"note": n})}}
        result = f"Exit code: 2\nWall time: {n} seconds\nOutput:\n{n}ms"
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"c{n}", "content": result})
    (tmp_path / "run.json").write_text(json.dumps(messages))
    config = "[limits]\nignore_patterns = ['\\d+ms']\ntools.sh.ignore_argument_keys = ['note']"
    (tmp_path / "mine.toml").write_text(config)
    monkeypatch.setenv("HALTLEDGER_CONFIG", str(tmp_path / "mine.toml"))
    cli("import", str(tmp_path / "run.json"))

    why = cli("why", "last", "--json").json
    assert (why["longest_loop"]["length"], why["ignored"]) == (3, IGNORED)


def test_an_imported_runs_streaks_are_also_given_in_batches(haltledger):
    messages = [{"role": "user", "content": "Go."}]
    for step in range(3):
        ids = {f"{name}{step}": {"name": name, "arguments": "{}"} for name in ("list", "read")}
        calls = [{"id": id_, "type": "function", "function": call} for id_, call in ids.items()]
        messages.append({"role": "assistant", "tool_calls": calls})
        messages += [{"role": "tool", "tool_call_id": id_, "content": "same"} for id_ in ids]
    Path("chat.json").write_text(json.dumps({"messages": messages}))

    (run,) = haltledger("import", "chat.json", "--json").json["runs"]

    why = haltledger("why", run["id"], "--json").json
    assert why["longest_loop"]["length"] == 1
    assert why["longest_batch_loop"] == {"length": 3, "tool": "list, read", "last_step": 3}
