"""A long run must cost as much per step as a short one."""

import pickle
from collections import Counter, namedtuple

from ledger import Limits, Usage
from tests.support.ledger_reader import rows

TABLES = ("events", "content", "steps", "model_calls", "tool_calls")
Cost = namedtuple("Cost", "bytes_per_step work state_bytes")


def stored_bytes(db):
    stored = (row for table in TABLES for row in rows(db, f"SELECT * FROM {table}"))
    return sum(len(cell if isinstance(cell, bytes) else str(cell)) for r in stored for cell in r)


def count_work(store, monkeypatch):
    work, append, select = Counter(), store.append, store.select

    def counted_append(records, changes):
        work.update(commits=1, statements=len(records) + len(changes))
        append(records, changes)

    def counted_select(*query):
        work.update(reads=1)
        return select(*query)

    monkeypatch.setattr(store, "append", counted_append)
    monkeypatch.setattr(store, "select", counted_select)
    return work


def test_storage_and_work_per_step_stay_flat_as_a_conversation_grows(book, db, monkeypatch):
    work = count_work(book._context.store, monkeypatch)
    messages, seen = [{"role": "system", "content": "Be brief."}], {}
    with book.run("long", Limits(max_steps=500)) as run:
        for step in range(1, 501):
            work.clear()
            reply, result = f"thought {step:03} " * 20, f"result {step:03} " * 20
            with run.model_call("house", {"messages": messages}, max_output_tokens=99) as call:
                call.record(reply, Usage(input=100 * step, output=50))
            with run.tool_call("look", {"page": step}) as call:
                call.record(result)
            messages.append({"role": "assistant", "content": reply})
            messages.append({"role": "tool", "content": result})
            if step in (50, 100, 500):
                state_bytes = len(pickle.dumps(run._writer.state))
                seen[step] = Cost(stored_bytes(db) / step, work.copy(), state_bytes)

    print(seen)
    assert seen[500].bytes_per_step <= 1.2 * seen[50].bytes_per_step
    assert seen[500].work == seen[50].work
    assert (seen[500].work["commits"], seen[500].work["reads"]) == (4, 0)
    # The state remembers a window of observations, which is not yet full at 50 steps.
    assert seen[500].state_bytes <= 1.1 * seen[100].state_bytes
