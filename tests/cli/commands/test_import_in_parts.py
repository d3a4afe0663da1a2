"""One run that reaches the ledger in several files or several imports is billed once."""

from itertools import permutations
from pathlib import Path

import pytest

from tests.cli.transcripts import save, transcript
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
