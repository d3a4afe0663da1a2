"""How a run begins: what binds it, and what a sub-run takes from its parent."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.gate import operations
from ledger.gate.draft import Draft
from ledger.gate.writer import RunWriter
from ledger.log import read_models, run_keys
from ledger.log.content import ContentReader
from ledger.log.content_log import ContentLog
from ledger.log.content_writer import ContentWriter
from ledger.log.deadline import within
from ledger.log.digests import ensure_user_key, new_secret
from ledger.log.json_value import JsonValue, to_json
from ledger.log.leases import take_lease
from ledger.log.run_state import damage_explained
from ledger.log.statements import RowChanges, Statement, fail_if_lost
from ledger.log.streams import is_run
from projections import events as ev
from projections.chain import Head
from projections.limits import Limits
from projections.rules import RULES_VERSION
from projections.shared.definitions import DEFINITIONS_STREAM, Definitions, lineage
from projections.state import InconsistentLog, fold

MAX_ANCESTORS = 32


class RunOptions(NamedTuple):
    """What the application says about a new run."""

    name: str
    limits: Limits
    user: str | None = None
    tags: Mapping[str, str] = {}
    route: str | None = None
    route_why: str | None = None
    parent: str | None = None
    goal: JsonValue | None = None
    key: str | None = None
    outside_budgets: bool = False
    inherited_cap: int | None = None
    has_own_limits: bool = True  # from its code or its route, and not just the file's defaults

    @property
    def key_identity(self) -> bytes:
        """What finds a keyed run. The same key under another name or user is another run's."""
        return json.dumps(["key", self.name, self.user, self.key]).encode()


def begin_run(context: LedgerContext, run_id: str, owner: str, options: RunOptions) -> RunWriter:
    """Make the run's stream. A refused start is recorded too, and raises `Halted`."""
    longest = options.limits.max_elapsed_time if options.limits.enforce else None
    with within(context.store_wait_seconds(longest)):
        writer, operation = _prepare(context, run_id, owner, options)
        writer.commit(operation, undo=lambda draft, _, error: operations.end_on_exit(error)(draft))
    return writer


def _prepare(
    context: LedgerContext, run_id: str, owner: str, options: RunOptions
) -> tuple[RunWriter, Callable[[Draft], None]]:
    store, user_rows = context.store, RowChanges()
    user_key = None if options.user is None else ensure_user_key(store, options.user, user_rows)
    parent = None if options.parent is None else _parent(context, options.parent)
    has_empty_user = options.user == ""
    if parent is not None:
        has_empty_user |= options.user is None and parent.has_empty_user
        options, user_key = _inheriting(context, options, parent), user_key or parent.user_key
    secret, user = new_secret(), None if options.user is None else to_json(options.user)
    content = ContentWriter(run_id, secret, context.content)
    started = ev.RunStarted(
        at=context.now(),
        name=options.name,
        limits=options.limits,
        rules=RULES_VERSION,
        owner=owner,
        tags=options.tags,
        user=content.digest(user.data) if user else None,
        user_key=user_key,
        has_empty_user=has_empty_user,
        goal=content.digest(options.goal.data) if options.goal else None,
        key=None if options.key is None else content.digest(options.key_identity),
        route=options.route,
        inherited_cap=options.inherited_cap,
        route_why=options.route_why,
        outside_budgets=options.outside_budgets,
        ancestors=(options.parent or "", *parent.ancestors) if parent else (),
    )
    with damage_explained():
        head, definitions = Head(), Definitions()
        if not options.outside_budgets:
            head, definitions = context.streams.folded_definitions()
        started = started.model_copy(
            update=definitions.bind(*lineage(started, context.streams.event))
        )

    writer = RunWriter(context, run_id, fold([started]), Head(), content)
    writer.owner = owner
    changes = user_rows.statements() + fail_if_lost([(DEFINITIONS_STREAM, head)])
    return writer, partial(
        _start, context=context, secret=secret, user=user, changes=changes, options=options
    )


def _start(
    draft: Draft,
    context: LedgerContext,
    secret: bytes,
    user: JsonValue | None,
    changes: list[Statement],
    options: RunOptions,
) -> None:
    if options.key is not None:
        draft.rows.also(run_keys.take(context.store, options.key_identity, draft.run_id))
    for statement in changes:
        draft.rows.also(statement)
    draft.rows.insert("secrets", {"owner": draft.run_id}, secret=secret)
    for value in filter(None, (user, options.goal)):
        draft.store_content(value)
    user_id = JsonValue(draft.content.filtered(user)[1]).value() if user else None
    read_models.add_run(draft.rows, draft.run_id, draft.state.started, user_id)
    draft.begin()
    draft.rows.also(take_lease(context.store, draft.run_id, draft.state.started.owner))


def _parent(context: LedgerContext, run_id: str) -> ev.RunStarted:
    try:
        started = context.streams.event(run_id, 1) if is_run(run_id) else None
    except InconsistentLog:
        started = None
    if not isinstance(started, ev.RunStarted):
        raise LedgerError(
            f"the parent {run_id!r} is no run of this ledger; give a run that has begun, or its id"
        )
    if started.is_imported:
        raise LedgerError(f"the parent {run_id} was imported, so it has no limits to share")
    if len(started.ancestors) >= MAX_ANCESTORS:
        raise LedgerError(
            f"sub-runs nest {MAX_ANCESTORS} deep at most; check for an agent that starts itself"
        )
    return started


def _inheriting(context: LedgerContext, options: RunOptions, parent: ev.RunStarted) -> RunOptions:
    with damage_explained():
        amended = context.streams.folded_run(options.parent or "").state.limits
    above = amended.max_output_tokens_per_call if amended.enforce else parent.inherited_cap
    caps = (options.limits.max_output_tokens_per_call, above)
    # Without limits of its own, it would be halted by the defaults under a parent that observes.
    enforce = options.limits.enforce and (options.has_own_limits or amended.enforce)
    cap = min(filter(None, caps), default=None)
    reader = ContentReader(context.store, options.parent or "", ContentLog.of([(1, parent)]))
    user = reader.read(parent.user).value
    return options._replace(
        limits=options.limits.model_copy(
            update={"max_output_tokens_per_call": cap, "enforce": enforce}
        ),
        user=user if options.user is None else options.user,
        inherited_cap=above,
        tags={**parent.tags, **options.tags},
    )
