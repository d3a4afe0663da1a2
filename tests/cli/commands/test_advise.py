import re
import runpy
import shlex
from pathlib import Path

from ledger import Usage
from ledger.config import load_config
from tests.cli.scenes import ask, loop, one_store, play

DOCS = Path(__file__).parents[3] / "docs"


def as_config(result):
    assert result.code == 0
    Path("haltledger.toml").write_text(result.out, encoding="ascii")
    return load_config()


@one_store
def test_each_number_follows_from_the_good_runs_and_is_tried(book, cli, clock):
    def work(run, steps=2):
        for _ in range(steps):
            ask(run)
            clock.advance(seconds=2)

    for _ in range(9):
        play(book, work)
    play(book, loop)
    assert as_config(cli("advise")).routes == {}
    assert "Too little history" in cli("advise").out
    play(book, lambda run: work(run, 6))

    result = cli("advise", "--latency", "9s", "--cost-multiple", "2.5")
    (facts,) = cli("advise", "--latency", "9s", "--cost-multiple", "2.5", "--json").json["routes"]

    assert facts["limits"] == {
        "max_steps": 4,
        "max_active_time": "9s",
        "max_cost": "0.0013",  # 2.5 x 400 micro-dollars, and a hold of 300
        "max_output_tokens_per_call": 256,
    }
    assert facts["whatif"]["reasons"] == {
        "limit_steps": {"halts": 1, "succeeded": 1, "without_outcome": 0}
    }
    assert "max_steps = 4 # 9s / 2s, the median step" in result.words
    route = as_config(result).routes["agent"]
    assert route.model_dump(mode="json", exclude_unset=True) == {
        **facts["limits"],
        "why": "From the 10 of 11 runs that succeeded.",
    }


@one_store
def test_the_median_is_the_one_that_stats_shows(book, cli):
    for tokens in range(1, 11):
        play(book, lambda run, tokens=tokens: ask(run, usage=Usage(input=tokens, output=0)))

    assert cli("stats", "--json").json["percentiles"]["cost_micros"]["p50"] == 5
    assert "the median run ($0.000005)" in cli("advise").words


@one_store
def test_what_cannot_be_known_is_left_out(book, cli):
    for _ in range(10):
        play(book, lambda run: ask(run, "mystery", usage=None))

    (facts,) = cli("advise", "--latency", "30s", "--json").json["routes"]

    assert facts["limits"] == {"max_steps": 2, "max_active_time": "30s"}
    assert "too few steps have a measured time" in facts["reasons"]["max_steps"]
    assert list(facts["left_out"]) == ["max_cost", "max_output_tokens_per_call"]


@one_store
def test_a_parents_limits_leave_room_for_its_sub_runs(book, cli):
    def write_at_length(run):
        with run.model_call("house", "", input_tokens=0, max_output_tokens=900) as call:
            call.record("essay", Usage(input=0, output=500))

    for _ in range(10):
        play(book, lambda run: play(book, write_at_length, name="writer", parent=run))

    (facts,) = cli("advise", "--name", "agent", "--json").json["routes"]
    capped = cli("whatif", "--name=agent", "--set=max_output_tokens_per_call=499", "--json")

    assert facts["limits"]["max_output_tokens_per_call"] == 1024
    assert facts["limits"]["max_cost"] == "0.024"  # 3 x 5,000 micro-dollars, and a hold of 9,000
    assert (facts["whatif"]["same"], capped.json["totals"]["unknown"]) == (10, 10)


@one_store
def test_any_name_survives_and_every_route_stays_usable(book, cli):
    names = ['a"]\n[limits]\nmax_steps=1', "a." * 40, "\x1b[2J\\ \u202e\U0001f600\x7f", "a.b", "#"]
    for name in names:
        play(book, route=name)
        play(book, name=name + "!")

    config = as_config(cli("advise"))

    assert sorted(config.routes) == sorted(names)
    assert not config.limits.model_fields_set


@one_store
def test_a_wrong_target_names_its_fix(cli):
    for flag, value in ("--latency", "0"), ("--latency", "soon"), ("--cost-multiple", "nan"):
        assert "such as 3" in cli("advise", flag, value).err


def test_the_guides_show_what_the_commands_print(haltledger, monkeypatch):
    runpy.run_path(str(DOCS / "examples" / "incident.py"))
    monkeypatch.setenv("HALTLEDGER_DB", "runs.db")
    pages = (DOCS / "investigate.md").read_text().partition("## Replay a run")[0]
    shown = re.findall(r"^\$ haltledger (.*)\n((?:(?![$`]).*\n)*)", pages, re.MULTILINE)

    def steady(text):
        """Without the ids and times, which differ from one day to the next."""
        return " ".join(re.sub(r"\b[0-9a-z]{18}\b|[\d-]{10} [\d:]{5,8}", "*", text).split())

    assert len(shown) > 5
    assert "support" in haltledger("top").out
    for command, output in shown:
        if not command.startswith("top"):  # whose rates depend on the wall clock
            printed = steady(haltledger(*shlex.split(command)).out)
            assert [part for part in output.split("...\n") if steady(part) not in printed] == []
