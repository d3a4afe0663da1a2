"""An agent on the real SDK is stopped, and a second process proves why from the log alone."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import openai

from ledger import Halted, Ledger
from ledger.gate import run_start
from tests.ledger.providers.dialects import client_of
from tests.support import tau2
from tests.support.ledger_reader import rows
from tests.support.provider import chat_reply


def play(book, provider, steps):
    """An ordinary agent loop, whose model and tools answer as they did in the recording."""
    provider.requests.clear()
    provider.answers(
        *(
            chat_reply(
                step.text,
                [(tool.id, tool.name, tool.arguments) for tool in step.tools],
                step.usage and (step.usage.input, step.usage.output),
            )
            for step in steps
        )
    )
    client, messages = book.wrap(client_of(openai, provider.url)), []
    with suppress(Halted), book.run("tau2") as run:
        for step in steps:
            messages += [{"role": "user", "content": said} for said in step.heard]
            with suppress(Halted):  # even an agent that swallows the halt sends nothing more
                reply = client.chat.completions.create(model="house", messages=messages)
                messages.append(reply.choices[0].message)
                messages += [
                    {"role": "tool", "tool_call_id": tool.id, "content": tool.result}
                    for tool in step.tools
                ]
    return run.id


def command(db, *arguments):
    line = [sys.executable, "-m", "cli", "--db", db, *arguments]
    root = Path(__file__).parents[2]
    return subprocess.run(line, cwd=root, capture_output=True, text=True, check=True).stdout


def test_recorded_runs_halt_where_the_corpus_says(sqlite_db, provider, corpus, monkeypatch):
    monkeypatch.setattr(run_start, "RULES_VERSION", 1)  # which the corpus describes
    halting = [run for run in tau2.corpus_runs(corpus) if run[1]["under_default_limits"]]
    for steps, expected in halting:
        halt = expected["under_default_limits"]
        with Ledger(sqlite_db) as book:
            run_id = play(book, provider, steps[: halt["steps_run"] + 2])
        found = rows(sqlite_db, "SELECT reason, steps FROM runs WHERE id = ?", run_id)
        assert found == [(halt["reason"], halt["steps_run"])], expected["id"]
        assert len(provider.requests) == halt["steps_run"]
    assert json.loads(command(sqlite_db, "audit", "--json"))["confirmed"] == len(halting) > 0


def test_the_gate_halts_where_what_if_says_of_the_same_runs_imported(sqlite_db, provider, corpus):
    command(sqlite_db, "import", str(corpus / "runs" / "tau2"))
    defaults = "loop_threshold=3", "max_consecutive_tool_failures=3", "max_steps=50"
    tried = json.loads(command(sqlite_db, "whatif", "--set", *defaults, "--json"))["runs"]
    by_id = {run["source_id"]: run for run in tried}
    with Ledger(sqlite_db) as book:
        for steps, expected in tau2.corpus_runs(corpus):
            due = by_id[expected["id"]]
            run_id = play(book, provider, steps[: due["steps_run"] + 1])
            found = rows(sqlite_db, "SELECT reason, steps FROM runs WHERE id = ?", run_id)
            assert found == [(due["reason"], due["steps_run"])], expected["id"]


def test_a_second_process_proves_a_loop(sqlite_db, provider):
    same = tau2.Step([], None, None, [tau2.Tool("c", "find_order", {"id": "A1"}, "[]")])
    with Ledger(sqlite_db) as book:
        play(book, provider, [tau2.Step(["Where is my order?"], "Which one?", None), *[same] * 9])

    assert len(provider.requests) == 4
    why = command(sqlite_db, "why", "last")
    assert "loop_detected" in why and "find_order" in why
    assert json.loads(command(sqlite_db, "audit", "--json"))["confirmed"] == 1
