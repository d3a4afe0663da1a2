"""How far a call went beyond what its request foretold, and what later holds add for that."""

from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from projections.charges import Charge, charge_answer
from projections.events import ModelCompleted, ModelDispatched
from projections.money import EXACT, Usage
from projections.requests import Margin, ModelRequest
from projections.values import saturate

REMEMBERED_EXCESSES = 50
# More than this is taken for a mistake. It is charged, but must not shut other runs out.
_MOST_BELIEVABLE_TOKENS = 10**8


class Excess(NamedTuple):
    """What one answered call showed about its model. A figure of 0 showed nothing."""

    model: str
    input_method: str
    unbounded: bool
    added_input_tokens: int  # above the estimate
    uncapped_output_tokens: int  # all of its output, if that passed the cap
    cost_percent: int  # of what its usage costs at the held rates, if over 100
    held_output_rate: str  # which that percentage is measured against
    nanos_per_token: int  # what it cost, if it was held as free


def can_teach(charge: Charge) -> bool:
    """Whether later estimates may rest on this charge's token counts."""
    return charge.basis == "reported" and charge.tokens <= _MOST_BELIEVABLE_TOKENS


def excess_of(sent: ModelDispatched, answer: ModelCompleted, charge: Charge) -> Excess | None:
    """What a call adds to later holds, if anything. Its own margin is left out of the measure."""
    request, rates = sent.request, sent.request.rates
    if not can_teach(charge) or request.input_method not in ("bytes", "anchored"):
        return None
    cap, percent, nanos = sent.max_output_tokens, 0, 0
    is_uncapped = cap is not None and charge.output_tokens > cap * request.choices
    if rates is not None and charge.cost_micros and answer.usage is not None:
        usage = Usage(input=charge.input_tokens, output=charge.output_tokens)
        dearest = rates.model_copy(update={"input": rates.dearest_input_rate})
        foretold = charge_answer(charge, usage, dearest, request.extras).cost_micros
        if not foretold:
            nanos = _divided_up(charge.cost_micros * 1_000, charge.tokens or 1)
        elif charge.cost_micros > foretold + 1:  # a stated cost may round the other way
            percent = _divided_up(charge.cost_micros * 100, foretold)
    added = max(0, charge.input_tokens - request.input_tokens)
    if not (added or is_uncapped or percent or nanos):
        return None
    return Excess(
        request.model,
        request.input_method,
        request.unbounded,
        added,
        charge.output_tokens if is_uncapped else 0,
        percent,
        str(rates.output if rates else 0),
        nanos,
    )


def margin_for(request: ModelRequest, excesses: Iterable[Excess]) -> Margin | None:
    """The worst of each figure among earlier calls to the request's model.

    A call with server-side tools says nothing about one without them.
    """
    alike = [
        each
        for each in excesses
        if each.model == request.model and (request.unbounded or not each.unbounded)
    ]
    if not alike:
        return None
    # An anchored estimate already holds what the provider added to the request that it rests on.
    added = [each.added_input_tokens for each in alike if each.input_method == request.input_method]
    is_free = request.rates is not None and request.rates.is_free
    margin = Margin(
        added_input_tokens=max(added, default=0),
        least_output_tokens=max(each.uncapped_output_tokens for each in alike),
        cost_percent=max(100, *(_cost_percent(each, request) for each in alike)),
        nanos_per_token=max(each.nanos_per_token for each in alike) if is_free else 0,
    )
    return None if margin == Margin() else margin


def _cost_percent(excess: Excess, request: ModelRequest) -> int:
    """A price that has been raised since already covers that much of the excess."""
    then = Decimal(excess.held_output_rate)
    if request.rates is None or request.rates.output <= then:
        return excess.cost_percent
    share = EXACT.divide(EXACT.multiply(excess.cost_percent, then), request.rates.output)
    return int(EXACT.to_integral_value(share))


def _divided_up(amount: int, by: int) -> int:
    return saturate(-(-amount // by))
