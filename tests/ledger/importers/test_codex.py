import pytest

from cli.main import main
from ledger.importers.detect import read_file
from tests.support.ledger_reader import rows

TURN, NEXT_TURN = (f"0199aaaa-0000-7000-8000-00000000000{n}" for n in (1, 2))


def rollout(*entries, minute=0):
    return [
        {"timestamp": f"2026-01-01T00:{minute:02}:{n:02}Z", "type": kind, "payload": payload}
        for n, (kind, payload) in enumerate(entries)
    ]


def meta(id_="a", **more):
    return "session_meta", {"id": id_, "cwd": "/src/shop", **more}


def turn(id_=None):
    return "turn_context", {"model": "gpt-5", "turn_id": id_}


def say(role, text):
    return "response_item", {"type": "message", "role": role, "content": [{"text": text}]}


def call(id_):
    item = {"type": "function_call", "name": "shell", "arguments": "{}", "call_id": id_}
    return "response_item", item


def output(id_, text="ok"):
    return "response_item", {"type": "function_call_output", "call_id": id_, "output": text}


def usage(tokens):
    return {"input_tokens": tokens, "output_tokens": tokens // 10}


def count(total, last):
    info = {"total_token_usage": usage(total), "last_token_usage": usage(last)}
    return "event_msg", {"type": "token_count", "info": info}


def record(id_, tokens):
    return "token_usage_record", {"response_id": id_, "usage": usage(tokens)}


OPENING = meta(), say("user", "<environment_context>…"), say("user", "Go"), turn()
ONE, TWO, DONE = count(100, 100), count(300, 200), say("assistant", "Done")
LAYOUTS = {
    "usage first": [ONE, call("c"), output("c"), turn(), ONE, TWO, DONE],
    "usage first, one lost": [call("c"), output("c"), turn(), TWO, DONE],
    "before the result": [call("c"), ONE, output("c"), turn(), ONE, DONE, TWO],
    "after the result": [call("c"), output("c"), ONE, DONE, TWO, TWO],
    "one lost": [call("c"), output("c"), DONE, TWO],
    "starts again": [call("c"), output("c"), ONE, count(0, 0), DONE, count(200, 200)],
    "both ways": [call("c"), record("r", 100), output("c"), ONE, DONE, record("s", 200), TWO],
}


@pytest.mark.parametrize("entries", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_the_same_calls(run_in, counts, entries):
    run = run_in(*rollout(*OPENING, *entries))
    assert counts(run) == [(100, 10, 1), (200, 20, 0)]
    assert (run.name, run.goal.value(), run.warnings) == ("codex/shop", "Go", [])
    assert run.steps[0].tools[0].result.value() == "ok"


def test_a_compaction_is_billed_if_it_has_a_record_and_else_warned_of(run_in, counts):
    start, end = (*OPENING, DONE, ONE), (("compacted", {"message": ""}), count(100, 0))
    run = run_in(*rollout(*start, record("r", 900), *end))
    assert (counts(run), run.warnings) == ([(100, 10, 0), (900, 90, 0)], [])
    run = run_in(*rollout(*start, *end))
    assert counts(run) == [(100, 10, 0)]
    assert "compaction" in run.warnings[0]


def test_an_interrupted_reply_keeps_its_tool_and_a_refusal_is_a_failure(run_in, counts):
    refused = output("c", "exec command rejected by user")
    run = run_in(*rollout(*OPENING, call("c"), refused, say("user", "No"), turn(), DONE, ONE))
    assert counts(run) == [(100, 10, 1)]
    assert run.steps[0].tools[0].failed
    assert "interrupted" in run.warnings[0]


@pytest.mark.parametrize("turns", [(None, None), (TURN, NEXT_TURN)])
@pytest.mark.parametrize("repeats", [True, False])
def test_a_fork_and_its_parent_are_billed_once(saved, tmp_path, capsys, turns, repeats):
    parent = meta(), turn(turns[0]), DONE, ONE
    fork = meta("b", forked_from_id="a"), *parent[: 4 * repeats], turn(turns[1]), DONE, TWO
    paths = saved(*rollout(*parent), name="a"), saved(*rollout(*fork, minute=5), name="b")
    db = str(tmp_path / "ledger.db")
    assert (main(["--db", db, "import", *map(str, paths)]), capsys.readouterr().err) == (0, "")
    assert sorted(rows(db, "SELECT input_tokens FROM runs")) == [(100,), (200,)]


def test_joined_files_are_separate_runs_and_a_repeated_file_is_one(saved, counts):
    first, second = (rollout(meta(id_), turn(), call("c"), ONE) for id_ in "ab")
    runs = read_file(saved(*first, *first, *second))
    assert [counts(run) for run in runs] == [[(100, 10, 1)]] * 2
    assert runs[0].steps[0].call_id != runs[1].steps[0].call_id


def test_the_oldest_rollouts_have_calls_and_no_usage(run_in, counts):
    header = {"id": "a", "timestamp": "2025-06-01T00:00:00Z", "instructions": None}
    items = [item for _, item in (say("user", "Go"), call("c"), output("c"), DONE)]
    run = run_in(header, {"record_type": "state"}, *items)
    assert (run.format, counts(run)) == ("codex", [(None, None, 1), (None, None, 0)])
    assert run_in({"session": header, "items": items}) == run
