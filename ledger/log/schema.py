"""The tables of a ledger, written once for both stores.

To add a column, an index or a table, append it to `SCHEMA` with its `since_format`. New ledgers,
the migration and the reading of older ledgers all follow from that. What a released format has
never changes. docs/reference/log-format.md describes the tables.
"""

from ledger.log.schema_parts import Column, Index, Part, SqlDialect, Table
from projections.custody import CUSTODY_PREFIX, Erased

FORMAT_VERSION = 2

# A query must say it in these very words to use its index.
ENDED_IN_A_HALT = "(status = 'halted' OR reason = 'approval_expired')"

SCHEMA: tuple[Part, ...] = (
    Table("haltledger", {"format": "INTEGER NOT NULL", "id": "TEXT NOT NULL"}, is_clustered=False),
    Table(
        "events",
        {
            "originator_id": "{id} NOT NULL",
            "originator_version": "BIGINT NOT NULL",
            "topic": "TEXT NOT NULL",
            "state": "{blob} NOT NULL",
            "hash": "TEXT NOT NULL",
        },
        key="originator_id, originator_version",
    ),
    Table(
        "content",
        {
            "run_id": "{id} NOT NULL",
            "digest": "{id} NOT NULL",
            "form": "TEXT NOT NULL",
            "data": "{blob} NOT NULL",
        },
        key="run_id, digest",
        is_clustered=False,
    ),
    Table(
        "secrets", {"owner": "{id}", "secret": "{blob} NOT NULL", "user_key": "TEXT"}, key="owner"
    ),
    Index("secrets_by_user", "secrets (user_key) WHERE user_key IS NOT NULL"),
    Table(
        "leases",
        {"run_id": "{id}", "owner": "TEXT NOT NULL", "expires_ms": "BIGINT NOT NULL"},
        key="run_id",
    ),
    Table(
        "run_rows",
        {
            "id": "{id}",
            "status": "TEXT NOT NULL",
            "name": "TEXT NOT NULL",
            "reason": "TEXT",
            "route": "TEXT",
            "parent_id": "TEXT",
            "user_id": "TEXT",
            "user_key": "TEXT",
            "source_id": "TEXT",
            "started_at": "{time}",
            "last_event_at": "{time}",
            "finished_at": "{time}",
            "events": "BIGINT",
            "active_ms": "BIGINT",
            "elapsed_ms": "BIGINT",
            "steps": "BIGINT",
            "model_calls": "BIGINT",
            "tool_calls": "BIGINT",
            "failed_tool_calls": "BIGINT",
            "input_tokens": "BIGINT",
            "cached_input_tokens": "BIGINT",
            "output_tokens": "BIGINT",
            "cost_micros": "BIGINT",
            "reported_micros": "BIGINT",
            "estimated_micros": "BIGINT",
            "held_micros": "BIGINT",
            "unpriced_calls": "BIGINT",
        },
        key="id",
        is_read_model=True,
    ),
    Column("run_rows", "turns", "BIGINT", since_format=2),
    Column("run_rows", "halted_turns", "BIGINT", since_format=2),
    Column("run_rows", "outside_budgets", "BOOLEAN", since_format=2),
    Index("run_rows_by_start", "run_rows (started_at)"),
    Index("run_rows_by_user", "run_rows (user_key) WHERE user_key IS NOT NULL"),
    Index("run_rows_unfinished", "run_rows (id) WHERE finished_at IS NULL"),
    Table(
        "run_tags",
        {"run_id": "{id} NOT NULL", "key": "TEXT NOT NULL", "value": "TEXT NOT NULL"},
        key="run_id, key",
        is_read_model=True,
    ),
    Table(
        "steps",
        {
            "run_id": "{id} NOT NULL",
            "step": "BIGINT NOT NULL",
            "started_at": "{time}",
            "finished_at": "{time}",
        },
        key="run_id, step",
        is_read_model=True,
    ),
    Table(
        "model_calls",
        {
            "run_id": "{id} NOT NULL",
            "call": "BIGINT NOT NULL",
            "step": "BIGINT",
            "attempt": "BIGINT",
            "model": "TEXT",
            "served_model": "TEXT",
            "request_id": "TEXT",
            "started_at": "{time}",
            "finished_at": "{time}",
            "outcome": "TEXT",
            "status": "INTEGER",
            "basis": "TEXT",
            "input_tokens": "BIGINT",
            "cached_input_tokens": "BIGINT",
            "cache_write_tokens": "BIGINT",
            "output_tokens": "BIGINT",
            "cost_micros": "BIGINT",
            "overrun_tokens": "BIGINT",
            "overrun_micros": "BIGINT",
        },
        key="run_id, call",
        is_read_model=True,
    ),
    Index("model_calls_unfinished", "model_calls (run_id) WHERE finished_at IS NULL"),
    Index("model_calls_by_request", "model_calls (request_id) WHERE request_id IS NOT NULL"),
    Column("run_rows", "reopenings", "BIGINT", since_format=2, default="0"),
    Column("model_calls", "stated_micros", "BIGINT", since_format=2),
    Column("model_calls", "pending_id", "TEXT", since_format=2),
    Column("model_calls", "provider", "TEXT", since_format=2),
    Index(
        "model_calls_pending",
        "model_calls (pending_id) WHERE pending_id IS NOT NULL",
        since_format=2,
    ),
    Table(
        "tool_calls",
        {
            "run_id": "{id} NOT NULL",
            "call": "BIGINT NOT NULL",
            "step": "BIGINT",
            "name": "TEXT NOT NULL",
            "observed": "BOOLEAN NOT NULL",
            "effect": "TEXT",
            "started_at": "{time}",
            "finished_at": "{time}",
            "outcome": "TEXT",
            "overdue": "BOOLEAN",
            "late_outcome": "TEXT",
        },
        key="run_id, call",
        is_read_model=True,
    ),
    Table(
        "tool_refusals",
        {
            "run_id": "{id} NOT NULL",
            "version": "BIGINT NOT NULL",
            "place": "BIGINT NOT NULL",
            "after_call": "BIGINT NOT NULL",
            "step": "BIGINT",
            "name": "TEXT NOT NULL",
            "effect": "TEXT",
            "refused_at": "{time}",
            "cause": "TEXT NOT NULL",
        },
        key="run_id, version, place",
        is_read_model=True,
    ),
    Column("tool_calls", "basis", "TEXT", since_format=2),
    Column("tool_calls", "cost_micros", "BIGINT", since_format=2, default="0"),
    Column("tool_calls", "overrun_micros", "BIGINT", since_format=2, default="0"),
    Column("tool_calls", "charged_at", "{time}", since_format=2),
    Column("tool_calls", "not_run", "TEXT", since_format=2),
    Column("tool_calls", "unconfirmed", "BOOLEAN", since_format=2),
    Column("tool_calls", "paused", "TEXT", since_format=2),
    Index("tool_calls_paid", "tool_calls (run_id) WHERE basis IS NOT NULL", since_format=2),
    Table(
        "model_excesses",
        {
            "run_id": "{id} NOT NULL",
            "call": "BIGINT NOT NULL",
            "finished_at": "{time}",
            "model": "TEXT NOT NULL",
            "input_method": "TEXT NOT NULL",
            "unbounded": "BOOLEAN NOT NULL",
            "added_input_tokens": "BIGINT NOT NULL",
            "uncapped_output_tokens": "BIGINT NOT NULL",
            "cost_percent": "BIGINT NOT NULL",
            "held_output_rate": "TEXT NOT NULL",
            "nanos_per_token": "BIGINT NOT NULL",
        },
        key="run_id, call",
        is_read_model=True,
        since_format=2,
        rights_like="tool_refusals",
    ),
    Table(
        "observed_limits",
        {
            "run_id": "{id} NOT NULL",
            "version": "BIGINT NOT NULL",
            "limit_name": "TEXT",
            "scope": "TEXT NOT NULL",
            "reason": "TEXT NOT NULL",
            "cause": "TEXT",
            "observed_at": "{time}",
            "calls_before": "BIGINT NOT NULL",
        },
        key="run_id, version",
        is_read_model=True,
        since_format=2,
        rights_like="tool_refusals",
    ),
    Index("run_rows_halted", f"run_rows (id) WHERE {ENDED_IN_A_HALT}", since_format=2),
    Index(
        "run_rows_waiting", "run_rows (last_event_at, id) WHERE status = 'waiting'", since_format=2
    ),
    Index("model_excesses_by_model", "model_excesses (model, finished_at)", since_format=2),
    Table(
        "prompt_sizes",
        {"run_id": "{id} NOT NULL", "digest": "{id} NOT NULL", "tokens": "BIGINT NOT NULL"},
        key="run_id, digest",
        since_format=2,
        rights_like="content",
    ),
    Index("prompt_sizes_by_digest", "prompt_sizes (digest)", since_format=2),
    Index("run_rows_by_source", "run_rows (source_id) WHERE source_id IS NOT NULL", since_format=2),
    Table(
        "run_keys",
        {"run_id": "{id}", "digest": "{id} NOT NULL UNIQUE", "snapshot": "{blob}"},
        key="run_id",
        is_clustered=False,
        since_format=2,
        rights_like="leases",
    ),
    Table(
        "webhook_endpoints",
        {
            "name": "{id}",
            "types": "TEXT NOT NULL",
            "served_ms": "BIGINT NOT NULL",
            "delivered_ms": "BIGINT",
        },
        key="name",
        since_format=2,
        rights_like="haltledger",
    ),
    Table(
        "webhook_outbox",
        {
            "endpoint": "{id} NOT NULL",
            "stream": "{id} NOT NULL",
            "version": "BIGINT NOT NULL",
            "due_ms": "BIGINT",
            "attempts": "BIGINT NOT NULL",
            "tried_ms": "BIGINT",
            "failure": "TEXT",
            "alert_group": "TEXT",
            "alerts": "BIGINT NOT NULL DEFAULT 1",
        },
        key="endpoint, stream, version",
        since_format=2,
        rights_like="tool_refusals",
    ),
    Index("webhook_outbox_by_due", "webhook_outbox (endpoint, due_ms)", since_format=2),
    Index(
        "webhook_outbox_by_group",
        "webhook_outbox (endpoint, alert_group) WHERE alert_group IS NOT NULL",
        since_format=2,
    ),
    Table(
        "webhook_groups",
        {"endpoint": "{id} NOT NULL", "alert_group": "TEXT NOT NULL", "sent_ms": "BIGINT NOT NULL"},
        key="endpoint, alert_group",
        since_format=2,
        rights_like="haltledger",
    ),
)

# Derived from the log, so `rebuild` may empty them.
READ_MODELS = tuple(part.name for part in SCHEMA if isinstance(part, Table) and part.is_read_model)

APPEND_ONLY = "events are append-only"

# A process can outlive its run's erasure, secret in hand. So a trigger drops what it still sends.
CONTENT_OF_AN_ERASED_RUN = (
    f"EXISTS (SELECT 1 FROM events WHERE originator_id = '{CUSTODY_PREFIX}' || NEW.run_id "
    f"AND topic = '{Erased.type}')"
)


_RUNS_VIEW = """runs AS SELECT
    id,
    CASE
        WHEN status = 'running' AND NOT EXISTS (
            SELECT 1 FROM leases WHERE run_id = run_rows.id AND expires_ms > {now_ms}
        ) THEN 'interrupted'
        ELSE status
    END AS status,
    {others}
FROM run_rows"""


def create_statements(dialect: SqlDialect) -> list[str]:
    """The SQL that makes a new ledger, but for the triggers, which each store words itself."""
    return [
        *(part.create_statement(dialect) for part in SCHEMA),
        f"CREATE VIEW {runs_view(dialect)}",
    ]


def runs_view(dialect: SqlDialect) -> str:
    """The name and definition of the view `runs`, which has every column of `run_rows`."""
    others = [name for name in column_names("run_rows") if name not in ("id", "status")]
    return _RUNS_VIEW.format(now_ms=dialect.now_ms, others=", ".join(others))


def column_names(table: str, in_format: int = FORMAT_VERSION) -> list[str]:
    names: list[str] = []
    for part in SCHEMA:
        if isinstance(part, Table) and part.name == table:
            names += part.columns
        elif isinstance(part, Column) and part.table == table and part.since_format <= in_format:
            names.append(part.name)
    return names


def added_after(old_format: int) -> list[Part]:
    """What a ledger of that format lacks, in the order in which it is made."""
    return [part for part in SCHEMA if part.since_format > old_format]
