"""The filters that every command shares, as a condition on the view `runs`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Generic, NamedTuple, TypeVar, get_args

from ledger.errors import LedgerError
from ledger.log.digests import find_user_keys
from ledger.log.statements import Statement, placeholders, sql_time
from ledger.log.store import Store
from ledger.log.streams import read_stream, read_streams
from ledger.queries.expired import status_sql
from ledger.queries.progress import Advance, ignore_advance
from ledger.queries.run_ids import resolve_runs
from projections.chain import Record
from projections.reasons import Status
from projections.tool_charges import TOOL_PREFIX
from projections.values import label

T = TypeVar("T")

STATUSES: tuple[str, ...] = (*get_args(Status), "interrupted", "expired")
UNFINISHED = "finished_at IS NULL AND status IN ('running', 'idle', 'waiting', 'interrupted')"
CALL_TIME = "COALESCE(started_at, finished_at)"  # some sources record only when a reply came
PAGE_RUNS = 1_000
# In the shape of model calls, so that the same keys and filters apply.
PAID_TOOLS = f"""(
    SELECT run_id, call, '{TOOL_PREFIX}' || name AS model, CAST(NULL AS TEXT) AS served_model,
        started_at, finished_at, basis, cost_micros, 0 AS input_tokens, 0 AS output_tokens,
        CAST('tool' AS TEXT) AS provider
    FROM tool_calls WHERE basis IS NOT NULL
) AS paid_tools"""


class RunFilter(NamedTuple):
    """Which runs a question is about.

    A run must pass every filter. It needs all of the tags, and one value of each other kind.
    """

    since: datetime | None = None
    until: datetime | None = None  # exclusive
    status: tuple[str, ...] = ()
    reason: tuple[str, ...] = ()
    name: tuple[str, ...] = ()
    user: tuple[str, ...] = ()
    route: tuple[str, ...] = ()
    model: tuple[str, ...] = ()
    tag: tuple[tuple[str, str | None], ...] = ()  # None is any value
    tool: tuple[str, ...] = ()

    @property
    def is_everything(self) -> bool:
        return not any(self)

    @property
    def at_any_time(self) -> "RunFilter":
        return self._replace(since=None, until=None)

    @property
    def of_runs(self) -> "RunFilter":
        """What is left to ask of a run when `where_calls` is asked of its model calls."""
        return self._replace(since=None, until=None, model=())

    @property
    def with_expired(self) -> "RunFilter":
        """For `cancel` and `hold`, where "waiting" also means those that have waited too long."""
        return self._replace(status=(*self.status, "expired")) if "waiting" in self.status else self

    def where(self, store: Store) -> Statement:
        return _all_of(self._conditions(store))

    def where_calls(self) -> Statement:
        """The times and the models, as a condition on the table `model_calls`."""
        return _all_of([*self._window(CALL_TIME), *([self._models()] if self.model else [])])

    def run_ids(self, store: Store) -> Iterator[str]:
        """The ids of the runs that pass, oldest first, read in pages."""
        condition, values = self.where(store)
        sql = f"SELECT id FROM runs WHERE {condition} AND id > ? ORDER BY id LIMIT {PAGE_RUNS}"
        after = ""
        while page := store.select(sql, (*values, after)):
            yield from (run_id for (run_id,) in page)
            after = page[-1][0]

    def _window(self, time: str) -> Iterator[Statement]:
        if self.since:
            yield Statement(f"{time} >= ?", [sql_time(self.since)])
        if self.until:
            yield Statement(f"{time} < ?", [sql_time(self.until)])

    def _models(self) -> Statement:
        asked, served = _one_of("model", self.model), _one_of("served_model", self.model)
        return Statement(f"({asked.sql} OR {served.sql})", [*asked.parameters, *served.parameters])

    def _conditions(self, store: Store) -> Iterator[Statement]:
        yield from self._window("started_at")
        if self.status:
            is_affected = not {"waiting", "expired"}.isdisjoint(self.status)
            yield _one_of(status_sql(store) if is_affected else "status", self.status)
        for column in "reason", "name", "route":
            if wanted := getattr(self, column):
                yield _one_of(column, wanted)
        if self.user:
            keys = tuple(key for user in self.user for key in find_user_keys(store, user))
            yield _one_of("user_key", keys) if keys else Statement("FALSE")
        if self.model:
            either, models = self._models()
            yield _has_row("model_calls", either, *models)
        if self.tool:
            named, tools = _one_of("name", self.tool)
            yield _has_row("tool_calls", named, *tools)
        for key, value in self.tag:
            if value is None:
                yield _has_row("run_tags", "key = ?", label(key))
            else:
                yield _has_row("run_tags", "key = ? AND value = ?", label(key), label(value))


def _all_of(conditions: Iterable[Statement]) -> Statement:
    parts = list(conditions)
    return Statement(
        " AND ".join(part.sql for part in parts) or "TRUE",
        [value for part in parts for value in part.parameters],
    )


def _one_of(column: str, wanted: tuple[str, ...]) -> Statement:
    return Statement(f"{column} IN ({placeholders(len(wanted))})", [label(one) for one in wanted])


def _has_row(table: str, condition: str, *values: str) -> Statement:
    sql = f"EXISTS (SELECT 1 FROM {table} WHERE run_id = runs.id AND {condition})"
    return Statement(sql, values)


class Results(NamedTuple, Generic[T]):
    """What came of acting on many runs."""

    done: list[T]
    failures: dict[str, str]  # the cause, by run


def choose_runs(store: Store, names: Sequence[str], selection: RunFilter, due: str) -> list[str]:
    """The named runs that pass the filters, or with no names all that pass them and meet `due`.

    `due` is a condition on the view `runs`. A wrong name raises before anything is done.
    """
    condition, values = selection.where(store)
    if not names:
        sql = f"SELECT id FROM runs WHERE ({due}) AND {condition} ORDER BY id"
        return [run_id for (run_id,) in store.select(sql, values)]
    named = resolve_runs(store, names)
    sql = f"SELECT 1 FROM runs WHERE id = ? AND {condition}"
    return [one for one in named if selection.is_everything or store.select(sql, (one, *values))]


def read_chosen(
    store: Store, run_ids: Sequence[str], selection: RunFilter
) -> Iterator[tuple[str, Iterator[Record]]]:
    """Those of `run_ids` that pass the filters, or with no ids all runs that pass them.

    With neither it is the whole log, with the streams that are no runs. Only a filter touches the
    read models.
    """
    chosen: Iterable[str] = run_ids
    if not selection.is_everything:
        named = set(run_ids)
        chosen = (run for run in selection.run_ids(store) if not named or run in named)
    elif not run_ids:
        return read_streams(store)
    return ((run, read_stream(store, run)) for run in chosen)


def for_each(
    run_ids: Iterable[str],
    act: Callable[[str], T | None],
    advance: Advance = ignore_advance,
) -> Results[T]:
    """Act on each run. One run's failure does not stop the rest."""
    results: Results[T] = Results([], {})
    for run_id in run_ids:
        try:
            if (result := act(run_id)) is not None:
                results.done.append(result)
        except LedgerError as error:
            results.failures[run_id] = str(error)
        advance(1)
    return results
