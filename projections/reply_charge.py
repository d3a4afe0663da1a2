"""What a reply costs, from the facts in its event, and which of those facts the charge rests on."""

from typing import Literal

from projections import events as ev
from projections.charges import Charge, charge_answer, charge_failure, charge_partial, is_possible
from projections.requests import ModelRequest, Substitute
from projections.values import keeps_last_result

RestsOn = Literal["stated_cost", "usage", "partial_usage", "projection", "refusal"]

_ADDED_IN_RULES_2 = (
    "empty",
    "stated_micros",
    "listed_micros",
    "own_price",
    "served_unpriced",
    "partial_usage",
    "failed_before_output",
    "pending_id",
)


@keeps_last_result
def charge_reply(request: ModelRequest, hold: Charge, event: ev.ModelCompleted) -> Charge:
    """The cost that the provider stated, or else the usage at the rates."""
    charge = charge_at_rates(request, hold, event)
    if not _is_charged_as_stated(event):
        return charge
    return charge.model_copy(update={"basis": "reported", "cost_micros": event.stated_micros})


def charge_at_rates(request: ModelRequest, hold: Charge, event: ev.ModelCompleted) -> Charge:
    """What a reply would be charged if it had stated no cost."""
    if event.failed_before_output:
        return charge_failure(hold, "refused")
    rates = None if event.served_unpriced else event.rates or request.rates
    if event.partial_usage is not None:
        return charge_partial(request, hold, event.partial_usage, rates, event.extras)
    return charge_answer(hold, event.usage, rates, event.extras)


def listed_micros(request: ModelRequest, hold: Charge, event: ev.ModelCompleted) -> int | None:
    """The figure that an event keeps beside a stated cost."""
    if event.stated_micros is None:
        return None
    return charge_at_rates(request, hold, event).cost_micros


def rests_on(outcome: ev.ModelCompleted | ev.ModelFailed | None) -> RestsOn:
    """The fact that decides a call's charge."""
    if not isinstance(outcome, ev.ModelCompleted):
        return "refusal" if outcome and outcome.outcome == "refused" else "projection"
    if _is_charged_as_stated(outcome):
        return "stated_cost"
    if outcome.failed_before_output:
        return "refusal"
    if (partial := outcome.partial_usage) is not None:
        return "partial_usage" if partial.input or partial.output else "projection"
    return "usage" if outcome.usage and is_possible(outcome.usage) else "projection"


def substitute_of(
    request: ModelRequest, outcome: ev.ModelCompleted | ev.ModelFailed, charge: Charge
) -> Substitute | None:
    """What a reply shows about its request's model: an unknown price, or that it is not free."""
    if not isinstance(outcome, ev.ModelCompleted):
        return None
    if outcome.served_unpriced and charge.cost_micros is None:
        return Substitute(requested=request.model, unpriced=outcome.served_model)
    if request.rates is not None and request.rates.is_free and charge.cost_micros:
        return Substitute(requested=request.model)
    return None


def needs_rules_2(event: ev.ModelCompleted) -> bool:
    fields = ev.ModelCompleted.model_fields
    return any(getattr(event, name) is not fields[name].default for name in _ADDED_IN_RULES_2)


def _is_charged_as_stated(event: ev.ModelCompleted) -> bool:
    return event.stated_micros is not None and not event.own_price
