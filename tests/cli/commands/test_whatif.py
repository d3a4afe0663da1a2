import csv
import json
from pathlib import Path

import pytest

from ledger import Limits, Usage
from tests.cli.scenes import ask, execute, loop, one_store, play, rewrite
from tests.cli.transcripts import chat, save

DEFAULTS = ("max_steps=50", "max_consecutive_tool_failures=3", "loop_threshold=3")


def steps(count, model="house"):
    def body(run):
        for _ in range(count):
            ask(run, model)

    return body


def test_it_opens_with_the_answer_and_reads_only_the_log(book, db, cli):
    good, looping = play(book, steps(3)), play(book, loop, Limits(loop_threshold=6))
    short = play(book)
    execute(db, "DELETE FROM model_calls")

    text, facts = (
        cli("whatif", "--set", "max_steps=2"),
        cli("whatif", "--set=max_steps=2", "--json"),
    )

    assert text.out.splitlines()[:3] == [
        "With max_steps=2:",
        "2 of 3 runs would halt. 1 of them had succeeded.",
        "That saves 5 steps, 550 tokens and $0.001.",
    ]
    assert f"{good} steps 2 of 3 $0.000200 yes {looping} steps 2 of 6 $0.000800 no" in text.words
    assert [
        (run["id"], run["verdict"], run["cost_saved_micros"]) for run in facts.json["runs"]
    ] == [
        (good, "halts", 200),
        (looping, "halts", 800),
        (short, "same", 0),
    ]
    assert facts.json["totals"]["reasons"] == {
        "limit_steps": {"halts": 2, "succeeded": 1, "without_outcome": 0}
    }


@one_store
def test_totals_keep_unknown_apart_from_zero(book, cli):
    play(book, steps(3))
    play(book, steps(3, "mystery"), name="=unpriced")

    totals = cli("whatif", "--set", "max_steps=1", "--json").json["totals"]
    sheet = cli("whatif", "--set", "max_steps=1", "--name", "=unpriced", "--csv").out
    (row,) = csv.DictReader(sheet.splitlines())

    assert (totals["cost_saved_micros"], totals["known_cost_saved_micros"]) == (None, 400)
    assert (row["name"], row["tokens_saved"], row["cost_saved_micros"]) == ("'=unpriced", "220", "")
    assert "at least $0.0004 (unknown for 1 run)" in cli("whatif", "--set", "max_steps=1").words
    assert "1 2 2 0 4 440 >=$0.000400 3 0 0 0 0 0" in cli("whatif", "--set", "max_steps=1,3").words


@one_store
def test_a_sweep_gives_the_totals_of_each_value(book, cli):
    play(book, loop, Limits(loop_threshold=6, max_tool_calls=5))
    values = ["2", "5", "off"]

    sweep = cli("whatif", "--set", f"max_tool_calls={','.join(values)}", "--json").json["sweep"]

    singles = [cli("whatif", f"--set=max_tool_calls={v}", "--json").json["totals"] for v in values]
    assert sweep == [{"value": v, **totals} for v, totals in zip(values, singles, strict=True)]
    assert [(row["halts"], row["same"], row["unknown"]) for row in sweep] == [
        *((1, 0, 0), (0, 1, 0), (0, 0, 1))
    ]


@one_store
@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("tools.search.max_calls=1", "max_calls is 1 for tool search"),
        ("tools.search.loop_threshold=2", "loop_threshold is 2 for tool search"),
        ("loop_threshold=9", "its halt for loop_detected would not have come"),
        ("max_output_tokens_per_call=9", "a reply of 10 tokens would have been cut at 9"),
        ("max_output_tokens_per_call=10", "No new halt. 1 of 1 run would go the same."),
    ],
)
def test_it_says_why_one_run_changes(book, cli, setting, words):
    assert words in cli("whatif", play(book, loop), "--set", setting).words


@one_store
def test_it_says_what_to_add_and_what_a_timeout_may_cut(book, cli, clock):
    def uncapped_and_slow(run):
        with run.model_call("house", "hello") as call:
            clock.advance(seconds=5)
            call.record("hi", Usage(input=1, output=1))

    play(book, uncapped_and_slow)
    play(book, steps(1, "mystery"))

    words = cli("whatif", "--set", "max_cost=5").words

    assert "1 run would be refused only for want of an output cap" in words
    assert "1 run would be refused only because a model had no price" in words
    assert "1 run counted as the same, but" in cli("whatif", "--set", "max_active_time=4s").words


@one_store
def test_a_damaged_run_is_named_and_the_rest_are_tried(book, db, cli):
    damaged, whole = play(book, steps(3)), play(book, steps(3))
    rewrite(db, damaged, b'"completed"', b'"failed"', rehash=False)  # long after the halt

    result = cli("whatif", "--set", "max_steps=1", "--json")

    assert [run["id"] for run in result.json["runs"]] == [whole]
    assert (result.code, list(result.json["damaged"])) == (2, [damaged])
    assert f"{damaged}: its hash chain breaks" in result.err


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ([], "such as --set max_steps=20"),
        (["max_steps"], "give FIELD=VALUE"),
        (["max_step=3"], "did you mean 'max_steps'?"),
        (["max_steps=off"], "cannot be off"),
        (["max_cost=lots"], 'give dollars, such as "0.40"'),
        (["max_total_tokens=100,000"], "write 100,000 as 100000"),
        (["max_steps=1,2", "max_cost=1,2"], "sweep only one"),
        (["max_steps=1", "max_steps=2"], "--set max_steps=1,2"),
        (["tools.max_calls=1"], "name the tool"),
        (["tools.a.b.max_call=1"], "did you mean 'max_calls'?"),
        (["tools.a.ignore_keys=pid"], "sees only digests"),
    ],
)
def test_a_wrong_setting_names_its_fix(haltledger, settings, fix):
    result = haltledger("whatif", *(f"--set={setting}" for setting in settings))

    assert result.code == 2 and fix in result.err


@one_store
def test_an_import_says_what_its_source_left_out(cli):
    call = {"id": "c", "type": "function", "function": {"name": "find", "arguments": "{}"}}
    turn = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "none"},
    ]
    Path("chat.json").write_text(json.dumps([{"role": "user", "content": "go"}, *turn * 5]))
    cli("import", "chat.json")

    words = cli("whatif", "--set", *DEFAULTS).words

    assert "Nothing records whether they had succeeded. That saves 2 steps, an unknown" in words
    assert "came 3 times in a row; loop_threshold is 3" in words
    assert "a format that marks no failed tools" in words
    assert "does not record the cost of step 1" in cli("whatif", "--set", "max_cost=1").words
    assert cli("whatif", "--set", "max_cost=off", "--json").json["totals"]["same"] == 1


@one_store
def test_a_run_with_no_recorded_outcome_is_not_counted_as_a_failure(book, cli):
    cli("import", save("chat.json", [chat("a", "b", "c")]))
    play(book, loop)

    words = cli("whatif", "--set", "max_steps=2", "tools.search.max_calls=1").words

    assert "limit_steps 1 unknown limit_tool_calls 1 0" in words
    assert "limit_steps 2 >=0" in cli("whatif", "--set", "max_steps=2").words


@one_store
def test_a_limit_on_a_tool_that_no_run_called_is_pointed_out(book, cli):
    play(book, loop)

    assert "did you mean 'search'?" in cli("whatif", "--set=tools.serch.max_calls=1", "--json").err
    assert cli("whatif", "--set=tools.search.max_calls=9").err == ""


@one_store
def test_a_trace_without_content_says_that_it_cannot_show_a_loop(cli):
    spans = [
        {
            "traceId": "ab",
            "spanId": kind,
            "attributes": [{"key": "gen_ai.operation.name", "value": {"stringValue": kind}}],
        }
        for kind in ("chat", "execute_tool")
    ]
    cli("import", save("t.json", [{"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}]))

    for setting in "loop_threshold=3", "cycle_threshold=3", "tools.tool.loop_threshold=3":
        assert "a loop of those cannot be seen" in cli("whatif", "--set", setting).words
    assert cli("whatif", "--set", "max_steps=3", "--json").json["totals"]["notes"] == {}


@one_store
def test_imported_tau2_runs_halt_where_the_corpus_says(cli, corpus):
    files = json.loads((corpus / "expected.json").read_bytes())["runs"]
    expected = {r["id"]: r for f in files.values() if f["format"] == "tau2" for r in f["per_run"]}
    rewards = {
        simulation["id"]: simulation["reward_info"]["reward"]
        for path in (corpus / "runs" / "tau2").iterdir()
        for simulation in json.loads(path.read_bytes())["simulations"]
    }
    cli("import", str(corpus / "runs" / "tau2"))

    runs = cli("whatif", "--rules", "1", "--set", *DEFAULTS, "--json").json["runs"]

    assert {run["source_id"] for run in runs} == set(expected)
    for run in runs:
        entry = expected[run["source_id"]]
        halt = entry["under_default_limits"] or {}
        if halt and entry["input_tokens"] is None:
            halt["tokens_saved"] = None  # the corpus adds up no usage to 0
        assert run["verdict"] == ("halts" if halt else "same")
        assert {key: run[key] for key in halt} == halt
        assert run["succeeded"] == (rewards[run["source_id"]] == 1)
    by_tokens = cli("whatif", "--set", "max_total_tokens=50000").words
    assert "actual usage stood in" in by_tokens and "does not record the tokens" in by_tokens


@one_store
def test_the_documented_figures_for_each_version_of_the_rules(cli, corpus):
    def halted(runs, succeeded):
        verdicts = [run["verdict"] for run in runs if run["succeeded"] is succeeded]
        return f"{verdicts.count('halts')} of {len(verdicts)}"

    root = Path(__file__).parents[3]
    cli("import", str(corpus / "runs" / "tau2"))
    totals = cli("whatif", "--set", "loop_threshold=3", "--json").json["totals"]
    said = f"{totals['halts']} of 23 runs would halt. {totals['halts_succeeded']} of them had"
    assert said in (root / "README.md").read_text()

    cli("import", str(corpus / "runs" / "claude-code"))
    streaks = "loop_threshold=3", "max_consecutive_tool_failures=3"
    for rules in "12":
        runs = cli("whatif", "--rules", rules, "--set", *streaks, "--json").json["runs"]
        cells = [rules, *(halted(runs, succeeded) for succeeded in (True, False, None))]
        assert f"| {' | '.join(cells)} |" in (root / "docs" / "limits.md").read_text()
