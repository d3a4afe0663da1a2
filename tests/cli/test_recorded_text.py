"""Recorded text stays text in every output."""

import csv
import json
from pathlib import Path

from ledger import Budget, Limits, Usage
from tests.cli.operating import ago, refunder
from tests.cli.parsed_page import Page
from tests.cli.scenes import crash, one_store, play, use

MARKUP = "\"'></title></svg><script>x</script><img src=x onerror=x>[red]{{7*7}}"
CONTROLS = "\x1b[2J\x1b]0;x\x07\x9b\r\n\u202e\u2066"
PLANTED = f"=PLANTED(){CONTROLS}{MARKUP}"


def plant(book, cli):
    def repeat(run):
        while True:
            with run.step():
                with run.model_call(PLANTED, PLANTED, max_output_tokens=1) as call:
                    call.record(PLANTED, Usage(input=900, output=1))
                use(run, PLANTED, {PLANTED: PLANTED}, PLANTED)

    key = PLANTED.replace("=", "")  # in `per`, the first = ends the key
    per = f"tag:{key}={PLANTED}"
    book.set_budget(Budget("each", max_runs=9, window="1h", per=per), by=PLANTED)
    tags = {PLANTED: PLANTED, key: PLANTED}
    labels = {"name": PLANTED, "tags": tags, "user": PLANTED, "route": PLANTED}
    halted = play(book, repeat, Limits(tools={PLANTED: {"max_calls": 9}}), **labels)
    erased = play(book, crash, name=PLANTED)
    driver = refunder(book, note=PLANTED)
    rejected, waiting = (driver.run(PLANTED, PLANTED).run_id for _ in range(2))
    call = {"id": "1", "function": {"name": PLANTED, "arguments": PLANTED}}
    chat = [
        {"role": "user", "content": PLANTED},
        {"role": "assistant", "content": PLANTED, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": PLANTED},
    ]
    Path("chat.json").write_text(json.dumps(chat))
    signed = "--by", PLANTED
    results = [
        cli("reject", rejected, *signed, "--note", PLANTED),
        cli("review", halted, *signed, "--note", PLANTED),
        cli("hold", halted, *signed, "--reason", PLANTED),
        cli("erase", erased, "--yes", *signed, "--reason", PLANTED),
        cli("breaker", "set", "--max-average-steps", "9", *signed),
        cli("breaker", "open", *signed, "--note", PLANTED),
        cli("import", "chat.json"),
    ]
    for result in results:
        assert_plain(result)
    runs = [run["id"] for run in cli("runs", "--json").json]
    assert len(runs) == 5 and waiting in runs
    return runs


def assert_plain(result):
    assert result.code == 0, result
    assert (result.out + result.err).replace("\n", "").isprintable(), result


@one_store
def test_markup_controls_and_formulas_stay_text_in_every_output(book, clock, cli):
    ago(clock, minutes=1)
    runs = plant(book, cli)
    commands = [
        *([name] for name in ("runs", "stats", "tools", "top", "audit", "approvals", "advise")),
        *(["cost", "--by", by] for by in ("name", "model", "user", "route", f"tag:{PLANTED}")),
        *([name, run] for name in ("show", "why", "events", "tools") for run in runs),
        ["search", "planted"],
        ["limits"],
        ["budget", "list"],
        ["breaker", "status"],
        ["hold", "--list"],
        ["erase", "--older-than", "1s"],
        ["recover"],
        ["export", "--content", "--out", "bundle"],
        ["verify", "--bundle", "bundle"],
        ["whatif", "--set", "max_steps=1"],
        ["compare", f"name:{PLANTED}", f"route:{PLANTED}"],
        ["sql", "SELECT name, user_id, route FROM runs"],
    ]
    tables = [cli("report", "--csv").out]
    assert_plain(cli("report", "--json"))
    for command in commands:
        assert_plain(cli(*command))
        offered = cli(*command, "--help").out
        if "--json" in offered:
            assert_plain(cli(*command, "--json"))
        if "--csv" in offered:
            assert_plain(result := cli(*command, "--csv"))
            tables.append(result.out)
    cells = [cell for table in tables for row in csv.reader(table.splitlines()) for cell in row]
    assert sum(cell.startswith("'=PLANTED()") for cell in cells) > 10
    assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "@"))]

    pages = [["report", "--out"], ["report", "--name", PLANTED, "--out"]]
    for command in *pages, *(["show", run, "--html"] for run in runs):
        assert_plain(cli(*command, "page.html"))
        page = Page("page.html")
        page.assert_inert()
        assert page.source.replace("\n", "").isprintable()
        assert MARKUP in page.words and r"\x1b[2J" in page.words and r"\u202e" in page.words
