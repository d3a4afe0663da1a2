import copy
import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ledger.importers.source_run import BadFile
from tests.support.json_places import places

REPLY_ID = "msg_01" + "aB" * 11


def at(second):
    return datetime(2026, 1, 1, 9, 0, second, tzinfo=UTC)


def line(kind, second, content, agent=None, **message):
    return {
        "type": kind,
        "sessionId": "s",
        "agentId": agent,
        "uuid": f"u{second}",
        "cwd": "C:\\code\\shop",
        "timestamp": f"2026-01-01T10:00:{second:02}+01:00",
        "message": {"content": content, **message},
    }


def reply(second, block, output):
    usage = {
        "input_tokens": 3,
        "cache_read_input_tokens": 100,
        "cache_creation_input_tokens": 20,
        "cache_creation": {"ephemeral_1h_input_tokens": 5},
        "output_tokens": output,
    }
    return line("assistant", second, [block], id=REPLY_ID, model="claude", usage=usage)


def span(id, parent, second, operation, code=0, **attributes):
    named = {"gen_ai." + key.replace("__", "."): value for key, value in attributes.items()}
    named["gen_ai.operation.name"] = operation
    return {
        "traceId": "AB",
        "spanId": id,
        "parentSpanId": parent,
        "startTimeUnixNano": str(int(at(second).timestamp()) * 10**9),
        "status": {"code": code},
        "attributes": [
            {"key": key, "value": {"intValue" if type(value) is int else "stringValue": str(value)}}
            for key, value in named.items()
        ],
    }


def export(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(spans)}]}]}


def call(id, arguments):
    return {"id": id, "function": {"name": "find", "arguments": arguments}}


TRANSCRIPT = [
    {"type": "summary"},
    line("user", 0, "Fix it"),
    reply(2, {"type": "text", "text": "Looking"}, 1),
    reply(3, {"type": "tool_use", "id": "t", "name": "Bash", "input": {"run": "ls"}}, 40),
    line("user", 5, [{"type": "tool_result", "tool_use_id": "t", "is_error": True}]),
    line("assistant", 6, "API error", model="<synthetic>"),
]
CHAT = [
    {"role": "user", "content": "Find it"},
    {"role": "assistant", "content": None, "tool_calls": [call("c", '{"q": 1}')]},
    {"role": "assistant", "content": None, "tool_calls": [call("c", "{broken")]},
    {"role": "tool", "tool_call_id": "c", "content": "found"},
]
TRAJECTORY = {
    "schema_version": "ATIF-v1.7",
    "session_id": "s",
    "agent": {"name": "coder", "model_name": "m"},
    "steps": [
        {"source": "user", "message": "Go"},
        {"source": "agent", "message": "Earlier", "is_copied_context": True},
        {
            "source": "agent",
            "timestamp": "2026-01-01T09:00:01",
            "tool_calls": [{"tool_call_id": id, "function_name": id} for id in "ab"],
            "observation": {"results": [{"content": "A"}, {"source_call_id": "a", "content": "B"}]},
            "metrics": {"prompt_tokens": 10, "cost_usd": 0.0029500000000000004},
        },
        {"source": "agent", "llm_call_count": 0, "tool_calls": [{"function_name": "c"}]},
        {"source": "agent", "metrics": {"cost_usd": 0}},
    ],
    "subagent_trajectories": [{"trajectory_id": "child", "steps": [{"source": "agent"}]}],
}
SIMULATION = {
    "id": "one",
    "task_id": "7",
    "termination_reason": "max_steps",
    "reward_info": {"reward": 0.0},
    "messages": [
        {"role": "assistant", "content": "Hi!", "cost": 0.0},
        {"role": "user", "content": "Help", "timestamp": "2026-01-01T09:00:01", "cost": 9},
        {
            "role": "assistant",
            "tool_calls": [{"id": "c", "name": "find", "arguments": {}}],
            "usage": {"prompt_tokens": 10, "completion_tokens": 2},
            "timestamp": "2026-01-01T09:00:04",
            "cost": 0.0000011,
        },
        {"role": "tool", "id": "c", "requestor": "user", "content": "not the agent's"},
        {"role": "tool", "id": "c", "content": "no", "error": True},
    ],
}
RESULTS = {"info": {"agent_info": {"llm": "m"}}, "simulations": [SIMULATION]}
SPANS = [
    span("0", "", 0, "invoke_agent", usage__input_tokens=999, agent__name="planner"),
    span("1", "0", 1, "chat", usage__input_tokens=10, request__model="m"),
    span("2", "1", 2, "chat", usage__prompt_tokens=10, request__model="m"),
    span("3", "2", 3, "execute_tool", "STATUS_CODE_ERROR", tool__name="ask"),
    span("4", "3", 4, "chat", usage__input_tokens=7, usage__cache_read__input_tokens=50),
    span("5", "4", 5, "chat"),
    span("6", "0", 6, "embeddings", usage__input_tokens=999),
    span("7", "0", 7, "chat", 2),
]
SAMPLES = [TRANSCRIPT, CHAT, [TRAJECTORY], [RESULTS], [export(*SPANS)]]


def test_a_reply_over_several_lines_is_one_call_even_if_the_lines_repeat(read):
    [run] = read(*TRANSCRIPT)
    [step] = run.steps
    [tool] = step.tools
    assert (run.name, run.goal.value(), step.call_id) == ("claude-code/shop", "Fix it", REPLY_ID)
    assert (step.input_tokens, step.output_tokens, step.long_cache_write_tokens) == (123, 40, 5)
    assert (step.started_at, step.finished_at, tool.finished_at) == (at(0), at(3), at(5))
    assert step.reply.value() == [{"type": "text", "text": "Looking"}]
    assert tool.failed
    assert read(*TRANSCRIPT, *TRANSCRIPT) == [run]


def test_a_sub_agent_has_its_own_identity_and_a_made_up_reply_id_is_not_trusted(read):
    [child] = read(line("user", 0, "Fix it", agent="a"), line("assistant", 1, "Yes", id="msg_1"))
    [parent] = read(*TRANSCRIPT)
    assert child.source_id == parent.source_id
    assert child.identity != parent.identity
    assert child.steps[0].call_id is None


@pytest.mark.parametrize(
    ("early", "late"),
    [
        (TRANSCRIPT[:3], TRANSCRIPT),
        (CHAT[:2], [{"messages": CHAT}]),
        ([{**TRAJECTORY, "steps": TRAJECTORY["steps"][:3]}], [[TRAJECTORY]]),
        ([SIMULATION], [RESULTS]),
        ([export(SPANS[2])], [export(*SPANS)]),
    ],
)
def test_identity_survives_growth_and_saving_again(read, early, late):
    resaved = json.loads(json.dumps(late, sort_keys=True))
    assert read(*early)[0].identity == read(*resaved)[0].identity


@pytest.mark.parametrize(
    ("records", "ids"),
    [
        ([CHAT], ["0"]),
        (CHAT, ["0"]),
        ([CHAT, CHAT], ["0", "1"]),
        ([{"messages": CHAT}, {"id": "x", "messages": CHAT}], ["0", "x"]),
        ([[{"task_id": 0, "trial": 0.0, "traj": CHAT}]], ["0/0"]),
    ],
)
def test_every_chat_container_pairs_a_result_with_the_latest_call_of_its_id(read, records, ids):
    runs = read(*records)
    assert [run.source_id for run in runs] == ids
    first, second = (step.tools[0] for step in runs[-1].steps)
    assert (first.arguments.value(), first.result) == ({"q": 1}, None)
    assert (second.arguments.value(), second.result.value()) == ("{broken", "found")


@pytest.mark.parametrize(
    "messages",
    [
        [
            {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}},
            {"role": "function", "name": "f", "content": "ok"},
        ],
        [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f"}]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": "ok"}],
            },
        ],
        [
            {"type": "reasoning"},
            {"type": "code_interpreter_call"},
            {"type": "message", "role": "assistant", "content": "Looking"},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "ok"},
        ],
    ],
)
def test_other_ways_to_write_a_tool_call_are_counted(read, messages):
    [step] = read([CHAT[0], *messages])[0].steps
    assert [(tool.name, tool.result.value()) for tool in step.tools] == [("f", "ok")]


def test_a_trajectory_counts_only_steps_that_called_a_model(read):
    run, child = read(TRAJECTORY)
    assert [step.cost_micros for step in run.steps] == [2950, None]
    assert run.steps[0].finished_at == at(1)
    results = [(tool.name, tool.result and tool.result.value()) for tool in run.steps[0].tools]
    assert results == [("a", "B"), ("b", "A"), ("c", None)]
    assert (child.source_id, len(child.steps)) == ("child", 1)


def test_a_simulation_leaves_out_the_greeting_and_the_customer(read):
    [run] = read(RESULTS)
    [step] = run.steps
    assert (run.stop_reason, run.succeeded) == ("max_steps", False)
    assert (step.model, step.cost_micros, step.started_at) == ("m", 2, at(1))
    assert (step.tools[0].result.value(), step.tools[0].failed) == ("no", True)


def test_a_trace_counts_each_call_once_however_its_spans_nest_and_arrive(read):
    [run] = read(export(*SPANS[3:]), export(*SPANS[:5]))
    assert (run.name, run.source_id) == ("planner", "ab")
    assert [(step.started_at, step.input_tokens) for step in run.steps] == [
        (at(2), 10),
        (at(4), 57),
        (at(7), None),
    ]
    assert [(tool.name, tool.failed) for tool in run.steps[0].tools] == [("ask", True)]


def test_a_tools_content_is_also_found_in_span_events(read):
    events = [
        {"name": name, "attributes": [{"key": key, "value": {"stringValue": text}}]}
        for name, key, text in [
            ("gen_ai.tool.message", "content", '{"q": 1}'),
            ("gen_ai.choice", "message", "found"),
        ]
    ]
    [tool] = read(export(SPANS[2], {**SPANS[3], "events": events}))[0].steps[0].tools
    assert (tool.arguments.value(), tool.result.value()) == ({"q": 1}, "found")


def test_a_call_that_several_libraries_record_counts_once(read):
    spans = [
        span("1", "", 1, "chat", response__id=REPLY_ID),
        span("2", "", 2, "chat", response__id=REPLY_ID, usage__input_tokens=10),
        span("3", "", 3, "chat", response__id=REPLY_ID, usage__input_tokens=10),
        span("4", "", 4, "execute_tool", tool__name="ask"),
        span("5", "4", 4, "http"),
        span("6", "5", 4, "execute_tool", tool__name="ask"),
        span("7", "6", 5, "execute_tool", tool__name="find"),
        span("8", "7", 6, "chat", usage__input_tokens=7),
        span("9", "7", 7, "execute_tool", tool__name="ask"),
    ]
    [run] = read(export(*spans))
    assert [(step.input_tokens, [tool.name for tool in step.tools]) for step in run.steps] == [
        (10, ["ask", "find"]),
        (7, ["ask"]),
    ]


def test_a_placeholder_for_content_that_was_not_captured_is_no_result(read):
    empty = span("3", "", 3, "execute_tool", tool__call__arguments="{}", tool__call__result="{}")
    assert read(export(SPANS[2], empty))[0].steps[0].tools[0].result is None


def parts(step):
    return step.input_tokens, step.cached_input_tokens, step.cache_write_tokens, step.output_tokens


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"prompt_tokens_details": {"cached_tokens": 6, "cache_write_tokens": 3}}, (10, 6, 3, 2)),
        ({"cache_read_input_tokens": 6, "cache_creation_input_tokens": 3}, (10, 6, 3, 2)),
        ({"prompt_cache_hit_tokens": 6}, (10, 6, None, 2)),
        ({"total_tokens": 50}, (10, None, None, 40)),
    ],
)
def test_usage_is_read_in_the_words_of_each_compatible_server(read, more, expected):
    usage = {"prompt_tokens": 10, "completion_tokens": 2, **more}
    assert parts(read({"role": "assistant", "usage": usage})[0].steps[0]) == expected


@pytest.mark.parametrize("prompt_tokens", [123, 103, 3])
def test_a_trajectory_counts_the_cache_once_whatever_its_input_left_out(read, prompt_tokens):
    extra = reply(0, {}, 0)["message"]["usage"]
    metrics = {"prompt_tokens": prompt_tokens, "cached_tokens": 100, "extra": extra}
    [step] = read({**TRAJECTORY, "steps": [{"source": "agent", "metrics": metrics}]})[0].steps
    assert (*parts(step), step.long_cache_write_tokens) == (123, 100, 20, None, 5)


def test_a_trajectorys_step_starts_at_the_entry_before_it_unless_that_was_copied(read):
    entries = [("user", 0, True), ("agent", 5, False), ("user", 40, False), ("agent", 42, False)]
    steps = [
        {"source": source, "timestamp": at(second).isoformat(), "is_copied_context": is_copied}
        for source, second, is_copied in entries
    ]
    run, _ = read({**TRAJECTORY, "steps": steps})
    assert [step.started_at for step in run.steps] == [None, at(40)]


def test_usage_on_an_unknown_kind_of_transcript_line_is_named_rather_than_missed(read):
    [run] = read(*TRANSCRIPT, {**TRANSCRIPT[2], "type": "Assistant"})
    assert run.steps == read(*TRANSCRIPT)[0].steps
    assert run.warnings[-1].endswith(f"mend $.type on line {len(TRANSCRIPT) + 1}")


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        *(
            ({"usage": {"prompt_tokens": count}}, "usage.prompt_tokens")
            for count in (-1, 1.5, True, 10**13, "1.000", "²", [], float("nan"))
        ),
        *(({"timestamp": time}, "timestamp") for time in ("01/02/2026", "2026-01-02", 1e15)),
        ({"cost": -0.1}, "cost"),
        ({"tool_calls": {}}, "tool_calls"),
        ({"role": "robot"}, "role"),
    ],
)
def test_a_wrong_value_is_refused_with_its_place(read, fields, place):
    bad = {**SIMULATION, "messages": [CHAT[0], {"role": "assistant", **fields}]}
    with pytest.raises(BadFile) as caught:
        read(SIMULATION, *[bad] * 11)
    assert str(caught.value).startswith(f"$.messages[1].{place} should be")
    assert caught.value.line == 2
    [run] = read(SIMULATION, bad)
    assert run.warnings[-1].endswith(f"mend $.messages[1].{place} on line 2")


def test_a_tool_call_in_another_sdks_form_is_refused_rather_than_missed(read):
    with pytest.raises(BadFile, match="toolUse is not an OpenAI-style"):
        read([{"role": "assistant", "content": [{"toolUse": {}}]}])


ODD = [None, True, -1, 0, 2**70, 0.5, float("inf"), "", "\ud800", "9" * 30, "user", [], {}]
ODD += [[None], [[]], {"role": []}, {"a": 1}, "0001-01-01T00:00:00+23:00", "2"]


def test_a_damaged_log_is_refused_or_read_to_sound_values(read):
    @settings(max_examples=600)
    @given(
        st.sampled_from(SAMPLES),
        st.lists(st.tuples(st.integers(0, 999), st.sampled_from(ODD)), min_size=1, max_size=3),
    )
    def check(sample, changes):
        records = copy.deepcopy(sample)
        spots = list(places(records))
        for spot, value in changes:
            holder, key = spots[spot % len(spots)]
            holder[key] = value
        try:
            runs = read(*records)
        except BadFile:
            return
        for step in (step for run in runs for step in run.steps):
            for count in (step.input_tokens, step.output_tokens, step.cost_micros):
                assert count is None or (type(count) is int and 0 <= count < 2**63)
            assert step.finished_at is None or step.finished_at.tzinfo is UTC
            assert all(type(tool.name) is str and tool.arguments.exact for tool in step.tools)

    check()
