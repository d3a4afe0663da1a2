"""What a settled call costs at another price. `reprice` and the audit both ask here.

A correction changes money only. Tokens stay, and so do the rates of fees, such as a web search's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from projections import events as ev
from projections.calls import Calls, ModelCall, ToolCall
from projections.charges import project
from projections.imported import ImportedRun, cost_at
from projections.limits import Limits
from projections.money import Rates
from projections.run_state import OpenCall
from projections.state import charge_of
from projections.tool_charges import PER_CALL, TOOL_PREFIX

# Why a call cannot be given another price.
Obstacle = Literal["stated_cost", "no_outcome", "no_usage", "several_models", "other_model"]
_ABOUT_CHARGES = (
    ev.ModelDispatched | ev.ModelOutcome | ev.ToolStarted | ev.ToolSettlement | ev.CallRepriced
) | ev.Amendment


class Repricing(NamedTuple):
    """The facts of a correction, under the names that `call.repriced` has for them."""

    was_micros: int | None
    cost_micros: int
    estimated: bool = False
    outcome_saw: Mapping[str, int] = {}


@dataclass
class CorrectableCalls:
    """A run's calls, or its imported steps, as they now stand. It takes events that fold."""

    limits: Limits  # those that the run began with
    gated: Calls = field(default_factory=Calls)
    imported: ImportedRun = field(default_factory=ImportedRun)

    def take(self, version: int, event: ev.Event) -> None:
        if isinstance(event, ev.StepImported):
            self.imported.take(event.model_copy(update={"tools": ()}))  # to spare memory
        elif isinstance(event, ev.CallRepriced) and self.imported.latest:
            self.imported.take(event)
        elif isinstance(event, _ABOUT_CHARGES):
            self.gated.take(version, event)

    def models_of(self, number: int) -> tuple[str | None, str | None]:
        """The model that a call asked for, and the one that served it. None is unknown."""
        if (call := self.gated.models.get(number)) is not None:
            served = getattr(call.outcome, "served_model", None)
            return call.dispatched.request.model, served
        step = self.imported.latest.get(number)
        return step.model if step else None, None

    def was_charged_as_asked(self, number: int) -> bool:
        """Whether the requested name's price was chosen over the served one's, as on Azure."""
        call = self.gated.models[number]
        return (
            isinstance(call.outcome, ev.ModelCompleted)
            and call.dispatched.request.rates is not None
            and call.outcome.rates is None
            and not call.outcome.served_unpriced
        )

    def repricing(
        self, number: int, model: str, price: Rates, *, is_tool: bool
    ) -> Repricing | Obstacle:
        """What the call costs now, and what it would cost if `model` had this price."""
        if is_tool:
            return _of_a_tool(self.gated.tools[number], model, price)
        if model not in self.models_of(number):
            return "other_model"
        if number in self.gated.models:
            return _of_a_call(self.gated.models[number], price, self.limits)
        return _of_a_step(
            self.imported.as_imported[number], self.imported.latest[number].cost_micros, price
        )


def _of_a_call(call: ModelCall, price: Rates, limits: Limits) -> Repricing | Obstacle:
    sent, outcome, limits = call.dispatched, call.outcome, call.sent_under(limits)
    if outcome is None:
        return "no_outcome"
    hold = project(sent.request, limits)
    charge = charge_of(OpenCall(sent, hold, hold), outcome)
    is_estimated = charge.basis == "estimated"
    if is_estimated and sent.request.opaque:
        return "no_usage"
    if isinstance(outcome, ev.ModelCompleted):
        if outcome.stated_micros is not None and not outcome.own_price:
            return "stated_cost"
        if _has_several_models(outcome.extras):
            return "several_models"
        rates = price.with_extras_of(outcome.rates or sent.request.rates)
        rates = rates.with_stand_ins(outcome.extras)
        outcome = outcome.model_copy(update={"rates": rates, "served_unpriced": False})
    request = sent.request.model_copy(update={"rates": price.with_extras_of(sent.request.rates)})
    hold = project(request, limits)
    again = charge_of(OpenCall(sent.model_copy(update={"request": request}), hold, hold), outcome)
    if again.cost_micros is None:
        return "no_usage"
    was_micros = call.correction.cost_micros if call.correction else charge.cost_micros
    return Repricing(was_micros, again.cost_micros, is_estimated, outcome.saw)


def _of_a_tool(tool: ToolCall, model: str, price: Rates) -> Repricing | Obstacle:
    if model != TOOL_PREFIX + tool.started.name or PER_CALL not in price.extras:
        return "other_model"
    if tool.bill is None or tool.settlement is None:
        return "no_outcome"
    if getattr(tool.settlement, "stated_micros", None) is not None:
        return "stated_cost"
    charge = tool.bill.charge
    cost_micros = 0 if charge.basis == "refused" else int(price.extras[PER_CALL])
    is_estimated = charge.basis == "estimated"
    return Repricing(charge.cost_micros, cost_micros, is_estimated, tool.settlement.saw)


def _of_a_step(step: ev.StepImported, was_micros: int | None, price: Rates) -> Repricing | Obstacle:
    if step.counted_in is not None:
        return Repricing(0, 0)  # another run bears its usage
    if step.states_its_cost:
        return "stated_cost"
    if step.rates is not None and _has_several_models(step.rates.extras):
        return "several_models"
    cost_micros = cost_at(step, price)
    return "no_usage" if cost_micros is None else Repricing(was_micros, cost_micros)


def _has_several_models(extras: Mapping[str, object]) -> bool:
    """Whether a second model did part of the work, so that no one price covers the tokens."""
    return any(unit.endswith(" premium") for unit in extras)
