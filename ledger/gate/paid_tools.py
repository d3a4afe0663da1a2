"""Take the prices of tools from the user, and settle a paid tool that has no outcome."""

from collections.abc import Mapping
from decimal import Decimal
from typing import TypeVar

from ledger.gate.draft import Draft
from projections import events as ev
from projections.money import cost_micros, parse_dollars
from projections.tool_charges import charge_tool
from projections.values import label

Amount = str | Decimal | float  # of dollars
E = TypeVar("E", ev.ToolFinished, ev.ToolReturned, ev.ToolSettled)


def micros_of(what: str, dollars: Amount) -> int:
    """An amount that the user gave, rounded up like any charge."""
    try:
        return cost_micros([(1_000_000, parse_dollars(dollars))])
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None


def prices_in_micros(prices: Mapping[str, Amount]) -> dict[str, int]:
    for name in prices:
        if not isinstance(name, str):
            raise TypeError(f"tool_prices has the key {name!r}; give the tool's name, as text")
    return {label(name): micros_of(f"the price of {name!r}", prices[name]) for name in prices}


def with_charge(draft: Draft, event: E) -> E:
    """The event with what it costs. That of a free tool stays as it is."""
    charge = charge_tool(draft.state.tool_bills.get(event.call), event)
    return event if charge is None else event.model_copy(update={"charge": charge})


def is_chargeable(draft: Draft, call: int) -> bool:
    """Whether a tool with no outcome counts for its price."""
    bill = draft.state.tool_bills.get(call)
    return bill is not None and bill.charge.basis != "refused" and call in draft.state.open_tools


def waive(draft: Draft, call: int) -> None:
    """Charge nothing for an admitted tool that is known never to have run.

    Call it before any outcome is recorded. It writes nothing for a free tool, or a second time.
    """
    if is_chargeable(draft, call):
        draft.add(with_charge(draft, ev.ToolSettled(at=draft.at, call=call, never_ran=True)))


def close_held_tools(draft: Draft) -> None:
    """Charge each paid tool in flight its price. Its real outcome can still replace that."""
    for call in draft.state.held_tools:
        waits = draft.state.open_tools[call].waits_for_a_person  # the run that resumes it pays
        if waits and draft.state.started.key and not draft.state.ended:
            continue  # a later turn may run it, on this hold
        draft.add(with_charge(draft, ev.ToolSettled(at=draft.at, call=call, never_ran=waits)))
