"""The tables of a ledger, written once for both stores. docs/reference/log-format.md describes them."""

from typing import NamedTuple

from projections.custody import CUSTODY_PREFIX, Erased

FORMAT_VERSION = 1

# Derived from the log, so `rebuild` may empty them.
READ_MODELS = ("run_rows", "run_tags", "steps", "model_calls", "tool_calls", "tool_refusals")

APPEND_ONLY = "events are append-only"

# A process can outlive its run's erasure, secret in hand. So a trigger drops what it still sends.
CONTENT_OF_AN_ERASED_RUN = (
    f"EXISTS (SELECT 1 FROM events WHERE originator_id = '{CUSTODY_PREFIX}' || NEW.run_id "
    f"AND topic = '{Erased.type}')"
)


class SqlDialect(NamedTuple):
    id: str  # text that sorts by its bytes
    blob: str
    time: str
    clustered: str  # ends a table whose small rows are found by their key
    now_ms: str  # the database's wall clock, which all hosts share


_TABLES = """
CREATE TABLE haltledger (format INTEGER NOT NULL, id TEXT NOT NULL);

CREATE TABLE events (
    originator_id {id} NOT NULL,
    originator_version BIGINT NOT NULL,
    topic TEXT NOT NULL,
    state {blob} NOT NULL,
    hash TEXT NOT NULL,
    PRIMARY KEY (originator_id, originator_version)
) {clustered};

CREATE TABLE content (
    run_id {id} NOT NULL,
    digest {id} NOT NULL,
    form TEXT NOT NULL,
    data {blob} NOT NULL,
    PRIMARY KEY (run_id, digest)
);

CREATE TABLE secrets (owner {id} PRIMARY KEY, secret {blob} NOT NULL, user_key TEXT) {clustered};

CREATE INDEX secrets_by_user ON secrets (user_key) WHERE user_key IS NOT NULL;

CREATE TABLE leases (
    run_id {id} PRIMARY KEY,
    owner TEXT NOT NULL,
    expires_ms BIGINT NOT NULL
) {clustered};

CREATE TABLE run_rows (
    id {id} PRIMARY KEY,
    status TEXT NOT NULL,
    {run_columns}
) {clustered};

CREATE INDEX run_rows_by_start ON run_rows (started_at);

CREATE INDEX run_rows_by_user ON run_rows (user_key) WHERE user_key IS NOT NULL;

CREATE INDEX run_rows_unfinished ON run_rows (id) WHERE finished_at IS NULL;

CREATE VIEW runs AS SELECT
    id,
    CASE
        WHEN status = 'running' AND NOT EXISTS (
            SELECT 1 FROM leases WHERE run_id = run_rows.id AND expires_ms > {now_ms}
        ) THEN 'interrupted'
        ELSE status
    END AS status,
    {run_names}
FROM run_rows;

CREATE TABLE run_tags (
    run_id {id} NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (run_id, key)
) {clustered};

CREATE TABLE steps (
    run_id {id} NOT NULL,
    step BIGINT NOT NULL,
    started_at {time},
    finished_at {time},
    PRIMARY KEY (run_id, step)
) {clustered};

CREATE TABLE model_calls (
    run_id {id} NOT NULL,
    call BIGINT NOT NULL,
    step BIGINT,
    attempt BIGINT,
    model TEXT,
    served_model TEXT,
    request_id TEXT,
    started_at {time},
    finished_at {time},
    outcome TEXT,
    status INTEGER,
    basis TEXT,
    input_tokens BIGINT,
    cached_input_tokens BIGINT,
    cache_write_tokens BIGINT,
    output_tokens BIGINT,
    cost_micros BIGINT,
    overrun_tokens BIGINT,
    overrun_micros BIGINT,
    PRIMARY KEY (run_id, call)
) {clustered};

CREATE INDEX model_calls_unfinished ON model_calls (run_id) WHERE finished_at IS NULL;

CREATE INDEX model_calls_by_request ON model_calls (request_id) WHERE request_id IS NOT NULL;

CREATE TABLE tool_calls (
    run_id {id} NOT NULL,
    call BIGINT NOT NULL,
    step BIGINT,
    name TEXT NOT NULL,
    observed BOOLEAN NOT NULL,
    effect TEXT,
    started_at {time},
    finished_at {time},
    outcome TEXT,
    overdue BOOLEAN,
    late_outcome TEXT,
    PRIMARY KEY (run_id, call)
) {clustered};

CREATE TABLE tool_refusals (
    run_id {id} NOT NULL,
    version BIGINT NOT NULL,
    place BIGINT NOT NULL,
    after_call BIGINT NOT NULL,
    step BIGINT,
    name TEXT NOT NULL,
    effect TEXT,
    refused_at {time},
    cause TEXT NOT NULL,
    PRIMARY KEY (run_id, version, place)
) {clustered}
"""

_RUN_COLUMNS = {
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
}


def create_statements(dialect: SqlDialect) -> list[str]:
    """Everything but the triggers, which each store words in its own way."""
    run_columns = ",\n    ".join(f"{name} {kind}" for name, kind in _RUN_COLUMNS.items())
    script = _TABLES.replace("{run_columns}", run_columns)
    return script.format(run_names=", ".join(_RUN_COLUMNS), **dialect._asdict()).split(";")
