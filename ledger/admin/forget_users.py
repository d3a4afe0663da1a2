"""Remove the secrets of users whose last run was erased."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from ledger.context import LedgerContext
from ledger.log.batches import batches
from ledger.log.digests import find_user_key, user_secret_owner
from ledger.log.statements import Statement
from ledger.log.store import Store
from ledger.queries.custody import read_custodies
from ledger.queries.run_starts import read_all_starts, read_starts
from projections.chain import UnreadableEvent
from projections.custody import CUSTODY_PREFIX
from projections.shared.allowance import allowance, used
from projections.state import InconsistentLog

# The log chooses the users. This only spares one whose new run has started since.
_HAS_NO_NEW_RUN = (
    "NOT EXISTS (SELECT 1 FROM run_rows WHERE run_rows.user_key = ? AND EXISTS "
    f"(SELECT 1 FROM secrets WHERE owner IN (run_rows.id, '{CUSTODY_PREFIX}' || run_rows.id)))"
)


def users_to_forget(store: Store, gone: Collection[str], gone_now: Collection[str]) -> list[str]:
    """The keys of users with no run beyond `gone`. One with a run left keeps their secret."""
    due = set()
    for batch in batches(sorted(gone)):
        for run_id, started in read_starts(store, batch):
            key = started.user_key
            if key and key not in due and (run_id in gone_now or _has_secret(store, key)):
                due.add(key)
    return sorted(due - _with_content_left(store, due, gone))


def is_needed_by_a_budget(context: LedgerContext, key: str) -> bool:
    """Whether a user has an override, or has used some of a calendar budget in this period."""
    now, streams = context.now(), context.streams
    with suppress(InconsistentLog, UnreadableEvent):  # a damaged budget must not stop an erasure
        for defined in streams.folded_definitions().state.budgets.values():
            if defined.budget.per != "user":
                continue
            budget = defined.for_key(key, now)
            if allowance(budget, now).is_overridden or (
                budget.period
                and any(used(budget, streams.folded_meter(defined.prefix + key).state, now))
            ):
                return True
    return False


def forget_users(store: Store, keys: Sequence[str], user: str | None) -> list[str]:
    """Remove the secrets. Returns the keys that a wrong read model kept."""
    # A start puts its user's secret back. The lock lets it either be seen here, or come after.
    lock = [Statement("LOCK secrets IN SHARE ROW EXCLUSIVE MODE")] if store.has_server else []
    if user and (key := find_user_key(store, user)) in keys:  # whatever key stands in its row
        owner = user_secret_owner(store.ledger_id, user)
        sql = f"DELETE FROM secrets WHERE owner = ? AND {_HAS_NO_NEW_RUN}"
        store.execute([*lock, Statement(sql, (owner, key))])
    for batch in batches(keys):
        store.execute([*lock, *map(forget_user, batch)])
    kept = {key for key in keys if _has_secret(store, key)}
    return sorted(kept - _with_content_left(store, kept, ()))


def forget_user(key: str) -> Statement:
    """Remove a user's secret, unless a run still needs it."""
    return Statement(f"DELETE FROM secrets WHERE user_key = ? AND {_HAS_NO_NEW_RUN}", (key, key))


def _with_content_left(store: Store, keys: set[str], gone: Collection[str]) -> set[str]:
    starts = read_all_starts(store, b'"user_key":"') if keys else ()
    key_of = {
        run_id: key
        for run_id, started in starts
        if (key := started.user_key) and key in keys and run_id not in gone
    }
    return {
        key_of[custody.run_id]
        for batch in batches(list(key_of))
        for custody in read_custodies(store, batch)
        if custody.state.has_content
    }


def _has_secret(store: Store, key: str) -> bool:
    return bool(store.select("SELECT 1 FROM secrets WHERE user_key = ?", (key,)))
