"""What model calls and paid tools cost, in groups.

A call belongs to one run only, so none is counted twice. The time filters and the model filter
select calls here. The others select runs.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, tzinfo
from typing import NamedTuple, TypedDict

from ledger.log.digests import find_user_keys
from ledger.log.statements import Statement
from ledger.log.store import Store
from ledger.queries.expired import status_sql
from ledger.queries.rows import (
    SPEND_PARTS,
    Spend,
    halves,
    joined,
    known_micros,
    spend_of,
    sum_if_known,
    total_spend,
)
from ledger.queries.selection import CALL_TIME, PAID_TOOLS, RunFilter
from ledger.queries.time_groups import (
    TIME_GROUPINGS,
    Slice,
    in_zone,
    period_name,
    read_slice,
    slice_sql,
)
from projections.values import MAX_TOTAL, label

_OF_A_CALL = {"model": "COALESCE(model, served_model)", "provider": "provider"}
_CALL_KEYS = {*_OF_A_CALL, *TIME_GROUPINGS}
_OF_A_RUN = {"user": "user_key", "route": "route", "name": "name", "status": "status"}
GROUPINGS = (*_OF_A_CALL, *TIME_GROUPINGS, *_OF_A_RUN)

_TOKENS = ("input_tokens", "output_tokens")
FIGURES = ("calls", "cost_micros", *SPEND_PARTS, "unpriced_calls", *_TOKENS)

# Both give: calls, unpriced calls, calls without tokens, and the halves of the parts and tokens.
_SUMS = halves(
    "CASE WHEN basis IN ('estimated', 'held') THEN 0 ELSE cost_micros END",
    "CASE basis WHEN 'estimated' THEN cost_micros END",
    "CASE basis WHEN 'held' THEN cost_micros END",
    *_TOKENS,
)
_FROM_CALLS = (
    "COUNT(*), COUNT(*) - COUNT(cost_micros), "
    f"COUNT(*) FILTER (WHERE input_tokens IS NULL OR output_tokens IS NULL), {_SUMS}"
)
_FROM_RUNS = f"SUM(model_calls), 0, 0, {halves(*SPEND_PARTS, *_TOKENS)}"
# Such a run's own row is the exact sum of its calls, and much quicker to read.
_IS_SUMMED = "COALESCE(status <> 'imported' AND {}, FALSE)".format(
    " AND ".join(f"{column} < {MAX_TOTAL}" for column in ("cost_micros", *_TOKENS))
)


class CostFigures(Spend):
    calls: int
    unpriced_calls: int
    input_tokens: int | None
    output_tokens: int | None


class CostGroup(NamedTuple):
    keys: dict[str, str | None]  # the group's value of each key that was asked for
    figures: CostFigures
    user_key: str | None = None

    def flat(self) -> Mapping[str, object]:
        """The group as one row of JSON or CSV, whose first columns are the caller's keys."""
        user = {"user_key": self.user_key} if "user" in self.keys else {}
        return {**self.keys, **self.figures, **user}


class Cost(TypedDict):
    since: datetime | None
    until: datetime | None
    timezone: str
    groups: list[CostGroup]
    total: CostFigures
    untimed_calls: int


def cost_by(store: Store, selection: RunFilter, by: Sequence[str], zone: tzinfo = UTC) -> Cost:
    """Add up cost in groups: by time if that is a key, and then with the dearest first."""
    parts = defaultdict(list)
    for row in store.select(*_statement(store, selection, by, zone)):
        if any(row[len(by) :]):
            key = tuple(
                period_name(in_zone(read_slice(value), zone), name)
                if value and name in TIME_GROUPINGS
                else value
                for name, value in zip(by, row, strict=False)
            )
            parts[key].append(_figures(*row[len(by) :]))
    groups = [
        CostGroup(dict(zip(by, key, strict=True)), total_figures(rows))
        for key, rows in parts.items()
    ]
    if "user" in by:
        groups = _with_user_ids(store, groups)
    groups.sort(key=_rank)
    return {
        "since": selection.since,
        "until": selection.until,
        "timezone": str(zone),
        "groups": groups,
        "total": total_figures([group.figures for group in groups]),
        "untimed_calls": _untimed_calls(store, selection),
    }


def _with_user_ids(store: Store, groups: list[CostGroup]) -> list[CostGroup]:
    """SQL groups by a user's key. Put the id in its place, where the id was kept."""
    sql = "SELECT user_key, MAX(user_id) FROM run_rows WHERE user_key IS NOT NULL GROUP BY 1"
    ids = dict(store.select(sql))
    # After a merge, one user has several keys. But a redacted id can stand for several users.
    shared = [user for user, keys in Counter(ids.values()).items() if user and keys > 1]
    keys_of_each = (find_user_keys(store, user) for user in shared)
    first = {key: min(same) for same in keys_of_each for key in same}
    parts = defaultdict(list)
    for keys, figures, _ in groups:
        key = keys["user"]
        named = keys | {"user": ids.get(key)}
        parts[tuple(named.items()), first.get(key or "", key)].append(figures)
    return [
        CostGroup(dict(named), total_figures(rows), key) for (named, key), rows in parts.items()
    ]


def _rank(group: CostGroup) -> tuple[float, list[str], int, list[str]]:
    hour = group.keys.get("hour")
    return (
        datetime.fromisoformat(hour).timestamp() if hour else float("-inf"),
        [group.keys.get(key) or "" for key in TIME_GROUPINGS],
        -known_micros(group.figures),
        [value or "" for value in group.keys.values()],
    )


def total_figures(rows: Sequence[CostFigures]) -> CostFigures:
    return {
        "calls": sum(row["calls"] for row in rows),
        **total_spend(rows),
        "unpriced_calls": sum(row["unpriced_calls"] for row in rows),
        "input_tokens": sum_if_known(row["input_tokens"] for row in rows),
        "output_tokens": sum_if_known(row["output_tokens"] for row in rows),
    }


def _statement(store: Store, selection: RunFilter, by: Sequence[str], zone: tzinfo) -> Statement:
    """The query for the groups. It is one, so that a run that changes meanwhile counts once."""
    of_calls, call_values = selection.where_calls()
    runs, run_values = _runs(store, selection, by)
    length: Slice = "quarter_hour" if zone != UTC else "hour" if "hour" in by else "day"
    of_a_call = _OF_A_CALL | dict.fromkeys(TIME_GROUPINGS, slice_sql(CALL_TIME, length))
    keys = "".join(f"{of_a_call.get(key, f'key{place}')}, " for place, key in enumerate(by))
    group = "GROUP BY " + ", ".join(str(place + 1) for place in range(len(by))) if by else ""

    def of_calls_and_tools(source: str, values: Sequence[object]) -> Statement:
        """`source` is what follows FROM, with `{calls}` in place of the table."""
        models = source.replace("{calls}", "model_calls")
        tools = source.replace("{calls}", PAID_TOOLS)
        return Statement(
            f"SELECT {keys}{_FROM_CALLS} FROM {models} {group} UNION ALL "
            f"SELECT {keys}0, 0, 0, {_SUMS} FROM {tools} {group}",
            [*values, *values],
        )

    if call_values or _CALL_KEYS.intersection(by):
        if selection.of_runs.is_everything and _CALL_KEYS.issuperset(by):
            return of_calls_and_tools(f"{{calls}} WHERE {of_calls}", call_values)
        source = f"({runs.format('', 'TRUE')}) AS chosen JOIN {{calls}} ON run_id = id"
        return of_calls_and_tools(f"{source} WHERE {of_calls}", [*run_values, *call_values])
    summed = runs.format(", " + ", ".join(("model_calls", *SPEND_PARTS, *_TOKENS)), _IS_SUMMED)
    others = runs.format("", f"NOT {_IS_SUMMED}")
    # CROSS makes SQLite start from the few runs, and not from all the calls.
    rest = of_calls_and_tools(
        f"({others}) AS chosen CROSS JOIN {{calls}} WHERE run_id = id", run_values
    )
    return Statement(
        f"SELECT {keys}{_FROM_RUNS} FROM ({summed}) AS chosen {group} UNION ALL {rest.sql}",
        [*run_values, *rest.parameters],
    )


def _runs(store: Store, selection: RunFilter, by: Sequence[str]) -> Statement:
    """The selected runs with their keys. It leaves a gap for more columns and for a condition."""
    tag = "(SELECT value FROM run_tags WHERE run_id = runs.id AND key = ?)"
    of_a_run = _OF_A_RUN | {"status": status_sql(store)} if "status" in by else _OF_A_RUN
    keys = "".join(
        f", {of_a_run.get(key, tag)} AS key{place}"
        for place, key in enumerate(by)
        if key not in _CALL_KEYS
    )
    tags = [label(key.removeprefix("tag:")) for key in by if key not in GROUPINGS]
    condition, values = selection.of_runs.where(store)
    return Statement(f"SELECT id{keys}{{}} FROM runs WHERE {condition} AND {{}}", [*tags, *values])


def _figures(calls: int, unpriced: int, without_tokens: int, *sums: int | None) -> CostFigures:
    reported, estimated, held, input_tokens, output_tokens = joined(sums)
    return {
        "calls": int(calls),
        **spend_of(reported, estimated, held, is_priced=not unpriced),
        "unpriced_calls": unpriced,
        "input_tokens": None if without_tokens else input_tokens,
        "output_tokens": None if without_tokens else output_tokens,
    }


def _untimed_calls(store: Store, selection: RunFilter) -> int:
    """The imported calls that a window leaves out only because nobody knows their time."""
    if not (selection.since or selection.until):
        return 0
    of_runs, run_values = selection.of_runs.where(store)
    of_calls, call_values = RunFilter(model=selection.model).where_calls()
    sql = (
        f"SELECT COUNT(*) FROM model_calls WHERE {CALL_TIME} IS NULL AND {of_calls} "
        f"AND run_id IN (SELECT id FROM runs WHERE status = 'imported' AND {of_runs})"
    )
    return int(store.select(sql, [*call_values, *run_values])[0][0])
