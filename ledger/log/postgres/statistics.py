"""Keep personal data out of the planner's statistics, where no DELETE reaches it."""

from ledger.log.schema import SCHEMA, runs_view
from ledger.log.schema_parts import SqlDialect, Table

# No query needs statistics on these: each is found by a unique key, or only read.
UNSAMPLED = {
    "content": ("data",),
    "secrets": ("owner", "secret"),
    "run_keys": ("digest", "snapshot"),
    "run_rows": ("user_id", "source_id"),
    "run_tags": ("value",),
    "events": ("state",),
}
_COLUMNS = [(table, column) for table, columns in UNSAMPLED.items() for column in columns]

STOP_SAMPLING = [f"ALTER TABLE {t} ALTER COLUMN {c} SET STATISTICS 0" for t, c in _COLUMNS]
STILL_SAMPLED = (
    "SELECT tablename || '.' || attname FROM pg_catalog.pg_stats "
    "WHERE schemaname = current_schema() AND tablename || '.' || attname IN ("
    + ", ".join(f"'{table}.{column}'" for table, column in _COLUMNS)
    + ") ORDER BY 1"
)


def forget_samples_statements(dialect: SqlDialect) -> list[str]:
    """SQL that drops the samples taken so far, and takes no more.

    ANALYZE leaves the old samples of a column that it skips. Giving a column the type that it has
    drops them, needs no superuser and rewrites no row, but no view may use the column meanwhile.
    """
    view = runs_view(dialect)
    detached = view
    for column in UNSAMPLED["run_rows"]:
        detached = detached.replace(f" {column},", f" CAST(NULL AS TEXT) AS {column},")
    types = {part.name: part.columns for part in SCHEMA if isinstance(part, Table)}
    retypings = [
        # Somebody's own view must not stop the migration. `erase` reports what that leaves.
        f"DO $$ BEGIN ALTER TABLE {table} ALTER COLUMN {column} TYPE "
        f"{dialect.fill(types[table][column].split()[0])}; "
        "EXCEPTION WHEN feature_not_supported THEN NULL; END $$"
        for table, column in _COLUMNS
    ]
    replace = "CREATE OR REPLACE VIEW "
    return [replace + detached, *retypings, replace + view, *STOP_SAMPLING]
