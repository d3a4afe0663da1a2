"""A program that uses most of Haltledger, through the public API and the command line only.

It must run on every release, so it imports nothing else of the project. As a script it fills the
ledger named by its argument, and leaves what each command answered in the current folder.
"""

import io
import json
import sys
from contextlib import redirect_stdout, suppress
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path

from cli.main import main
from ledger import (
    Breaker,
    Budget,
    Call,
    Complete,
    Driver,
    Halted,
    Ledger,
    Limits,
    Price,
    Usage,
    tool,
)

PRICES = {"house": Price(input="1", output="10")}
CHAT = [
    {"role": "user", "content": "Where is A1?"},
    {
        "role": "assistant",
        "tool_calls": [
            {"id": "t1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
        ],
    },
    {"role": "tool", "tool_call_id": "t1", "content": "shipped"},
    {"role": "assistant", "content": "It has shipped."},
]


@tool(effect="remote_mutation")
def refund(order: str) -> str:
    return f"refunded {order}"


def refunding_agent(turn):
    return Complete(turn.steps[0].result) if turn.steps else Call("refund", {"order": "A1"})


def ask(db, words):
    """The exit code and the JSON of a command. Lines of JSON become a list."""
    with redirect_stdout(io.StringIO()) as output:
        code = main(["--db", db, *words.split(), "--json"])
    assert code in (0, 1), words
    text = output.getvalue()
    try:
        return {"exit": code, "json": json.loads(text)}
    except ValueError:
        return {"exit": code, "json": list(map(json.loads, text.splitlines()))}


def step(run, query, fails=False):
    """A model call that costs 0.001010 dollars, and a tool."""
    with run.step():
        with run.model_call("house", {"q": query}, input_tokens=10, max_output_tokens=100) as call:
            call.record("searching", Usage(input=10, output=100))
        with run.tool_call("search", {"q": query}) as call:
            if fails:
                call.failed(ConnectionError("no route"))
            else:
                call.record("found")


def run_agents(db):
    """Return the ids of the runs, by name."""
    ids, ticks, start = {}, count(), datetime(2025, 1, 6, 9, tzinfo=UTC)

    def play(name, queries, limits=None, fails=False, **options):
        run = book.run(name, limits, **options)
        ids[name] = run.id
        with suppress(Halted), run:
            for query in queries:
                step(run, query, fails)

    with Ledger(db, prices=PRICES, clock=lambda: start + timedelta(seconds=next(ticks))) as book:
        book.set_budget(Budget("all", max_cost="5", window="1h"), by="ops")
        book.set_budget(Budget("each", max_cost="0.0025", window="1h", per="user"), by="ops")
        play("completed", "ab", Limits(tools={"search": {"max_calls": 5}}), tags={"team": "a"})
        play("erased", "a", user="u-1")
        play("loop", "aaaa", route="chat")
        play("failures", "abcd", fails=True)
        play("cost", "abc", Limits(max_cost="0.0015"))
        play("budget", "abc", user="u-2")
        with suppress(Halted), book.run("parent", Limits(max_cost="0.0025")) as parent:
            ids["parent"] = parent.id
            play("child", "abc", parent=parent)
        for name in "waiting", "approved", "rejected", "cancelled":
            ids[name] = Driver(book, refunding_agent, [refund]).run(name, "Refund A1").run_id
        book.set_breaker(Breaker(max_average_steps=1, min_runs=1), by="ops")
        play("long", "ab")
        play("breaker", "a")
    return ids


def fill(db):
    """Fill a new ledger. Return the runs' ids, and the answers of the commands that wrote."""
    ids = run_agents(db)
    Path("chat.json").write_text(json.dumps({"model": "house", "messages": CHAT}))
    commands = [
        "breaker close --by ops",
        "breaker open --by ops --note drill",
        "breaker remove --by ops",
        "breaker set --max-cost-per-hour 100 --by ops",
        "budget set spare --window 1d --max-runs 9 --by ops",
        "budget remove spare --by ops",
        "approve {approved} --by kim --note fine",
        "reject {rejected} --by kim",
        "cancel {cancelled} --by kim",
        "import chat.json",
        "review {loop} --by kim --note seen",
        "hold {cost} --by legal --reason case-7",
        "keygen key",
        "seal --key key --out first-checkpoint",
        "erase --user u-1 --yes --by dpo --reason request",
        "recover",
        "rebuild",
        "seal --key key --out checkpoint",
        "export --out bundle --checkpoint checkpoint --content",
    ]
    return ids, {words: ask(db, words.format(**ids)) for words in commands}


def read(db, ids):
    """The answers of reading commands, which hold whenever they are asked."""
    ended = [name for name in ids if name not in ("waiting", "approved")]
    commands = [
        "audit",
        "whatif --set max_steps=1",
        "whatif --set loop_threshold=2 --set max_cost=0.002",
        "whatif --set max_consecutive_tool_failures=5",
        "cost",
        "cost --by model",
        "tools",
        "hold --list",
        "verify --checkpoint first-checkpoint --key key.pub",
        "verify --checkpoint checkpoint --key key.pub",
        "verify --bundle bundle --key key.pub",
        *(f"{command} {{{name}}}" for command in ("why", "show") for name in ended),
    ]
    return {words: ask(db, words.format(**ids)) for words in commands}


def read_the_rest(db, ids):
    """The answers of the other reading commands, of which only the keys must last."""
    commands = [
        *("runs", "stats", "top", "advise", "approvals", "limits", "report", "sql"),
        *("budget list", "breaker status", "compare name:loop name:cost", "recover --dry-run"),
        *("why {waiting}", "show {waiting}", "events {child}", "erase {loop}"),
    ]
    return {words: ask(db, words.format(**ids)) for words in commands}


def play_all(db):
    ids, written = fill(db)
    return {"ids": ids, "lasting": read(db, ids), "others": written | read_the_rest(db, ids)}


if __name__ == "__main__":
    Path("answers.json").write_text(json.dumps(play_all(sys.argv[1])))
