"""What became of the tools that agents asked for, whether or not they ran."""

from collections import defaultdict

from ledger.log.statements import read_time
from ledger.log.store import Store
from ledger.queries.rows import JsonRow
from ledger.queries.selection import RunFilter

RESULTS = ("done", "failed", "refused", "unknown", "unmarked")
TOOL_COLUMNS = ("name", "effect", "calls", *RESULTS)
CALL_COLUMNS = ("at", "step", "call", "name", "effect", "result", "cause")

# This is about the world, not about what the agent saw: an answer that came late still counts.
_CALLS = """(
    SELECT run_id, started_at AS at, step, call, name, effect,
        CASE
            WHEN late_outcome = 'tool_result' THEN 'done'
            WHEN late_outcome = 'tool_error' THEN 'failed'
            WHEN overdue THEN 'unknown'
            WHEN outcome = 'tool_result' THEN 'done'
            WHEN outcome = 'tool_error' THEN 'failed'
            WHEN outcome = 'unmarked' THEN 'unmarked'
            ELSE 'unknown'
        END AS result,
        CASE
            WHEN late_outcome IS NOT NULL THEN 'returned_late'
            WHEN outcome = 'interrupted' THEN 'interrupted'
            WHEN overdue THEN 'timed_out'
            WHEN outcome IS NULL THEN 'unanswered'
        END AS cause,
        call AS after_call, 0 AS version, 0 AS place
    FROM tool_calls
    UNION ALL
    SELECT run_id, refused_at, step, NULL, name, effect, 'refused', cause,
        after_call, version, place
    FROM tool_refusals
) AS asked"""


def tools_by_name(store: Store, selection: RunFilter) -> list[JsonRow]:
    """The most used first. A tool that was declared with several effects has them all."""
    condition, values = selection.where(store)
    sql = (
        f"SELECT name, effect, result, COUNT(*) FROM {_CALLS} "
        f"WHERE run_id IN (SELECT id FROM runs WHERE {condition}) GROUP BY 1, 2, 3"
    )
    tallies: dict[str, dict[str, int]] = defaultdict(lambda: dict.fromkeys(("calls", *RESULTS), 0))
    effects = defaultdict(set)
    for name, effect, result, calls in store.select(sql, values):
        tallies[name]["calls"] += calls
        tallies[name][result] += calls
        effects[name].add(effect)
    return [
        {"name": name, "effect": ",".join(sorted(effects[name] - {None})) or None, **tally}
        for name, tally in sorted(tallies.items(), key=lambda item: (-item[1]["calls"], item[0]))
    ]


def tools_of_run(store: Store, run_id: str) -> list[JsonRow]:
    """In the order of the log."""
    sql = (
        f"SELECT {', '.join(CALL_COLUMNS)} FROM {_CALLS} WHERE run_id = ? "
        "ORDER BY after_call, version, place"
    )
    calls = [dict(zip(CALL_COLUMNS, row, strict=True)) for row in store.select(sql, (run_id,))]
    return [call | {"at": call["at"] and read_time(call["at"])} for call in calls]
