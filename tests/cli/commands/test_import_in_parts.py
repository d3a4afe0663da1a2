"""One run that reaches the ledger in several files or several imports is billed once."""

from itertools import permutations
from pathlib import Path

import pytest

from tests.cli.transcripts import chat, save, transcript
from tests.ledger.importers.spans import chat_span, export, span

SESSION = "7c9e6679-7425-40de-944b-e07fc1f90ae7"
TOTAL = {"gen_ai.operation.name": "invoke_agent", "gen_ai.usage.input_tokens": 200}
PARTS = [
    export(chat_span("2", 2, 3, parent="1"), chat_span("4", 6, 7, parent="0")),
    export(chat_span("1", 1, 4, parent="0")),
    export(span("0", 0, 9, TOTAL)),
]


def figures(cli, *names):
    return sorted(tuple(run[name] for name in names) for run in cli("runs", "--json").json)


def changes(cli, *paths):
    return [run["change"] for run in cli("import", *paths, "--json").json["runs"]]


def test_the_files_of_a_trace_are_read_together(cli):
    tool = export(span("5", 5, 5, {"gen_ai.tool.name": "find"}))
    paths = [save(f"logs/{number}.json", [part]) for number, part in enumerate([*PARTS, tool])]
    result = cli("import", "logs", "--json").json
    assert (result["files"], result["new"], result["warnings"]) == (4, 1, [])
    assert [changes(cli, path) for path in paths] == [["unchanged"]] * 3 + [[]]
    assert figures(cli, "steps", "tool_calls", "input_tokens") == [(2, 1, 200)]


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_a_trace_that_is_imported_a_part_at_a_time_is_one_run(haltledger, order):
    for number in order:
        assert haltledger("import", save(f"logs/{number}.json", [PARTS[number]])).code == 0
    assert figures(haltledger, "input_tokens") == [(200,)]
    haltledger("import", "logs")
    assert changes(haltledger, "logs") == ["unchanged"]
    assert figures(haltledger, "input_tokens") == [(200,)]
    assert haltledger("audit").code == 0


def test_a_bad_part_of_a_trace_is_named_and_the_others_go_ahead(haltledger):
    save("logs/a.json", [PARTS[0]])
    save("logs/b.json", [export(chat_span("9", 8, 9, {"gen_ai.usage.input_tokens": -1}))])
    result = haltledger("import", "logs", "--json").json
    assert ([error["path"] for error in result["errors"]], result["new"]) == (["logs/b.json"], 1)


def test_a_call_that_the_ledger_has_as_two_steps_is_billed_once_again(cli):
    outer, inner = chat_span("1", 1, 9), chat_span("2", 2, 8)
    cli("import", save("t.jsonl", [export(outer, inner)]))
    assert figures(cli, "input_tokens") == [(200,)]
    save("t.jsonl", [export(outer), export(inner, library="b")])
    assert changes(cli, "t.jsonl") + changes(cli, "t.jsonl") == ["corrected", "unchanged"]
    assert figures(cli, "input_tokens") == [(100,)]


def test_a_mended_line_adds_its_call_to_the_same_run(haltledger):
    lines = Path(save("whole.jsonl", transcript(3))).read_text().splitlines(keepends=True)
    Path("torn.jsonl").write_text("".join([*lines[:3], lines[3][:50] + "\n", *lines[4:]]))
    seen = [changes(haltledger, f"{name}.jsonl")[0] for name in ("torn", "whole") * 2]
    assert seen == ["new", "grown", "unchanged", "unchanged"]
    assert figures(haltledger, "steps", "input_tokens") == [(3, 300)]
    assert haltledger("show", "last", "--json").json["import_warnings"] == []


def test_a_session_and_its_conversion_are_billed_once(cli):
    save("logs/session.jsonl", transcript(2, session=SESSION))
    step = {"source": "agent", "metrics": {"prompt_tokens": 100, "completion_tokens": 10}}
    trajectory = {"schema_version": "ATIF-v1.7", "session_id": SESSION, "steps": [step] * 3}
    cli("import", "logs", save("trajectory.json", [trajectory]))
    assert figures(cli, "steps", "input_tokens") == [(2, 200), (3, 100)]


def test_a_sub_agent_whose_file_is_left_out_is_warned_of(haltledger):
    *lines, result = transcript(1)
    save("logs/main.jsonl", [*lines, result | {"toolUseResult": {"agentId": "a1"}}])
    assert "1 of its sub-agents' files were not" in haltledger("import", "logs").words
    save("logs/agent.jsonl", (line | {"agentId": "a1"} for line in transcript(1)))
    assert "Warning" not in haltledger("import", "logs").words


def test_the_providers_web_searches_are_billed(haltledger):
    def cost(searches):
        used = {"web_search_requests": searches}
        path = save("s.jsonl", transcript(1, model="claude-sonnet-4-5", server_tool_use=used))
        haltledger("--db", f"{searches}.db", "import", path)
        return haltledger("--db", f"{searches}.db", "runs", "--json").json[0]["cost_micros"]

    assert cost(3) - cost(0) == 30_000


def test_a_sub_agent_from_its_parents_copy_is_the_same_run_as_from_its_file(cli):
    def child(output):
        return [line | {"agentId": "a"} for line in transcript(2, session="c", output=output)]

    copies = [{"type": "progress", "data": {"agentId": "a", "message": one}} for one in child(1)]
    result = {"agentId": "a", "usage": {"input_tokens": 300, "output_tokens": 7}}
    *opening, ending = transcript(0, session="c")
    reply = {"type": "assistant", "message": {"id": "m", "content": "Done"}}
    lines = [*opening, reply, *copies, ending | {"toolUseResult": result}]
    save("parent.jsonl", [line | {"sessionId": "c"} for line in lines])
    assert "--sub-agents-from-parent" in str(cli("import", "parent.jsonl", "--json").json)
    assert changes(cli, "parent.jsonl", "--sub-agents-from-parent") == ["unchanged", "new"]
    assert figures(cli, "steps", "input_tokens", "output_tokens")[1] == (3, 500, 9)
    last = reply["message"] | {"model": "house", "usage": result["usage"]}
    save("child.jsonl", [*child(10), reply | {"agentId": "a", "message": last}])
    assert changes(cli, "child.jsonl") == ["corrected"]
    assert changes(cli, "parent.jsonl", "--sub-agents-from-parent") == ["unchanged"] * 2
    assert figures(cli, "steps", "input_tokens", "output_tokens")[1:] == [(3, 500, 27)]


@pytest.mark.parametrize("stated", [{}, {"gen_ai.usage.cost": "0.001"}])
def test_an_embedding_adds_its_cost_once(cli, stated):
    call = chat_span("3", 5, 6, {"gen_ai.request.model": "gpt-4o-mini", **stated})
    used = {"gen_ai.request.model": "text-embedding-3-small", "gen_ai.usage.input_tokens": 10**6}
    save("t.json", [export(span("1", 1, 4, used), span("2", 2, 3, used, parent="1"), call)])
    assert changes(cli, "t.json") + changes(cli, "t.json") == ["new", "unchanged"]
    assert figures(cli, "input_tokens", "cost_micros") == [(100, 21_000 if stated else 20_021)]


def test_a_whole_runs_usage_is_not_priced_as_one_long_prompt(cli):
    usage = {"prompt_tokens": 300_000, "completion_tokens": 0}
    save(
        "c.json", [{"model": "claude-sonnet-4-5", "usage": usage, "messages": chat("a", "b", "c")}]
    )
    cli("import", "c.json")
    assert figures(cli, "cost_micros") == [(900_000,)]


def test_a_trajectory_that_was_imported_as_a_message_list_gains_its_usage(cli):
    messages = chat("```bash\nls\n```", "Done")
    assert changes(cli, save("t.json", [{"messages": messages}])) == ["new"]
    for reply in messages[1::2]:
        reply["extra"] = {"response": {"usage": {"prompt_tokens": 50, "completion_tokens": 5}}}
    save("t.json", [{"messages": messages}])
    assert changes(cli, "t.json") + changes(cli, "t.json") == ["corrected", "unchanged"]
    assert figures(cli, "tool_calls", "input_tokens") == [(1, 100)]


def test_a_langfuse_trace_without_content_has_no_empty_replies(haltledger):
    start = {"traceId": "t", "type": "GENERATION", "usageDetails": {"input": 9, "output": 1}}
    rows = [start | {"id": str(n), "startTime": f"2026-01-01T00:00:0{n}Z"} for n in range(8)]
    haltledger("import", save("t.json", rows))
    said = haltledger("whatif", "--set", "loop_threshold=2").out
    assert "No new halt" in said
    assert "were inferred" in said


@pytest.mark.parametrize("model", ["gpt-4o-mini", "has-no-price"])
def test_a_repriced_step_keeps_the_cost_of_its_embedding(cli, model):
    call = chat_span("3", 5, 6, {"gen_ai.request.model": model})
    used = {"gen_ai.request.model": "text-embedding-3-small", "gen_ai.usage.input_tokens": 10**6}
    assert changes(cli, save("t.json", [export(span("1", 1, 4, used), call)])) == ["new"]
    for price in (1, 2):
        rates = "--model", model, "--input", str(price), "--output", "0"
        assert cli("reprice", *rates, "--by", "ann", "--note", "agreed", "--yes").code == 0
        assert changes(cli, "t.json") == ["unchanged"]
        assert figures(cli, "cost_micros") == [(20_000 + 100 * price,)]
    assert cli("audit").code == 0
