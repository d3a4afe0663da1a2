"""A budget's use a few keys at a time, so that a page need not read them all."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from ledger.context import LedgerContext
from ledger.log.digests import find_user_key
from ledger.log.run_state import damage_explained
from ledger.log.streams import LATEST, read_back
from ledger.queries.budgets import (
    BudgetUsage,
    OverrideDefinition,
    every_key,
    key_usage,
    nearest_limit_first,
    override_at,
)
from ledger.queries.progress import Progress
from ledger.queries.run_ids import streams_under
from projections.shared.definitions import DefinedBudget
from projections.values import label


class KeyUse(NamedTuple):
    usage: BudgetUsage
    override: OverrideDefinition | None


class KeyPage(NamedTuple):
    """Pages follow the order of the stored keys. Within one, the nearest to its limit is first."""

    keys: list[KeyUse]
    last: str | None  # where the next page begins, if there is one


def page_of_keys(
    context: LedgerContext, defined: DefinedBudget, most: int, after: str | None = None
) -> KeyPage:
    """Keys that the budget has ever counted or overridden. With no `per`, its one total."""
    if defined.budget.per is None:
        return _page(context, defined, [""], most, None)
    streams = islice(streams_under(context.store, defined.prefix, after), most + 1)
    counted = (stream.removeprefix(defined.prefix) for stream in streams)
    return _page(context, defined, {*counted, *defined.openings, *defined.overrides}, most, after)


def page_of_overrides(
    context: LedgerContext, defined: DefinedBudget, most: int, after: str | None = None
) -> KeyPage:
    now = context.now()
    keys = (
        key
        for key, event in defined.overrides.items()
        if event.override and event.override.applies_at(now)
    )
    return _page(context, defined, keys, most, after)


def nearest_keys(
    context: LedgerContext, defined: DefinedBudget, most: int, progress: Progress
) -> list[KeyUse]:
    """The keys in use that have least left. This alone reads every key."""
    now = context.now()

    def in_use() -> Iterator[KeyUse]:
        for key in every_key(context.store, defined):
            usage, is_in_use = key_usage(context, defined, key, now)
            advance(1)
            if is_in_use:
                yield KeyUse(usage, override_at(defined, key, now))

    with progress(lambda: None) as advance, damage_explained():
        return heapq.nsmallest(most, in_use(), key=lambda use: nearest_limit_first(use.usage))


def use_of(context: LedgerContext, defined: DefinedBudget, value: str) -> KeyUse | None:
    """By a user's id, a route or a tag's value. None for one that is unknown, as a typo is."""
    if defined.budget.per == "user":
        key = find_user_key(context.store, value)
        return None if key is None else _use(context, defined, key)
    key = label(value)
    is_listed = key in defined.overrides or key in defined.openings
    is_known = is_listed or read_back(context.store, defined.prefix + key, 0, LATEST, 1)
    return _use(context, defined, key) if is_known else None


def _page(
    context: LedgerContext,
    defined: DefinedBudget,
    keys: Iterable[str],
    most: int,
    after: str | None,
) -> KeyPage:
    first = heapq.nsmallest(most + 1, (key for key in keys if after is None or key > after))
    uses = [_use(context, defined, key) for key in first[:most]]
    uses.sort(key=lambda use: nearest_limit_first(use.usage))
    return KeyPage(uses, first[most - 1] if len(first) > most else None)


def _use(context: LedgerContext, defined: DefinedBudget, key: str) -> KeyUse:
    now = context.now()
    with damage_explained():
        return KeyUse(key_usage(context, defined, key, now)[0], override_at(defined, key, now))
