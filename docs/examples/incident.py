"""Make the ledger of docs/investigate.md: a support agent, before and after a bad deploy.

Nothing is sent anywhere. The model and the tools are scripted, and the clock is moved by hand.
"""

from contextlib import suppress
from contextvars import Context
from datetime import UTC, datetime, timedelta
from random import Random

from ledger import Halted, Ledger, Price, Run, Usage

dice = Random(7)
now = datetime.now(UTC) - timedelta(minutes=30)


def wait(seconds: float) -> None:
    global now
    now += timedelta(seconds=seconds)


def take_step(run: Run, number: int, tool: str, arguments: object, result: str) -> None:
    usage = Usage(input=900 + 350 * number, output=dice.randint(40, 180))
    with run.step():
        with run.model_call("house", {"turn": number}, input_tokens=usage.input) as call:
            wait(dice.uniform(1, 2))
            call.record(f"use {tool}", usage)
        with run.tool_call(tool, arguments) as tool_call:
            wait(0.3)
            tool_call.record(result)


def answer_ticket(book: Ledger, ticket: int, deploy: str, *, pages: int) -> None:
    with suppress(Halted), book.run("support", tags={"deploy": deploy}) as run:
        take_step(run, 0, "find_order", {"ticket": ticket}, "order A1")
        for page in range(1, pages + 1):
            take_step(run, page, "search_kb", {"page": page}, f"see page {page + 1}")
        take_step(run, pages + 1, "send_reply", {"ticket": ticket}, "sent")
    wait(10)


def leave_one_running(book: Ledger) -> None:
    global now
    now = datetime.now(UTC) - timedelta(seconds=45)
    run = book.run("support", tags={"deploy": "v12"}).__enter__()
    for page in range(24):
        take_step(run, page, "search_kb", {"page": page}, f"see page {page + 1}")


with Ledger("runs.db", prices={"house": Price(input=3, output=15)}, clock=lambda: now) as book:
    for ticket in range(40):
        answer_ticket(book, ticket, "v11", pages=dice.choice([1, 1, 2, 2, 3, 4, 9]))
    # In v12, search sometimes offers a next page for ever. No two results are the same.
    for ticket in range(40, 55):
        answer_ticket(book, ticket, "v12", pages=1_000 if ticket % 3 == 0 else 2)
    Context().run(leave_one_running, book)
