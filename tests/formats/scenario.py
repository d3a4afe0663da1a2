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


def run_agents_of_format_2(db):
    """Keyed, amended, reopened and observed runs, with paid tools and a monthly budget."""
    ids, ticks, start = {}, count(), datetime(2025, 1, 3, 9, tzinfo=UTC)
    book = Ledger(
        db,
        prices=PRICES,
        tool_prices={"search": "0.0001"},
        clock=lambda: start + timedelta(seconds=next(ticks)),
    )

    @book.tool(needs_approval=True)
    def pay(cents: int) -> str:
        return f"paid {cents}"

    def play(name, queries, limits=None, **options):
        with suppress(Halted), book.run(name, limits, tags={"tenant": name}, **options) as run:
            ids[name] = run.id
            for query in queries:
                step(run, query)

    with book:
        plan = {"period": "month", "timezone": "Europe/Berlin", "per": "tag:tenant"}
        book.set_budget(Budget("plan", max_cost="0.005", warn_at=0.5, **plan), by="ops")
        book.override_budget("plan", "chat", max_cost="1", by="ops", note="upgraded")
        play("observed", "abc", Limits(max_steps=1, enforce=False))
        play("plan", "abcdef")
        for queries in "a", "bc":
            play("chat", queries, Limits(max_cost="0.0025", warn_at=0.8), key="chat-17")
        book.reopen(ids["chat"], Limits(max_cost="0.01"), by="ops", note="ticket 41")
        book.amend(ids["chat"], Limits(max_tool_calls=9), by="ops", note="ticket 42")
        with suppress(Halted), book.run("chat", key="chat-17"):
            pay(500)
        book.approve(ids["chat"], by="kim")
        with book.run("chat", key="chat-17") as run:
            assert book.run_approved(run, [pay])
        book.finish(ids["chat"])
    ask(db, "reprice --model house --input 2 --output 10 --name plan --by ops --note rate --yes")
    ask(db, "token create finance --role viewer")
    return ids


def fill(db, with_format_2=False):
    """Fill a new ledger. Return the runs' ids, and the answers of the commands that wrote."""
    ids = run_agents_of_format_2(db) if with_format_2 else {}
    ids |= run_agents(db)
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


def play_all(db, with_format_2=False):
    ids, written = fill(db, with_format_2)
    return {"ids": ids, "lasting": read(db, ids), "others": written | read_the_rest(db, ids)}


if __name__ == "__main__":
    answers = play_all(sys.argv[1], with_format_2=hasattr(Ledger, "reopen"))
    Path("answers.json").write_text(json.dumps(answers))
