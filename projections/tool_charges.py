"""What a paid tool holds while it runs, and what it is charged when it ends.

Unknown is never zero: a tool costs its price unless its caller states the real figure, or it is
known never to have run.
"""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from projections import events as ev
from projections.charges import Charge
from projections.money import Rates
from projections.requests import ToolRequest

TOOL_PREFIX = "tool:"  # before a tool's name, where it stands among models
PER_CALL = "calls"  # the extra that holds a tool's price in a correction


class ToolBill(NamedTuple):
    """A tool call's price, and what the call counts for so far."""

    price_micros: int
    charge: ev.ToolCharge

    def corrected(self, cost_micros: int) -> "ToolBill":
        return self._replace(charge=self.charge.model_copy(update={"cost_micros": cost_micros}))


def as_rates(price_micros: int) -> Rates:
    """A tool's price, in the form that a correction keeps."""
    return Rates(input=Decimal(0), output=Decimal(0), extras={PER_CALL: Decimal(price_micros)})


def tool_request(names: Iterable[str], prices_micros: Mapping[str, int]) -> ToolRequest:
    """The request to start these tools, with the prices of those that are not free."""
    names = tuple(names)
    paid = {name: micros for name in names if (micros := prices_micros.get(name))}
    return ToolRequest(names=names, prices_micros=paid)


def request_of(event: ev.ToolStarted | ev.ChildToolStarted) -> ToolRequest:
    return _request_for_one(event.name, event.price_micros)


@lru_cache(maxsize=256)
def _request_for_one(name: str, price_micros: int) -> ToolRequest:
    return tool_request([name], {name: price_micros})


def hold_tool(price_micros: int) -> ToolBill:
    return ToolBill(price_micros, ev.ToolCharge(basis="held", cost_micros=price_micros))


def charge_tool(bill: ToolBill | None, event: ev.ToolSettlement) -> ev.ToolCharge | None:
    """What the facts in `event` cost, whatever it claims. None if they change nothing."""
    if not isinstance(event, ev.ToolSettled) and (stated := event.stated_micros) is not None:
        over = max(0, stated - (bill.price_micros if bill else 0))
        return ev.ToolCharge(basis="reported", cost_micros=stated, overrun_micros=over)
    if bill is None:
        return None
    if isinstance(event, ev.ToolSettled):
        if event.never_ran:
            return ev.ToolCharge(basis="refused", cost_micros=0)
        return ev.ToolCharge(basis="estimated", cost_micros=bill.price_micros, provisional=True)
    if event.outcome == "tool_result":
        return ev.ToolCharge(basis="reported", cost_micros=bill.price_micros)
    if bill.charge.basis == "refused":
        return None  # the error only says that it did not run
    may_return = isinstance(event, ev.ToolFinished) and event.overdue
    return ev.ToolCharge(basis="estimated", cost_micros=bill.price_micros, provisional=may_return)


def without_tokens(charge: ev.ToolCharge) -> Charge:
    """A tool's charge, in the form in which totals add it to those of model calls."""
    return Charge(
        basis=charge.basis, input_tokens=0, output_tokens=0, cost_micros=charge.cost_micros
    )
