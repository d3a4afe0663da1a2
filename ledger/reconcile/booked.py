"""What the ledger booked for model calls in a bill's period. A tool's price is on no such bill."""

from collections.abc import Sequence
from datetime import UTC, datetime

from ledger.log.store import Store
from ledger.queries.rows import halves, joined
from ledger.queries.selection import CALL_TIME, RunFilter
from projections.reconciliation.bill import Bucket
from projections.reconciliation.rows import Booked

_MIDNIGHT = "0000-00-00 00:00:00"


def read_booked(
    store: Store, buckets: Sequence[Bucket], runs: RunFilter
) -> tuple[list[Booked], int]:
    """The calls of these runs, and how many imported calls were left out.

    An imported call did not pass the gate, so it counts only if `runs` asks for that status.
    """
    if not buckets:
        return [], 0
    edges = [edge.astimezone(UTC) for bucket in buckets for edge in (bucket.start, bucket.end)]
    in_period, times = RunFilter(since=min(edges), until=max(edges)).where_calls()
    of_runs, values = runs.where(store)
    # Calls are summed by day, hour, minute or second: the longest that no bucket's edge cuts.
    clocks = {f"0000-00-00 {edge:%H:%M:%S}" for edge in edges}
    chars = next(n for n in (10, 13, 16, 19) if all(c[n:] == _MIDNIGHT[n:] for c in clocks))
    sql = (
        f"SELECT substr(CAST({CALL_TIME} AS TEXT), 1, {chars}), COALESCE(model, served_model, ''), "
        "served_model, COALESCE(basis, '') IN ('estimated', 'held'), run_status = 'imported', "
        "provider, COUNT(*), COUNT(*) - COUNT(cost_micros), "
        f"{halves('cost_micros', 'input_tokens', 'output_tokens')} "
        f"FROM (SELECT id, status AS run_status FROM runs WHERE {of_runs}) AS chosen "
        f"JOIN model_calls ON run_id = id WHERE {in_period} AND COALESCE(basis, '') <> 'refused' "
        "GROUP BY 1, 2, 3, 4, 5, 6"
    )
    booked, imported_calls = [], 0
    for row in store.select(sql, [*values, *times]):
        time, model, served, is_estimate, is_imported, provider, calls, unpriced, *sums = row
        if is_imported and "imported" not in runs.status:
            imported_calls += calls
            continue
        at = datetime.fromisoformat(time + _MIDNIGHT[chars:]).replace(tzinfo=UTC)
        micros, *tokens = joined(sums)
        booked.append(
            Booked(
                at, model, served, bool(is_estimate), calls, unpriced, micros, sum(tokens), provider
            )
        )
    return booked, imported_calls
