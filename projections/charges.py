"""What a model call holds while it is in flight, and what it is charged when it ends.

Unknown is never zero: a call that may have been billed, and has no usable report, costs its
projection.
"""

from collections.abc import Mapping
from decimal import Decimal
from typing import Literal, NamedTuple, Self

from projections.limits import Limits
from projections.money import Rates, Usage, cost_micros
from projections.requests import Margin, ModelRequest
from projections.values import Value, keeps_last_result, saturate

# A gateway gave up on the answer, which the model may still have written and billed.
AMBIGUOUS_STATUSES = frozenset({502, 504})
# The same from LiteLLM (408), AWS's load balancer (460), nginx (499), Cloudflare and others.
AMBIGUOUS_STATUSES_2 = AMBIGUOUS_STATUSES | {408, 460, 499, 520, 522, 524, 527, 598, 599}


_NO_MARGIN = Margin()


class Charge(Value):
    """Tokens and money for one call. A `cost_micros` of None is unknown."""

    basis: Literal["held", "reported", "estimated", "refused"]
    input_tokens: int
    output_tokens: int
    cost_micros: int | None
    cached_input_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


class Totals(NamedTuple):
    """A sum of charges. It stays exact here, and saturates where it is stored or shown."""

    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0
    cost_micros: int = 0
    unpriced_calls: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def plus(self, charge: Charge, times: int = 1) -> Self:
        """Add a charge, or with `times=-1` take it away again."""
        unpriced = 1 if charge.cost_micros is None else 0
        return type(self)(
            self.input_tokens + times * charge.input_tokens,
            self.cached_input_tokens + times * charge.cached_input_tokens,
            self.output_tokens + times * charge.output_tokens,
            self.cost_micros + times * (charge.cost_micros or 0),
            self.unpriced_calls + times * unpriced,
        )

    def corrected(self, was_micros: int | None, cost_micros: int) -> Self:
        """Give one of the calls another cost."""
        return self._replace(
            cost_micros=self.cost_micros + cost_micros - (was_micros or 0),
            unpriced_calls=self.unpriced_calls - (was_micros is None),
        )


def output_cap(request: ModelRequest, limits: Limits) -> int | None:
    """The cap that the call is sent with: the request's own, set or lowered by the limits."""
    own = limits.max_output_tokens_per_call if limits.enforce else None
    imposed = request.imposed_cap
    limit = min(own, imposed) if own and imposed else own or imposed
    if not limit:
        return request.output_cap
    allowed = max(limit, request.least_output_cap)
    return allowed if request.output_cap is None else min(request.output_cap, allowed)


@keeps_last_result
def project(request: ModelRequest, limits: Limits) -> Charge:
    """The worst case of a call: its input estimate and its output cap, at the dearest rates."""
    margin = request.margin or _NO_MARGIN
    input_tokens = request.input_tokens + margin.added_input_tokens
    # A cap that is only observed is still the best guess for a request that has none.
    cap = output_cap(request, limits)
    capped_tokens = (
        (limits.max_output_tokens_per_call or 0) if cap is None else cap
    ) * request.choices
    output_tokens = saturate(max(capped_tokens, margin.least_output_tokens))
    rates, cost = request.rates, None
    if rates is not None:
        terms = [(input_tokens, rates.dearest_input_rate), (output_tokens, rates.output)]
        cost = cost_micros(terms + _extra_terms(request.extras, rates))
    if cost is not None and request.margin is not None:
        nanos = cost * margin.cost_percent * 10
        nanos += (input_tokens + output_tokens) * margin.nanos_per_token
        cost = saturate(-(-nanos // 1_000))
    return Charge(
        basis="held",
        input_tokens=saturate(input_tokens),
        output_tokens=output_tokens,
        cost_micros=cost,
    )


def is_possible(usage: Usage) -> bool:
    """Whether reported counts can be true: none is negative, and the cache is part of the input."""
    counts = (usage.input, usage.output, usage.cached_input, usage.cache_write)
    return min(counts) >= 0 and usage.cached_input + usage.cache_write <= usage.input


def dearest_reading(usage: Usage) -> Usage:
    """Explain an input count that is below its own cached part: it left the cache out."""
    cache = usage.cached_input + usage.cache_write
    if 0 <= usage.input < cache:
        return usage.model_copy(update={"input": usage.input + cache})
    return usage


def charge_partial(
    request: ModelRequest,
    hold: Charge,
    known: Usage,
    rates: Rates | None,
    extras: Mapping[str, int],
) -> Charge:
    """Charge the part of the usage that is known, and the projection for the rest.

    With an input, the output may have run on to the cap. Without one, the output is final, if any.
    """
    if not is_possible(known):
        return _estimate(hold)
    is_output_final = known.output and not known.input
    output = known.output if is_output_final else max(known.output, hold.output_tokens)
    # A provider's own tools add input after the first count.
    is_input_final = known.input and not request.unbounded
    guessed = 0 if is_input_final else max(0, hold.input_tokens - known.input)
    usage = known.model_copy(update={"input": known.input + guessed, "output": output})
    if rates is not None and not known.input:
        may_write = request.rates is None or request.rates.cache_write is not None
        rates = rates.model_copy(update={"input": rates.dearest_input_rate}) if may_write else rates
    return _estimate(charge_answer(hold, usage, rates, extras))


def charge_answer(
    hold: Charge, usage: Usage | None, rates: Rates | None, extras: Mapping[str, int]
) -> Charge:
    """Charge an answer for its usage, or for its projection if that is missing or impossible."""
    if usage is None or not is_possible(usage):
        return _estimate(hold)
    cost = None
    if rates is not None:
        terms = [
            (usage.input - usage.cached_input - usage.cache_write, rates.input),
            (usage.cached_input, rates.cached_input_rate),
            (usage.cache_write, rates.cache_write_rate),
            (usage.output, rates.output),
        ]
        cost = cost_micros(terms + _extra_terms(extras, rates))
    return Charge(
        basis="reported",
        input_tokens=saturate(usage.input),
        output_tokens=saturate(usage.output),
        cost_micros=cost,
        cached_input_tokens=saturate(usage.cached_input),
        cache_write_tokens=saturate(usage.cache_write),
    )


def charge_failure(hold: Charge, outcome: Literal["refused", "ambiguous"]) -> Charge:
    """Charge a failed call: nothing if refused, and its projection if it may have been billed."""
    if outcome == "ambiguous":
        return _estimate(hold)
    return Charge(basis="refused", input_tokens=0, output_tokens=0, cost_micros=0)


def outcome_of_status(status: int, rules: int = 2) -> Literal["refused", "ambiguous"]:
    """Whether a call that ended with this HTTP error status may have been billed."""
    ambiguous = AMBIGUOUS_STATUSES if rules < 2 else AMBIGUOUS_STATUSES_2
    return "ambiguous" if status in ambiguous else "refused"


def overrun(hold: Charge, charge: Charge) -> tuple[int, int]:
    """How many tokens and micro-dollars a call used beyond its projection."""
    over_tokens = saturate(max(0, charge.tokens - hold.tokens))
    if charge.cost_micros is None or hold.cost_micros is None:
        return over_tokens, 0
    return over_tokens, max(0, charge.cost_micros - hold.cost_micros)


def _estimate(hold: Charge) -> Charge:
    return hold.model_copy(update={"basis": "estimated"})


def _extra_terms(extras: Mapping[str, int], rates: Rates) -> list[tuple[int, Decimal]]:
    if not extras:
        return []
    return [(count, rates.extras[unit]) for unit, count in extras.items() if unit in rates.extras]
