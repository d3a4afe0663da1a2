import re
import secrets
from pathlib import Path

import psycopg
import pytest
from openai import OpenAI

from ledger import Breaker, Budget, Halted, Ledger, Limits, Usage
from tests.cli.operating import refunder
from tests.conftest import PRICES
from tests.support.ledger_reader import findings, rows
from tests.support.provider import chat_reply
from tests.support.raw_sql import execute

PAGE = Path(__file__).parents[2] / "docs" / "operations.md"


@pytest.fixture
def as_agents(postgres_db):
    """The URL of a ledger, for the role that the page's SQL makes. Only the names differ."""
    Ledger(postgres_db).close()
    [(schema,)] = rows(postgres_db, "SELECT current_schema()")
    [sql] = re.findall(r"```sql\n(.*?)```", PAGE.read_text(), re.DOTALL)
    role, password = f"agents_{schema}", secrets.token_hex(8)
    sql = sql.replace("agents", role).replace("public", schema)
    execute(postgres_db, sql, f"ALTER ROLE {role} PASSWORD '{password}'")
    yield f"{postgres_db}&user={role}&password={password}"
    execute(postgres_db, f"DROP OWNED BY {role}", f"DROP ROLE {role}")


def test_the_documented_role_runs_agents_and_cannot_change_the_record(
    as_agents, provider, haltledger
):
    with Ledger(as_agents, prices=PRICES) as book:
        book.set_budget(Budget("each", max_cost="1", window="1h", per="user"))
        book.set_breaker(Breaker(max_cost_per_hour="100"))
        limits = Limits(max_tool_calls=1, max_output_tokens_per_call=10)
        with pytest.raises(Halted), book.run("gate", limits, user="u1", tags={"a": "b"}) as run:
            with book.run("sub", parent=run) as sub, sub.model_call("house", "hi") as call:
                call.record("hello", Usage(input=1, output=1))
            for _ in range(2):
                with run.tool_call("search", {}) as call:
                    call.record("found")
        driver = refunder(book)
        waiting = driver.run("driven", "Refund it").run_id
        book.approve(waiting, by="kim", note="fine")
        driver.resume(waiting)
        provider.answers(chat_reply(tools=[("t1", "search", {})]), chat_reply())
        client = book.wrap(OpenAI(base_url=provider.url, api_key="none"))
        with book.run("wrapped", limits, user="u1"):
            messages = [{"role": "user", "content": "hi"}]
            asked = client.chat.completions.create(model="house", messages=messages)
            result = {"role": "tool", "tool_call_id": "t1", "content": "found"}
            messages += [asked.choices[0].message, result]
            client.chat.completions.create(model="house", messages=messages)

    ended = rows(as_agents, "SELECT status, reason FROM runs ORDER BY id")
    assert ended == [("halted", "limit_tool_calls"), *[("completed", None)] * 3]
    used = "SELECT model_calls, tool_calls, cost_micros FROM runs WHERE name = 'wrapped'"
    assert rows(as_agents, used) == [(2, 1, 400)]
    for statement in (
        "UPDATE events SET topic = 'x'",
        "DELETE FROM events",
        "TRUNCATE events",
        "DROP TABLE events",
        "ALTER TABLE events DISABLE TRIGGER events_append_only",
        "DROP FUNCTION events_refuse_change CASCADE",
        "SET session_replication_role = replica",
        "UPDATE content SET data = ''",
        "DELETE FROM secrets",
    ):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            execute(as_agents, statement)
    refused = haltledger("--db", as_agents, "erase", run.id, "--yes")
    assert (refused.code, "permission denied" in refused.err) == (2, True)
    assert rows(as_agents, "SELECT * FROM events WHERE topic = 'custody.erased'") == []
    assert findings(as_agents) == []
