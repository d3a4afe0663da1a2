"""Define budgets and their overrides. Each change is an event."""

from datetime import datetime
from functools import partial

from ledger.admin.custody import attribute
from ledger.admin.definitions import (
    OperatorFields,
    define,
    operator_fields,
    unless_changed,
)
from ledger.admin.openings import corrected_openings, used_in_period
from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.log.digests import ensure_user_key, find_user_key
from ledger.queries.budgets import definitions_in_force
from projections.shared import events as shared
from projections.shared.budget_periods import calendar_of
from projections.shared.definitions import (
    DefinedBudget,
    Definitions,
)
from projections.shared.settings import Budget, ForKey, Override
from projections.values import label, suggest


def set_budget(
    context: LedgerContext,
    budget: Budget,
    by: str,
    note: str | None = None,
    *,
    if_missing: bool = False,
    count_earlier: bool = False,
    seen: int | None = None,
) -> bool:
    if budget.for_key != ForKey():
        raise ValueError("for_key is the ledger's to fill; leave it out, and see override_budget")
    key, is_for_one, value = (budget.per or "").removeprefix("tag:").partition("=")
    if is_for_one and not all(part and part == part.strip() for part in (key, value)):
        raise LedgerError(f'per is {budget.per!r}; give "tag:KEY=VALUE", with no space around =')
    if count_earlier and budget.period is None:
        raise LedgerError("only a budget with a period can count what was used earlier")
    signed = operator_fields(context, by, note)

    def needs_count(now: Definitions) -> bool:
        if (old := now.budgets.get(budget.name)) is None:
            return count_earlier
        if if_missing or budget.period is None:
            return False
        if old.budget.per != budget.per:
            return count_earlier
        return (count_earlier or bool(old.openings)) and _counts_otherwise(budget, old.budget)

    # Counted before the lock is taken, since it can take longer than a write may.
    is_counted = needs_count(definitions_in_force(context))
    openings = used_in_period(context, budget) if is_counted else {}

    def change(now: Definitions) -> shared.Defined | None:
        old = now.budgets.get(budget.name)
        if old is not None and (if_missing or old.budget == budget):
            return None
        if not (is_counted and needs_count(now)):
            return shared.BudgetSet(at=context.now(), **signed, budget=budget)
        recounted = old is not None and old.budget.per == budget.per
        return shared.BudgetSet(
            at=context.now(), **signed, budget=budget, openings=openings, recounted=recounted
        )

    def replaced(at: Definitions) -> object:
        return (old := at.budgets.get(budget.name)) and old.event

    return define(context, unless_changed(context, seen, replaced, change))


def _counts_otherwise(new: Budget, old: Budget) -> bool:
    """Whether what `old` has counted is of another period than `new` needs, or lacks a unit."""
    gains_a_limit = (new.max_cost and not old.max_cost) or (new.max_runs and not old.max_runs)
    return calendar_of(new) != calendar_of(old) or bool(gains_a_limit)


def remove_budget(
    context: LedgerContext, name: str, by: str, note: str | None = None, *, seen: int | None = None
) -> bool:
    signed = operator_fields(context, by, note)

    def change(now: Definitions) -> shared.Defined:
        _named(now, name)
        return shared.BudgetRemoved(at=context.now(), **signed, name=name)

    def replaced(at: Definitions) -> object:
        return (old := at.budgets.get(name)) and (old.event, old.overrides)

    return define(context, unless_changed(context, seen, replaced, change))


def correct_openings(context: LedgerContext, by: str) -> None:
    """Pass corrections on to the budgets that opened with the corrected calls."""
    for name, defined in definitions_in_force(context).budgets.items():
        if openings := corrected_openings(context, defined):
            signed = operator_fields(context, by, None)
            event = shared.OpeningsCorrected(
                at=context.now(), **signed, name=name, openings=openings
            )
            define(context, partial(_if_still_defined, defined, event))


def _if_still_defined(
    defined: DefinedBudget, event: shared.OpeningsCorrected, now: Definitions
) -> shared.Defined | None:
    current = now.budgets.get(event.name)
    return event if current and current.openings == defined.openings else None


def override_budget(
    context: LedgerContext,
    name: str,
    key: str,
    override: Override | None,
    by: str,
    note: str | None = None,
    *,
    seen: int | None = None,
) -> bool:
    """Give one user, route or tag value its own limits. None takes them away."""
    if not isinstance(key, str):
        raise TypeError(f"key is a {type(key).__name__}; give a user, route or tag value as text")
    budget = _named(definitions_in_force(context), name).budget
    _check_override(budget, key, override, context.now())
    if budget.per == "user":
        who = attribute(context.store, [], by, note, key)
        signed = OperatorFields(by=who.by, actor=who.actor, note=who.reason)
        stored = (ensure_user_key if override else find_user_key)(context.store, key)
    else:
        signed, stored = operator_fields(context, by, note), label(key)
    return _override(context, budget, stored, override, signed, seen)


def remove_listed_override(
    context: LedgerContext, name: str, stored_key: str, by: str, *, seen: int
) -> bool:
    """Remove an override by the key that lists give it, for which no user's id is needed."""
    budget = _named(definitions_in_force(context), name).budget
    return _override(context, budget, stored_key, None, operator_fields(context, by, None), seen)


def _override(
    context: LedgerContext,
    budget: Budget,
    stored: str | None,
    override: Override | None,
    signed: OperatorFields,
    seen: int | None,
) -> bool:
    name = budget.name

    def change(now: Definitions) -> shared.Defined | None:
        defined = _named(now, name)
        if defined.budget.per != budget.per:
            raise LedgerError(f"budget {name} was just given another per; check it, and try again")
        old = defined.overrides.get(stored or "")
        if stored is None or override == (old and old.override):
            return None
        return shared.BudgetOverridden(
            at=context.now(), **signed, name=name, key=stored, override=override
        )

    def replaced(at: Definitions) -> object:
        return (old := at.budgets.get(name)) and (old.event, old.overrides.get(stored or ""))

    return define(context, unless_changed(context, seen, replaced, change))


def _check_override(budget: Budget, key: str, override: Override | None, now: datetime) -> None:
    if budget.per is None:
        raise LedgerError(f"budget {budget.name} has no per, so no keys; set the budget itself")
    if override is None:
        return
    if budget.per.partition("=")[2] not in ("", key):
        raise LedgerError(f"budget {budget.name} is only for {budget.per}, and not for {key!r}")
    if not override.applies_at(now):
        raise LedgerError(f"the override would end at {override.until}; give a time in the future")
    for limit in ("max_cost", "max_runs"):
        if getattr(override, limit) and not getattr(budget, limit):
            raise LedgerError(f"budget {budget.name} has no {limit} to override; give it one first")


def _named(definitions: Definitions, name: str) -> DefinedBudget:
    if name not in definitions.budgets:
        advice = suggest(name, definitions.budgets) if definitions.budgets else "none is set"
        raise LedgerError(f"there is no budget {name!r}; {advice}")
    return definitions.budgets[name]
