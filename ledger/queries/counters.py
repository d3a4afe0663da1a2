"""Totals that only grow, and only when something happens: a monitoring system's counters.

So they leave out holds and estimates, which a later outcome replaces, corrections of prices, and
imported runs. `spend_since` has the estimates too, as it need not only grow.
"""

from collections import Counter
from contextlib import suppress
from datetime import datetime

from ledger.log.statements import sql_time
from ledger.log.store import Store
from ledger.queries.rows import halves, joined
from ledger.queries.selection import PAID_TOOLS
from projections.chain import Record, UnreadableEvent, decode
from projections.events import CallRepriced

_SUMS = ("cost_micros", "input_tokens", "cached_input_tokens", "output_tokens")
_NOT_IMPORTED = "NOT IN (SELECT id FROM run_rows WHERE source_id IS NOT NULL)"
_CORRECTIONS = f"FROM events WHERE topic = '{CallRepriced.type}' AND originator_id {_NOT_IMPORTED}"


def spend_since(store: Store, since: datetime) -> dict[str, int]:
    """The micro-dollars of the calls that were charged since then, by basis."""
    # A tool that its run left in flight is charged, but has no end.
    charged = (
        "SELECT run_id, finished_at AS charged_at, basis, cost_micros FROM model_calls "
        "UNION ALL SELECT run_id, charged_at, basis, cost_micros FROM tool_calls"
    )
    rows = store.select(
        f"SELECT basis, {halves('cost_micros')} FROM ({charged}) AS charged "
        f"WHERE charged_at >= ? AND run_id {_NOT_IMPORTED} GROUP BY basis",
        [sql_time(since)],
    )
    spent = {basis: joined(parts)[0] for basis, *parts in rows}
    return {basis: spent.get(basis, 0) for basis in ("reported", "estimated")}


def reported_usage(store: Store) -> dict[str, Counter[str]]:
    """Each model's `calls`, and the tokens and cost that were reported, in order of first use."""
    sums = halves(*(f"CASE basis WHEN 'reported' THEN {column} END" for column in _SUMS))
    calls = (
        f"SELECT run_id, model, started_at, basis, 1 AS calls, {', '.join(_SUMS)} FROM model_calls "
        "UNION ALL SELECT run_id, model, started_at, basis, 0, cost_micros, 0, 0, 0 "
        f"FROM {PAID_TOOLS}"
    )
    # One statement, so that the sums have had exactly these corrections.
    rows = store.select(
        "SELECT originator_id, originator_version, topic, state, hash, NULL, NULL, NULL"
        f"{', NULL, NULL' * len(_SUMS)} {_CORRECTIONS} UNION ALL "
        f"SELECT NULL, NULL, NULL, NULL, NULL, MIN(started_at), model, SUM(calls), {sums} "
        f"FROM ({calls}) AS charged WHERE run_id {_NOT_IMPORTED} GROUP BY model"
    )
    usage = {
        model: Counter(dict(zip(_SUMS, joined(parts), strict=True), calls=int(count)))
        for _, model, count, *parts in sorted(row[5:] for row in rows if row[0] is None)
    }
    # A correction can name the model that served the call, where we go by the one asked for.
    sql = "SELECT run_id, call, model FROM model_calls WHERE run_id IN (SELECT originator_id {})"
    models = {(run, call): model for run, call, model in store.select(sql.format(_CORRECTIONS))}
    for record in (Record(*row[:5]) for row in rows if row[0] is not None):
        with suppress(UnreadableEvent):  # which `audit` reports
            if isinstance(event := decode(record), CallRepriced) and not event.estimated:
                model = event.model if event.tool else models[record[0], event.call]
                usage[model]["cost_micros"] -= event.change_micros
    return usage
