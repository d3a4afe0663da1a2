from contextlib import suppress

from ledger import Halted, Limits, Usage
from tests.cli.commands.test_search import MODEL, ask

SYSTEM = {"role": "system", "content": "Be kind.\nNever \x1b[2J refund."}
TOOLS = [{"name": "find", "description": "Finds an order. " * 30}]


def converse(book, turns):
    """Two conversations in turn, whose shared system prompt changes at each request."""
    sent, lines = [], [[], []]
    with book.run("support", Limits(max_steps=500)) as run:
        for turn in range(turns):
            line = lines[turn % 2]
            line.append({"role": "user", "content": f"question {turn}"})
            messages = [{"role": "system", "content": f"It is {turn} o'clock"}, *line]
            sent.append({"system": "Be kind.", "tools": TOOLS, "messages": messages})
            with run.model_call(MODEL, sent[-1]) as call:
                call.record(f"answer {turn}", Usage(input=1, output=1))
    return run.id, sent


def expanded(requests):
    whole = {}
    for request in requests:
        fields = whole[request["version"]] = {}
        for name, part in request["fields"].items():
            if "items" not in part:
                fields[name] = part["value"] if "value" in part else whole[part["same_as"]][name]
                continue
            fields[name] = []
            for item in part["items"]:
                if "value" in item:
                    fields[name].append(item["value"])
                else:
                    fields[name] += whole[item["same_as"]][name][item["start"] : item["stop"]]
    return list(whole.values())


def test_json_holds_every_request_and_grows_in_step_with_the_conversation(book, cli):
    (short, _), (long, sent) = converse(book, 20), converse(book, 60)

    shown = cli("show", long, "--json")
    assert expanded(shown.json["requests"]) == sent
    assert [each["value"] for each in shown.json["content"]] == [f"answer {n}" for n in range(60)]
    assert len(shown.out) < 3.1 * len(cli("show", short, "--json").out)
    assert cli("show", long, "--call", "7", "--json").json["request"]["value"] == sent[6]


def test_a_person_reads_a_request_and_the_one_that_was_refused(book, cli):
    with suppress(Halted), book.run("support", Limits(max_model_calls=1)) as run:
        with run.model_call(MODEL, {"messages": [SYSTEM], "tools": TOOLS}) as call:
            call.record("hello", Usage(input=1, output=1))
        ask(run, [SYSTEM, {"role": "user", "content": "one too many"}])

    first = cli("show", "last", "--call", "1").words
    assert r"role: system content: | Be kind. | Never \x1b[2J refund." in first
    assert first.count("Finds an order.") == 30 and first.endswith("Reply hello")
    assert "content: one too many" in cli("show", "last", "--refused").words
    wrong = cli("show", "last", "--call", "2")
    assert wrong.code == 2 and "has no model call 2; give a number from 1 to 1" in wrong.err
