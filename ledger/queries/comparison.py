"""Two selections of runs, side by side."""

from collections import Counter, defaultdict
from decimal import Decimal
from typing import TypedDict

from ledger.log.store import Store
from ledger.log.streams import decode_or_explain, read_stream
from ledger.queries.selection import RunFilter
from ledger.queries.stats import MEASURES, Outcome, RunTotals, Spread, run_stats
from ledger.queries.tool_use import ToolUse, tools_by_name
from projections.events import RunStarted

LimitValue = int | str | None  # as in haltledger.toml; None is off


class Side(TypedDict):
    total: RunTotals
    outcomes: list[Outcome]
    percentiles: dict[str, Spread]
    tools: list[ToolUse]


class LimitDifference(TypedDict):
    """The values that a limit had on each side, the most common first."""

    limit: str
    a: list[LimitValue]
    b: list[LimitValue]


class Comparison(TypedDict):
    a: Side
    b: Side
    runs_in_both: int
    limits: list[LimitDifference]


def compare(store: Store, a: RunFilter, b: RunFilter) -> Comparison:
    in_a, in_b = a.where(store), b.where(store)
    sql = f"SELECT COUNT(*) FROM runs WHERE {in_a.sql} AND {in_b.sql}"
    [(in_both,)] = store.select(sql, [*in_a.parameters, *in_b.parameters])
    return {
        "a": _side(store, a),
        "b": _side(store, b),
        "runs_in_both": in_both,
        "limits": _differences(_limits(store, a), _limits(store, b)),
    }


def _side(store: Store, selection: RunFilter) -> Side:
    stats = run_stats(store, selection, (*MEASURES, "input_tokens", "output_tokens"))
    return {
        "total": stats["total"],
        "outcomes": stats["outcomes"],
        "percentiles": stats["percentiles"],
        "tools": tools_by_name(store, selection),
    }


def _limits(store: Store, selection: RunFilter) -> dict[str, Counter[LimitValue]]:
    """How many runs had each value of each limit. None is off. An imported run had no limits."""
    seen: dict[str, Counter[LimitValue]] = defaultdict(Counter)
    for run_id in selection.run_ids(store):
        for record in read_stream(store, run_id, up_to=1):
            started = decode_or_explain(record)
            if not isinstance(started, RunStarted) or started.is_imported:
                continue
            limits = started.limits.model_dump(mode="json")
            for field, value in started.limits:
                if isinstance(value, Decimal):  # 0.4 and 0.40 are one limit
                    limits[field] = f"{value.normalize():f}"
            for tool, own in limits.pop("tools").items():
                limits |= {f"tools.{tool}.{field}": value for field, value in own.items() if value}
            for field, value in limits.items():
                if value != []:
                    seen[field][",".join(sorted(value)) if isinstance(value, list) else value] += 1
    return seen


def _differences(
    a: dict[str, Counter[LimitValue]], b: dict[str, Counter[LimitValue]]
) -> list[LimitDifference]:
    def values(side: dict[str, Counter[LimitValue]], field: str) -> list[LimitValue]:
        counts = side.get(field, Counter())
        unset = Counter[LimitValue]({None: side["max_steps"].total() - counts.total()})
        return [value for value, _ in (counts + unset).most_common()]

    if not (a and b):
        return []
    pairs: list[LimitDifference] = [
        {"limit": field, "a": values(a, field), "b": values(b, field)} for field in a | b
    ]
    return [pair for pair in pairs if set(pair["a"]) != set(pair["b"])]
