"""Lock several tables for a migration, and never make a writer the victim of a deadlock.

Writers reach tables in more than one order, so no order of ours is safe. PostgreSQL looks for a
deadlock once a session has waited for `deadlock_timeout`, and fails that session. A process of an
older release does not try again. So each try of ours is over before anybody whom it holds up looks.
"""

from collections.abc import Sequence

_LOCK_TOGETHER = """
DO $$ DECLARE
    tables text[] := ARRAY['{tables}'];
    wanted text;
    give_up_at timestamptz := clock_timestamp() + interval '{wait_ms} ms';
    try_for interval := 0.8 * CAST(current_setting('deadlock_timeout') AS interval);
    began_at timestamptz;
    left_ms float;
BEGIN LOOP
    began_at := clock_timestamp();
    BEGIN
        FOREACH wanted IN ARRAY tables LOOP
            left_ms := 1000 * extract(epoch FROM
                least(began_at + try_for, give_up_at) - clock_timestamp());
            -- A holder who waits is most likely waiting for us.
            IF left_ms < 2 OR wanted <> tables[1] AND EXISTS (
                SELECT FROM pg_catalog.pg_locks WHERE pid <> pg_backend_pid() GROUP BY pid
                HAVING bool_or(granted AND relation = to_regclass(wanted)) AND bool_or(NOT granted)
            ) THEN
                EXECUTE format('LOCK TABLE %I NOWAIT', wanted);
            ELSE
                -- Half, because a view takes two waits: its own and its table's.
                PERFORM set_config('lock_timeout', CAST(floor(left_ms / 2) AS text), true);
                EXECUTE format('LOCK TABLE %I', wanted);
            END IF;
        END LOOP;
        RETURN;
    EXCEPTION WHEN lock_not_available THEN  -- which gives up the locks of this try
        IF clock_timestamp() >= give_up_at THEN RAISE; END IF;
        -- Those who reach this table first will next queue for it with nothing in hand.
        tables := wanted || array_remove(tables, wanted);
        PERFORM pg_sleep(random() * extract(epoch FROM clock_timestamp() - began_at));
    END;
END LOOP; END $$
"""


def lock_statements(tables: Sequence[str], wait_ms: int) -> list[str]:
    """SQL that takes all the locks, trying first in the order given, or fails after `wait_ms`."""
    limit_waits = f"SET LOCAL lock_timeout = {wait_ms}"
    return [
        limit_waits,
        # This holds up no writer, so it may wait long enough for an autovacuum to give way.
        f"LOCK TABLE {', '.join(tables)} IN SHARE UPDATE EXCLUSIVE MODE",
        _LOCK_TOGETHER.format(tables="', '".join(tables), wait_ms=wait_ms),
        limit_waits,
    ]
