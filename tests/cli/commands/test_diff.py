import json
import secrets
from contextlib import suppress

from ledger import Halted, Ledger, Limits
from tests.cli.commands.test_search import ask, look_up


def support(book, system="Be kind.", order=7, status="shipped", max_model_calls=5):
    call_id, arguments = secrets.token_hex(), json.dumps({"id": order})
    asked = {
        "id": call_id,
        "type": "function",
        "function": {"name": "find", "arguments": arguments},
    }
    message = {"role": "assistant", "tool_calls": [asked]}
    messages = [{"role": "system", "content": system}]
    with suppress(Halted), book.run("support", Limits(max_model_calls=max_model_calls)) as run:
        reply = {"id": call_id, "created": secrets.randbits(30), "choices": [{"message": message}]}
        ask(run, messages, reply)
        with run.tool_call("find", {"id": order}) as call:
            call.record({"status": status})
        ask(run, [*messages, message, {"role": "tool", "tool_call_id": call_id, "content": status}])
    return run.id


def places(result):
    return [(d["of"], d["number"], d["what"], d["path"]) for d in result.json["differences"]]


def test_runs_that_differ_only_in_ids_and_times_are_the_same(book, cli):
    result = cli("diff", support(book), support(book))
    assert result.code == 0 and "The runs are the same" in result.out


def test_each_difference_is_given_once_and_the_earliest_first(book, cli):
    good, bad = support(book), support(book, system="Be \x1b[2Jbrief.", status="lost")

    assert places(cli("diff", good, bad, "--json")) == [
        ("model_call", 1, "prompt", "messages[0].content"),
        ("tool_call", 1, "result", "status"),
        ("model_call", 2, "prompt", "messages[2].content"),
    ]
    result = cli("diff", good, bad)
    assert result.code == 1 and r"Be \x1b[2Jbrief." in result.out
    assert "First difference: model call 1, prompt, messages[0].content" in result.out
    assert ("tool_call", 1, "arguments", "id") in places(
        cli("diff", good, support(book, order=8), "--json")
    )


def test_limits_missing_calls_and_endings_differ_either_way_round(book, cli):
    runs = support(book), support(book, max_model_calls=1)
    for pair in runs, runs[::-1]:
        assert places(cli("diff", *pair, "--json")) == [
            ("run", None, "limits", "max_model_calls"),
            ("model_call", 2, "model", ""),
            ("model_call", 2, "reply", ""),
            ("run", None, "ending", ""),
        ]


def test_content_that_is_missing_or_redacted_is_not_called_equal(db, cli):
    for policy in {"content": False}, {"redact": lambda text: text.replace("ORD", "#")[:1]}:
        with Ledger(db, **policy) as book:
            runs = look_up(book, "ORD-1"), look_up(book, "ORD-2")
        result = cli("diff", *runs)
        assert result.code == 1 and "could not be compared in full" in result.words
        assert cli("diff", *runs, "--json").json["verdict"] == "unknown"
