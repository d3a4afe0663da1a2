"""An outcome can share the commit of the next request, and is booked even if that fails."""

from contextlib import suppress
from functools import partial

import pytest

from ledger import Halted, Limits
from ledger.gate import operations
from ledger.gate.call_results import ToolReturn
from ledger.gate.handle import writer_of
from ledger.log.json_value import to_json
from tests.support.ledger_reader import events_of, findings


def broken(draft):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("request_", "max_steps", "committed"),
    [
        (operations.start_step, 5, ["tool.finished", "step.started"]),
        (operations.start_step, 1, ["tool.finished", "limit.exceeded", "run.finished"]),
        (broken, 5, ["tool.finished"]),
    ],
)
def test_a_carried_outcome_is_booked_once(book, db, monkeypatch, request_, max_steps, committed):
    commits, arguments = [], to_json({})
    with suppress(Halted), book.run("carrying", Limits(max_steps=max_steps)) as run, run.step():
        writer = writer_of(run)
        call = writer.commit(partial(operations.start_tool, name="t", arguments=arguments, step=1))
        append = writer.context.store.append

        def noting(records, *rest, **options):
            commits.append([record.type for record in records])
            return append(records, *rest, **options)

        monkeypatch.setattr(writer.context.store, "append", noting)
        outcome = writer.report(
            lambda draft: operations.finish_tool(draft, call, arguments, ToolReturn.success(1)), "t"
        )
        outcome.shares_next_commit = True
        with suppress(Halted, ZeroDivisionError):
            writer.commit(request_)
        outcome.written.result(10)

    assert commits[0] == committed
    assert [event.type for event in events_of(db, run.id)].count("tool.finished") == 1
    assert findings(db) == []
