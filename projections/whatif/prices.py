"""A run as if its corrected prices had been right from the start, for trying another `max_cost`."""

from collections.abc import Iterator, Sequence

from projections import events as ev
from projections.charges import Charge
from projections.money import Rates, cost_micros
from projections.requests import ModelRequest, ToolRequest
from projections.tool_charges import TOOL_PREFIX

_Call = tuple[str | None, bool, int]  # the sub-run that made it, whether it is a tool, its number


def at_corrected_prices(events: Sequence[ev.Event]) -> Iterator[ev.Event]:
    """The same events, with each correction moved into its call. No log holds them."""
    standing: dict[_Call, ev.Correction] = {}
    only_held: set[_Call] = set()  # the price set their hold, and not their charge
    for event in events:
        if isinstance(event, ev.Correction):
            standing[_call_of(event)] = event
        elif isinstance(event, ev.ModelOutcome | ev.ChildSettled | ev.ToolSettlement):
            standing.pop(_call_of(event), None)  # a later outcome replaces a corrected estimate
            if _ignores_the_price(event):
                only_held.add(_call_of(event))
    by_model = {each.model: each.price for each in standing.values()}
    # A tool that is corrected to nothing keeps a micro-dollar, since a free one has no charge.
    by_tool = {each.model: max(1, each.cost_micros) for each in standing.values() if each.tool}

    for event in events:
        changes: dict[str, object] = {}
        match event:
            case ev.ModelDispatched() if fix := standing.get(_call_of(event)):
                changes = {"request": _priced(event.request, fix.price)}
            case ev.ModelDispatched() if (
                _call_of(event) in only_held and event.request.model in by_model
            ):
                changes = {"request": _priced(event.request, by_model[event.request.model])}
            case ev.ModelCompleted() if fix := standing.get(_call_of(event)):
                rates = fix.price.with_extras_of(event.rates) if event.rates else None
                changes = {"rates": rates, "served_unpriced": False}
            case ev.ChildDispatched() if fix := standing.get(_call_of(event)):
                changes = {"hold": _hold_at(event.hold, fix.price)}
            case ev.ChildSettled() if fix := standing.get(_call_of(event)):
                changes = {
                    "charge": event.charge.model_copy(update={"cost_micros": fix.cost_micros})
                }
            case ev.ToolStarted() | ev.ChildToolStarted() if fix := standing.get(_call_of(event)):
                changes = {"price_micros": max(1, fix.cost_micros)}
            case ev.ToolStarted() | ev.ChildToolStarted() if (
                event.price_micros and _call_of(event) in only_held
            ):
                changes = {
                    "price_micros": by_tool.get(TOOL_PREFIX + event.name, event.price_micros)
                }
            case ev.HaltEvent(request=ToolRequest() as tools):
                prices = {
                    name: by_tool.get(TOOL_PREFIX + name, micros)
                    for name, micros in tools.prices_micros.items()
                }
                changes = {"request": tools.model_copy(update={"prices_micros": prices})}
            case ev.HaltEvent(request=ModelRequest() as request) if request.model in by_model:
                changes = {"request": _priced(request, by_model[request.model])}
            case ev.Correction():
                changes = {"was_micros": event.cost_micros}  # it has nothing left to change
        yield event.model_copy(update=changes) if changes else event


def _ignores_the_price(event: ev.ModelOutcome | ev.ChildSettled | ev.ToolSettlement) -> bool:
    if isinstance(event, ev.ChildSettled):
        return True  # an echo's charge is taken as it stands
    is_refused = event.charge is not None and event.charge.basis == "refused"
    return is_refused or getattr(event, "stated_micros", None) is not None


def _hold_at(hold: Charge, price: Rates) -> Charge:
    """A sub-run's hold at another price. Its echo has the tokens, but not the fees."""
    terms = (hold.input_tokens, price.dearest_input_rate), (hold.output_tokens, price.output)
    return hold.model_copy(update={"cost_micros": cost_micros(terms)})


def _priced(request: ModelRequest, price: Rates) -> ModelRequest:
    return request.model_copy(update={"rates": price.with_extras_of(request.rates)})


def _call_of(
    event: ev.Correction
    | ev.ModelDispatched
    | ev.ModelOutcome
    | ev.ChildDispatched
    | ev.ChildSettled
    | ev.ToolStarted
    | ev.ChildToolStarted
    | ev.ToolSettlement,
) -> _Call:
    is_tool = isinstance(event, ev.ToolStarted | ev.ChildToolStarted | ev.ToolSettlement)
    sub_run = event.run_id if isinstance(event, ev.ChildEvent) else None
    return sub_run, getattr(event, "tool", is_tool), event.call
