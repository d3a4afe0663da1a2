import pytest

from ledger.gate.exit_status import command_failed
from ledger.importers.source_run import BadFile

AT = "2026-01-01T00:00:00Z"
HEADER = {"sessionId": "s", "projectHash": "p", "startTime": AT}
TOKENS = {"input": 100, "tool": 5, "output": 10, "thoughts": 7, "cached": 40, "total": 122}


def message(id_, kind, content="", **more):
    return {"id": id_, "timestamp": AT, "type": kind, "content": content, **more}


def reply(id_, *tools, tokens=TOKENS):
    return message(id_, "gemini", model="gemini-2.5-flash", tokens=tokens, toolCalls=list(tools))


def tool(id_, output="ok", status="success"):
    result = output and [{"functionResponse": {"id": id_, "response": {"output": output}}}]
    return {"id": id_, "name": "read_file", "args": {}, "status": status, "result": result}


GO, FIRST, SECOND = message("u", "user", "Go"), reply("1", tool("a")), reply("2", tool("b"))
MASKED = reply("1", tool("a", "[masked]"), tokens=None)
LAYOUTS = {
    "document": [HEADER | {"messages": [GO, FIRST, SECOND]}],
    "rewritten": [HEADER, GO, reply("1", tokens=None), reply("1", tool("a", None)), FIRST, SECOND],
    "rewound": [HEADER, GO, FIRST, {"$rewindTo": "1"}, SECOND],
    "summarised": [
        *(HEADER, GO, FIRST),
        {"$set": {"messages": [MASKED, message("x", "gemini", [{"text": "Got it."}])]}},
        SECOND,
    ],
    "with a notice": [
        *(HEADER, GO, reply("1"), message("i", "info")),
        *(reply("t", tool("a"), tokens=None), SECOND),
    ],
}


@pytest.mark.parametrize("records", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_the_same_run(run_in, counts, records):
    run = run_in(*records)
    assert (counts(run), run.warnings) == ([(105, 17, 1)] * 2, [])
    assert [step.tools[0].result.value() for step in run.steps] == ["ok", "ok"]
    assert run == run_in(*LAYOUTS["document"])


def test_a_failure_is_a_status_or_an_exit_code(run_in):
    exited = (
        "<untrusted_context>\nOutput: no\nExit Code: 2\nProcess Group PGID: 7\n</untrusted_context>"
    )
    run = run_in(HEADER, reply("1", tool("a", status="error"), tool("b", exited)))
    first, second = run.steps[0].tools
    assert (first.failed, second.failed) == (True, None)
    assert command_failed(second.result.value(), {})


def test_tokens_on_a_message_of_another_type_are_not_passed_over(run_in):
    with pytest.raises(BadFile, match="should be gemini"):
        run_in(HEADER, FIRST | {"type": "model"})


def test_tokens_that_contradict_their_total_are_warned_of(run_in):
    assert "total" in run_in(HEADER, reply("1", tokens=TOKENS | {"total": 500})).warnings[0]
