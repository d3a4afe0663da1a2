"""A sealed ledger with a row in every table, and random changes to it or to its bundle."""

import json
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path

from openai import OpenAI

from ledger import Breaker, Budget, Halted, Ledger, Limits, Usage
from ledger.context import context_of
from ledger.log.outbox import subscribe
from ledger.log.schema import SCHEMA, column_names
from ledger.log.schema_parts import Table
from tests.cli.operating import refunder
from tests.cli.scenes import abandon, ask, loop, play, use
from tests.conftest import PRICES
from tests.support.clock import Clock
from tests.support.provider import chat_reply, serving
from tests.support.raw_sql import connect

TABLES = [part.name for part in SCHEMA if isinstance(part, Table)]
KINDS = "edit", "delete", "insert"


def write_runs(db):
    """Returns the id of each run, by what is special about it."""
    clock, runs = Clock(datetime(2025, 3, 3, tzinfo=UTC)), {}
    with Ledger(db, prices=PRICES, clock=clock) as book, serving() as provider:
        subscribe(context_of(book).store, "pager", ["run.halted", "approval.requested"])
        book.set_budget(Budget("each", max_cost=1, window="1d", per="user"), by="dana")
        book.set_breaker(Breaker(max_average_steps=50), by="dana")
        client = book.wrap(OpenAI(base_url=provider.url, api_key="fake"))

        def chat(run):
            provider.answers(
                chat_reply(tools=[("c1", "find", {"order": 7})], usage=(100, 30)), chat_reply()
            )
            messages = [{"role": "system", "content": "Be brief."}]
            for text in "Where is order 7?", "Ask u-2.":
                messages.append({"role": "user", "content": text})
                client.chat.completions.create(model="house", messages=messages, max_tokens=20)
            runs["sub"] = play(book, name="helper", parent=run.id)

        def overrun(run):
            ask(run, usage=Usage(input=400, output=10))
            with suppress(Halted):
                use(run), use(run)

        runs["chat"] = play(book, chat, name="chat", user="u-1", tags={"for": "u-1"})
        runs["held"] = play(book, loop, Limits(max_cost="0.0005"), user="u-2")
        runs["erased"] = play(book, overrun, Limits(max_tool_calls=1), user="u-3")
        with book.run("turn", Limits(max_tool_calls=1, enforce=False), key="chat-17") as run:
            use(run), use(run)
        runs["keyed"] = run.id
        clock.advance(days=5)
        runs["expired"] = refunder(book).run("refund", "go", Limits(approval_ttl="1h")).run_id
        runs["killed"] = abandon(book, db)
    with Ledger(db, prices=PRICES, clock=clock, content=False) as book:
        runs["bare"] = play(book, user="u-1")
    with connect(db) as database:  # as `serve` notes a message that it sent
        database.execute("INSERT INTO webhook_groups VALUES ('pager', 'run.halted breaker', 1)")
    return runs


def change_table(dice, db, table, kind):
    """Make one change, as the database's owner could. Returns what it was."""
    columns = column_names(table)
    where = " AND ".join(f"{name} IS ?" for name in columns)
    with connect(db) as database:
        for (trigger,) in list(
            database.execute("SELECT name FROM sqlite_master WHERE type = 'trigger'")
        ):
            database.execute(f"DROP TRIGGER {trigger}")
        rows = list(database.execute(f"SELECT {', '.join(columns)} FROM {table}"))
        assert rows, f"write_runs leaves no row in {table}"
        new = []
        while not database.total_changes:
            row, place = dice.choice(rows), dice.randrange(len(columns))
            # A row with two unique columns can only be inserted once both have changed.
            new = new if new and kind == "insert" and table == "run_keys" else list(row)
            new[place] = another(dice, row[place], [other[place] for other in rows])
            sql, values = {
                "edit": (
                    f"UPDATE {table} SET {columns[place]} = ? WHERE {where}",
                    [new[place], *row],
                ),
                "delete": (f"DELETE FROM {table} WHERE {where}", row),
                "insert": (f"INSERT INTO {table} VALUES ({', '.join('?' * len(new))})", new),
            }[kind]
            with suppress(database.IntegrityError):
                database.execute(sql, values)
    return {"row": row, "column": columns[place], "value": new[place]}


def change_bundle(dice, path, kind):
    """Change one line or field. Returns what it was."""
    lines = [json.loads(line) for line in Path(path).read_text().splitlines()]
    wanted = dice.choice(sorted({line["kind"] for line in lines}))
    alike = [line for line in lines if line["kind"] == wanted]
    line = dice.choice(alike)
    said = json.dumps(line)[:200]
    if kind == "delete":
        lines.remove(line)
    elif kind == "insert":
        lines.insert(dice.randrange(len(lines)), line)
    else:
        holder, key = line, dice.choice(sorted(line))
        others = [other.get(key) for other in alike]
        while isinstance(inner := holder[key], dict | list) and inner and dice.random() < 0.8:
            holder, others = inner, []
            key = dice.choice(sorted(inner) if isinstance(inner, dict) else range(len(inner)))
        holder[key] = another(dice, holder[key], others, strange=(None, "x", 7, []))
        said = f"{key} = {holder[key]!r:.80} in {said}"
    # The checksum proves nothing, so a forger who computes it again must be found too.
    if dice.random() < 0.7 and "checksum" in lines[-1]:
        dumped = (json.dumps(each, sort_keys=True, separators=(",", ":")) for each in lines[:-1])
        lines[-1]["checksum"] = sha256("".join(dumped).encode()).hexdigest()
    Path(path).write_text("".join(json.dumps(each) + "\n" for each in lines))
    return said


def another(dice, value, others, strange=(None, "x", 7, 0.5, b"\xff")):
    """Mostly a value that looks right: a near one, or another row's."""
    near = []
    if isinstance(value, bool):
        near = [not value]
    elif isinstance(value, int):
        near = [value + 1, value - 1, value + 10**13]
    elif isinstance(value, str | bytes) and value:
        at, one = dice.randrange(len(value)), "1" if isinstance(value, str) else b"1"
        near = [value[:at] + one + value[at + 1 :], value[:at]]
    choices = [[each for each in group if each != value] for group in (near, near, others, strange)]
    return dice.choice(dice.choice([group for group in choices if group]))
