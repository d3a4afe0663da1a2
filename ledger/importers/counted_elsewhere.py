"""Find the runs that already bear the usage of a source's steps."""

from collections.abc import Mapping

from ledger.importers.source_run import SourceRun, SourceStep
from ledger.log.batches import in_groups
from ledger.log.statements import placeholders
from ledger.log.store import Store
from ledger.log.streams import read_events
from projections.events import RunStarted
from projections.values import label

_BATCH = 500
_LEAST_UNIQUE_CHARS = 24  # a shorter id may be a task's name or a number


def runs_of_source(store: Store, run: SourceRun) -> list[str]:
    sql = "SELECT id FROM run_rows WHERE source_id = ? ORDER BY id"
    return [run_id for (run_id,) in store.select(sql, (label(run.source_id),))]


def format_of(store: Store, run_id: str) -> str | None:
    _, first = next(read_events(store, run_id))
    return first.source.format if isinstance(first, RunStarted) and first.source else None


def holders(
    store: Store, run_id: str, run: SourceRun, steps: Mapping[int, SourceStep]
) -> dict[int, str | None]:
    """For each step, the other run in which its reply is counted, if any."""
    replies = {number: label(step.call_id or "") for number, step in steps.items()}
    by_reply: dict[str, str] = {}
    for batch in in_groups(filter(None, replies.values()), _BATCH):
        sql = (
            "SELECT request_id, run_id FROM model_calls "
            f"WHERE request_id IN ({placeholders(len(batch))}) AND run_id <> ? "
            "AND (input_tokens > 0 OR output_tokens > 0 OR cost_micros > 0)"
        )
        by_reply.update(store.select(sql, (*batch, run_id)))
    by_input, found = _converted(store, run_id, run), {}
    for number, step in steps.items():
        # A conversion to another format loses the replies' ids, but keeps their input counts.
        alike = by_input.get(step.input_tokens or 0)
        found[number] = by_reply.get(replies[number]) or (alike.pop() if alike else None)
    return found


def _converted(store: Store, run_id: str, run: SourceRun) -> dict[int, list[str]]:
    """The run of each call that was imported for this session in another format, by its input."""
    calls: dict[int, list[str]] = {}
    if len(run.source_id) < _LEAST_UNIQUE_CHARS:
        return calls
    for other in runs_of_source(store, run):
        if other != run_id and format_of(store, other) != run.format:
            sql = "SELECT input_tokens FROM model_calls WHERE run_id = ? AND input_tokens > 0"
            for (input_tokens,) in store.select(sql, (other,)):
                calls.setdefault(input_tokens, []).append(other)
    return calls
