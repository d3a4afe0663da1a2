"""End a run from outside. Its own process finds out at its next append."""

from functools import partial

from ledger.context import LedgerContext
from ledger.gate import operations
from ledger.gate.writer import RunWriter
from ledger.queries.rows import JsonRow


def cancel_run(context: LedgerContext, run_id: str, by: str, note: str | None) -> JsonRow:
    """`cancelled` is False for a run that had already ended, and then nothing is written."""
    writer = RunWriter.load(context, run_id)
    cancelled = writer.commit(partial(operations.cancel, by=by, note=note))
    finished = writer.state.finished
    return {
        "id": run_id,
        "cancelled": cancelled,
        "status": writer.state.status,
        "reason": finished and finished.reason,
    }
