"""A run as if its corrected prices had been right from the start, for trying another `max_cost`."""

from collections.abc import Iterator, Sequence

from projections import events as ev
from projections.charges import Charge
from projections.money import Rates, cost_micros
from projections.requests import ModelRequest

_Call = tuple[str | None, int]  # the sub-run that made it, if one did, and its number


def at_corrected_prices(events: Sequence[ev.Event]) -> Iterator[ev.Event]:
    """The same events, with each correction moved into its call. No log holds them."""
    standing: dict[_Call, ev.Correction] = {}
    for event in events:
        if isinstance(event, ev.Correction):
            standing[_call_of(event)] = event
        elif isinstance(event, ev.ChildSettled) and event.tool:
            pass  # its number is not that of a model call
        elif isinstance(event, ev.ModelOutcome | ev.ChildSettled):
            standing.pop(_call_of(event), None)  # a later outcome replaces a corrected estimate
    by_model = {each.model: each.price for each in standing.values()}

    for event in events:
        changes: dict[str, object] = {}
        match event:
            case ev.ModelDispatched() if fix := standing.get(_call_of(event)):
                changes = {"request": _priced(event.request, fix.price)}
            case ev.ModelCompleted() if fix := standing.get(_call_of(event)):
                rates = fix.price.with_extras_of(event.rates) if event.rates else None
                changes = {"rates": rates, "served_unpriced": False}
            case ev.ChildDispatched() if fix := standing.get(_call_of(event)):
                changes = {"hold": _hold_at(event.hold, fix.price)}
            case ev.ChildSettled(tool=False) if fix := standing.get(_call_of(event)):
                changes = {
                    "charge": event.charge.model_copy(update={"cost_micros": fix.cost_micros})
                }
            case ev.HaltEvent(request=ModelRequest() as request) if request.model in by_model:
                changes = {"request": _priced(request, by_model[request.model])}
            case ev.Correction():
                changes = {"was_micros": event.cost_micros}  # it has nothing left to change
        yield event.model_copy(update=changes) if changes else event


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
    | ev.ChildSettled,
) -> _Call:
    return event.run_id if isinstance(event, ev.ChildEvent) else None, event.call
