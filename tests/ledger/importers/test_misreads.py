"""Usage and tool calls that are recorded twice, in an odd place, or against a file's totals."""

import json

import pytest

from tests.cli.transcripts import transcript
from tests.ledger.importers.spans import chat_span, export, pairs, span

ASK = {"id": "c1", "function": {"name": "find", "arguments": '{"q": 1}'}}
USER = {"role": "user", "content": "Go"}
SAID = {"role": "assistant", "content": "Done"}
USAGE = {"prompt_tokens": 100, "completion_tokens": 10}


def tokens(run):
    return [(step.input_tokens, step.output_tokens) for step in run.steps]


def tools(run):
    found = (tool for step in run.steps for tool in step.tools)
    return [(t.name, t.arguments.value(), t.result and t.result.value()) for t in found]


@pytest.mark.parametrize(
    ("library", "start", "more", "calls"),
    [
        ("b", 2, {}, 1),
        ("b", 2, {"gen_ai.usage.output_tokens": 11}, 1),
        ("a", 2, {}, 2),
        ("b", 9, {}, 2),
        ("b", 2, {"gen_ai.usage.input_tokens": 101}, 2),
        ("b", 2, {"gen_ai.response.id": "other"}, 2),
        ("b", 2, {"gen_ai.request.model": "other"}, 2),
    ],
)
@pytest.mark.parametrize("trace", ["ab", "cd"])
def test_only_another_librarys_like_span_at_that_time_is_the_same_call(
    read, library, start, more, calls, trace
):
    first = export(chat_span("1", 1, 9, {"gen_ai.response.id": "r"}), library="a")
    second = export(chat_span("2", start, 9, more) | {"traceId": trace}, library=library)
    assert sum(len(run.steps) for run in read(first, second)) == calls


def test_an_outer_span_gives_the_cache_that_the_inner_one_left_out(read):
    whole = {"gen_ai.usage.input_tokens": 600, "gen_ai.usage.cache_read.input_tokens": 500}
    [run] = read(export(chat_span("1", 1, 9, whole), chat_span("2", 2, 8, parent="1")))
    assert (tokens(run), run.steps[0].cached_input_tokens, run.warnings) == ([(600, 10)], 500, [])


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        (
            {
                "anthropic.usage.compaction.input_tokens": 900,
                "anthropic.usage.compaction.output_tokens": 30,
            },
            (1000, 40),
        ),
        ({"gen_ai.usage.total_tokens": 150}, (100, 50)),
        ({"gen_ai.usage.total_tokens": 150, "gen_ai.usage.cache_read_input_tokens": 40}, (140, 10)),
        ({"gen_ai.usage.total_tokens": 110, "gen_ai.usage.reasoning_tokens": 4}, (100, 10)),
        (
            {"output.value": '{"usage": {"input_tokens": 100, "cache_read_input_tokens": 7}}'},
            (107, 10),
        ),
        ({"output.value": '{"usage": "of a word"}'}, (100, 10)),
        (
            {"ai.response.providerMetadata": '{"anthropic": {"cacheReadInputTokens": 7}}'},
            (107, 10),
        ),
    ],
)
def test_billed_tokens_are_found_beside_a_spans_two_counts(read, attributes, expected):
    assert tokens(read(export(chat_span("1", 1, 2, attributes)))[0]) == [expected]


def parts(**part):
    return json.dumps([{"parts": [{"id": "c1", **part}]}])


MESSAGES = [
    (
        {"gen_ai.output.messages": parts(type="tool_call", name="find", arguments={"q": 1})},
        {"gen_ai.input.messages": parts(type="tool_call_response", response="no")},
    ),
    (
        {
            f"llm.output_messages.0.message.tool_calls.0.tool_call.function.{key}": value
            for key, value in ASK["function"].items()
        },
        {"llm.input_messages.2.message.role": "tool", "llm.input_messages.2.message.content": "no"},
    ),
    (
        {f"gen_ai.completion.0.tool_calls.0.{k}": value for k, value in ASK["function"].items()},
        {"gen_ai.prompt.2.role": "tool", "gen_ai.prompt.2.content": "no"},
    ),
    (
        {"ai.response.toolCalls": '[{"toolCallId": "c1", "toolName": "find", "input": {"q": 1}}]'},
        {"ai.prompt.messages": parts(type="tool-result", output="no")},
    ),
]


@pytest.mark.parametrize(("reply", "prompt"), MESSAGES)
def test_a_tool_call_in_messages_counts_once_with_or_without_a_span(read, reply, prompt):
    calls = chat_span("1", 1, 2, reply), chat_span("2", 5, 6, prompt)
    assert tools(read(export(*calls))[0]) == [("find", {"q": 1}, "no")]
    own = span("3", 3, 4, {"gen_ai.tool.name": "server.find"})
    assert tools(read(export(*calls, own))[0]) == [("server.find", None, None)]


def test_tool_calls_and_usage_are_found_in_log_records(read):
    def log(span_id, name, fields):
        return {"traceId": "ab", "spanId": span_id, "eventName": name, "attributes": pairs(fields)}

    records = [
        log("1", "gen_ai.choice", {"message": json.dumps({"tool_calls": [ASK]})}),
        log("2", "gen_ai.tool.message", {"id": "c1", "content": "no"}),
        log("2", "gen_ai.client.inference.operation.details", {"gen_ai.usage.input_tokens": 7}),
    ]
    logs = {"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}
    [run] = read(logs, export(chat_span("1", 1, 2), span("2", 5, 6, {})))
    assert (tools(run), tokens(run)) == ([("find", {"q": 1}, "no")], [(100, 10), (7, None)])


def test_an_agents_total_stands_in_for_its_calls_or_shows_that_some_are_missing(read):
    facts = {"gen_ai.operation.name": "invoke_agent", "gen_ai.usage.input_tokens": 300}
    [alone] = read(export(span("0", 0, 9, facts)))
    [short] = read(export(span("0", 0, 9, facts), chat_span("1", 1, 2, parent="0")))
    assert (tokens(alone), tokens(short)) == ([(300, None)], [(100, 10)])
    assert "states 300 input tokens, but the calls in it add up to 100" in short.warnings[0]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [USER, SAID], "usage": USAGE},
        {"messages": [USER, SAID], "usage": [USAGE]},
        {"messages": [USER, SAID], "metadata": {"token_usage": USAGE}},
        {"messages": [USER], "response": {"choices": [{"message": SAID}], "usage": USAGE}},
        {"messages": [USER], "response": SAID | {"usage": USAGE}},
        [USER, SAID | {"extra": {"response": {"usage": USAGE}}}],
        [USER, SAID | {"usage": {"inputTokens": 100, "outputTokens": 10}}],
        [USER, SAID | {"prompt_eval_count": 100, "eval_count": 10}],
        [USER, *[SAID | {"id": "msg_" + "a" * 24, "usage": USAGE}] * 2],
    ],
)
def test_a_chats_usage_is_read_once_wherever_it_is_kept(read, record):
    [run] = read(record)
    assert (tokens(run), run.warnings) == ([(100, 10)], [])


@pytest.mark.parametrize(
    ("record", "expected", "warning"),
    [
        ({"messages": [USER, SAID] * 2, "usage": USAGE}, [(0, 0), (100, 10)], "last step bears"),
        ([USER, SAID | {"usage": {"read": 5}}], [(None, None)], "a form that is not read"),
        (
            {"messages": [USER, SAID | {"usage": USAGE}], "usage": {"prompt_tokens": 250}},
            [(100, 10)],
            "states 250 input tokens",
        ),
    ],
)
def test_a_chat_warns_of_usage_that_it_cannot_place(read, record, expected, warning):
    [run] = read(record)
    assert (tokens(run), warning in run.warnings[0]) == (expected, True)


def test_requests_that_repeat_their_history_are_one_run(read):
    response = {"choices": [{"message": SAID}], "usage": USAGE}
    [run] = read(*({"messages": [USER, *[SAID, USER] * n], "response": response} for n in range(3)))
    assert tokens(run) == [(100, 10)] * 3


@pytest.mark.parametrize(
    ("written", "expected", "warning"),
    [
        ([(100, 10), (200, 20)], [(100, 10), (200, 20)], ""),
        ([(100, 10), (150, 20, 50)], [(100, 10), (200, 20)], ""),
        ([(100, 10), (300, 30)], [(100, 10), (200, 20)], "running totals"),
        ([(100, 10), (100, 10), (200, 20)], [(100, 10), (0, 0), (200, 20)], "one reply"),
        ([(), ()], [(0, 0), (300, 30)], "last step bears"),
        ([(100, 10)], [(100, 10)], "states 300 input tokens, but its steps add up to 100"),
    ],
)
def test_a_trajectorys_totals_choose_the_reading_of_its_steps(read, written, expected, warning):
    names = "prompt_tokens", "completion_tokens", "cached_tokens"
    steps = [{"source": "agent", "metrics": dict(zip(names, n, strict=False))} for n in written]
    totals = {"total_prompt_tokens": 300, "total_completion_tokens": 30}
    [run] = read({"schema_version": "ATIF-v1.7", "steps": steps, "final_metrics": totals})
    assert (tokens(run), bool(run.warnings)) == (expected, bool(warning))
    assert warning in "".join(run.warnings)


def test_a_simulation_warns_when_its_messages_do_not_add_up_to_its_cost(read):
    messages = [USER, SAID | {"cost": 0.25}]
    simulation = {"id": "s", "task_id": 1, "termination_reason": "stop", "messages": messages}
    warned = [bool(read(simulation | {"agent_cost": cost})[0].warnings) for cost in (0.25, 0.5)]
    assert warned == [False, True]


@pytest.mark.parametrize(
    "totals",
    [
        {"usage": {"input_tokens": 200, "output_tokens": 90}},
        {"modelUsage": {"house": {"inputTokens": 200, "outputTokens": 90}}},
    ],
)
def test_a_streamed_session_takes_its_output_from_its_result(read, totals):
    [run] = read(*transcript(2, output=1), {"type": "result", **totals})
    assert tokens(run) == [(100, 1), (100, 89)]


@pytest.mark.parametrize("fragment", [7, None, {"a": 1}, {"type": "assistant"}])
def test_a_fragment_that_is_valid_json_costs_a_session_no_other_line(read, fragment):
    [run] = read(*transcript(2), fragment)
    assert (len(run.steps), "line 6 is damaged" in run.warnings[0]) == (2, True)
