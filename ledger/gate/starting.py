"""How a run begins: what binds it, and what a sub-run takes from its parent."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from ledger.errors import LedgerError
from ledger.gate import moves
from ledger.gate.draft import Draft
from ledger.gate.house import House
from ledger.gate.journal import Journal
from ledger.gate.links import damage_explained
from ledger.log import read_models
from ledger.log.content import ContentReader, ContentWriter
from ledger.log.deadline import within
from ledger.log.keys import ensure_user_key, new_secret
from ledger.log.leases import take_lease
from ledger.log.reading import is_run
from ledger.log.snapshots import Snapshot, snapshot
from projections import events as ev
from projections.chain import Head
from projections.limits import Limits
from projections.rules import RULES_VERSION
from projections.state import InconsistentLog, fold

MAX_ANCESTORS = 32


class Launch(NamedTuple):
    """What the application says about a new run."""

    name: str
    limits: Limits
    user: str | None = None
    tags: Mapping[str, str] = {}
    route: str | None = None
    route_why: str | None = None
    parent: str | None = None
    goal: Snapshot | None = None


def begin_run(house: House, run_id: str, owner: str, launch: Launch) -> Journal:
    """Make the run's stream. A refused start is recorded too, and raises `Halted`."""
    with within(house.store_wait_seconds(launch.limits.max_elapsed_time)):
        journal, plan = _prepare(house, run_id, owner, launch)
        journal.commit(plan, undo=lambda draft, _, error: moves.leaving(error)(draft))
    return journal


def _prepare(
    house: House, run_id: str, owner: str, launch: Launch
) -> tuple[Journal, Callable[[Draft], None]]:
    user_key = None if launch.user is None else ensure_user_key(house.store, launch.user)
    parent = None if launch.parent is None else _parent(house, launch.parent)
    if parent is not None:
        launch, user_key = _inheriting(house, launch, parent), user_key or parent.user_key
    secret, user = new_secret(), None if launch.user is None else snapshot(launch.user)
    content = ContentWriter(run_id, secret, house.content)
    started = ev.RunStarted(
        at=house.now(),
        name=launch.name,
        limits=launch.limits,
        rules=RULES_VERSION,
        owner=owner,
        tags=launch.tags,
        user=content.digest(user.data) if user else None,
        user_key=user_key,
        goal=content.digest(launch.goal.data) if launch.goal else None,
        route=launch.route,
        route_why=launch.route_why,
        ancestors=(launch.parent or "", *parent.ancestors) if parent else (),
    )
    with damage_explained():
        definitions = house.streams.folded_definitions().state
    started = started.model_copy(update=definitions.bind(started, parent))

    journal = Journal(house, run_id, fold([started]), Head(), content)
    journal.owner = owner
    return journal, partial(_plan, house=house, secret=secret, user=user, goal=launch.goal)


def _plan(
    draft: Draft, house: House, secret: bytes, user: Snapshot | None, goal: Snapshot | None
) -> None:
    draft.rows.insert("secrets", {"owner": draft.run_id}, secret=secret)
    for value in filter(None, (user, goal)):
        draft.keep(value)
    user_id = Snapshot(draft.content.filtered(user)[1]).value() if user else None
    read_models.add_run(draft.rows, draft.run_id, draft.state.started, user_id)
    draft.begin()
    draft.rows.also(take_lease(house.store, draft.run_id, draft.state.started.owner))


def _parent(house: House, run_id: str) -> ev.RunStarted:
    try:
        started = house.streams.event(run_id, 1) if is_run(run_id) else None
    except InconsistentLog:
        started = None
    if not isinstance(started, ev.RunStarted):
        raise LedgerError(
            f"the parent {run_id!r} is no run of this ledger; give a run that has begun, or its id"
        )
    if started.source is not None:
        raise LedgerError(f"the parent {run_id} was imported, so it has no limits to share")
    if len(started.ancestors) >= MAX_ANCESTORS:
        raise LedgerError(
            f"sub-runs nest {MAX_ANCESTORS} deep at most; check for an agent that starts itself"
        )
    return started


def _inheriting(house: House, launch: Launch, parent: ev.RunStarted) -> Launch:
    caps = (launch.limits.max_output_tokens_per_call, parent.limits.max_output_tokens_per_call)
    cap = min(filter(None, caps), default=None)
    user = ContentReader(house.store, launch.parent or "").read(parent.user).value
    return launch._replace(
        limits=launch.limits.model_copy(update={"max_output_tokens_per_call": cap}),
        user=user if launch.user is None else launch.user,
        tags={**parent.tags, **launch.tags},
    )
