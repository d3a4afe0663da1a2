"""Turn what a reply says into the facts that it is charged on: usage, rates and a stated cost."""

import re
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from ledger.gate.call_results import ModelReply
from ledger.http.request_reader import priced_extras, used_extras
from ledger.log.json_value import JsonValue
from ledger.prices import BilledUsage, PriceList, PriceQuery
from ledger.providers.base import Reply, WireFormat, count, dig
from ledger.providers.stated_cost import StatedCost
from projections.charges import dearest_reading, is_possible, outcome_of_status
from projections.model_names import is_same_model
from projections.money import Rates, Usage
from projections.requests import ModelRequest
from projections.values import label

_NO_COUNTS = Usage(input=0, output=0)
_TIMED_OUT = re.compile(r"time[d_ ]*out|deadline", re.IGNORECASE)
# An Azure deployment has any name, so its reply always seems to come from another model.
_DEPLOYMENT = re.compile(r"/deployments/|\.azure(-api)?\.(com|net)\b")
# Extras that are a part of the input, and so are known once the input is.
_INPUT_EXTRAS = ("cache_write_", "input_")
_FREE_TIER = ":free"
_GATEWAY_FEE = "gateway_fee_micros"


class PricedCall(NamedTuple):
    """An admitted call, with all that is needed to price its reply."""

    prices: PriceList
    wire: WireFormat
    query: PriceQuery
    request: ModelRequest
    at: datetime


def price_by_rules_1(call: PricedCall, reply: Reply, kept: JsonValue) -> ModelReply:
    """Take the counts as they stand, at the requested model's price."""
    rates, extras = _rates_and_extras(call, call.query, reply)
    return ModelReply(kept, reply.usage, rates, extras, reply.served_model)


def price_reply(
    call: PricedCall, reply: Reply, stated: StatedCost | None, kept: JsonValue
) -> ModelReply:
    """The facts to charge a reply on."""
    usage, partial = _whole_or_partial(call, reply)
    given = ModelReply(kept, usage, served_model=reply.served_model)
    if stated is not None and not stated.micros and usage is None:
        stated = None  # it is as empty as the counts beside it
    if stated is None and _failed_before_output(reply):
        return given._replace(usage=None, failed_before_output=True)

    query, is_substitute, is_own = _served(call, reply, stated)
    extras = dict(reply.extras)
    if call.prices.lacks_priority_rates(query, reply.variant):
        extras["priority_tier"] = 1
    if usage is None:
        if partial is None and not is_substitute:
            return _with_stated(given._replace(extras=extras), stated, is_own=False)
        partial = partial or _NO_COUNTS
        for unit, held in call.request.extras.items():
            if not (partial.input and unit.startswith(_INPUT_EXTRAS)):
                extras[unit] = max(held, extras.get(unit, 0))
    counted = usage or partial
    if counted is not None and not counted.input and usage is None:
        counted = counted.model_copy(update={"input": call.request.input_tokens})
    priced = reply._replace(usage=counted, extras=extras, shares=reply.shares if usage else ())
    rates, charged_extras = _rates_and_extras(call, query, priced)
    given = given._replace(
        rates=rates and rates.with_stand_ins(charged_extras),
        extras=charged_extras,
        partial_usage=partial,
        served_unpriced=is_substitute and rates is None,
    )
    # Without usage, the user's price has nothing to apply to.
    return _with_stated(given, stated, is_own=is_own and usage is not None)


def _whole_or_partial(call: PricedCall, reply: Reply) -> tuple[Usage | None, Usage | None]:
    """A reply's usage if it is whole, or else what is known of it. A zero is often a blank."""
    if reply.usage is None:
        early = reply.early_usage and dearest_reading(reply.early_usage)
        if early is None or not early.input or not is_possible(early):
            return None, None
        return (early, None) if reply.error and not reply.has_output else (None, early)
    usage = dearest_reading(reply.usage)
    if usage == _NO_COUNTS:
        return usage if reply.is_unbilled else None, None
    if not is_possible(usage):
        return usage, None
    lacks_input = not usage.input and not call.wire.omits_cached_input
    lacks_output = not usage.output and reply.has_output and call.request.output_cap != 0
    return (None, usage) if lacks_input or lacks_output else (usage, None)


def _failed_before_output(reply: Reply) -> bool:
    """Whether an error with status 200 stands for an error status that is not billed."""
    counts = reply.usage or reply.early_usage or _NO_COUNTS
    if not reply.error or reply.has_output or counts != _NO_COUNTS:
        return False
    said = str(dig(reply.error, "code"))
    status = int(said) if re.fullmatch("[0-9]{3}", said) else count(dig(reply.error, "status"))
    is_ambiguous = status is not None and outcome_of_status(status) == "ambiguous"
    return not is_ambiguous and not _TIMED_OUT.search(str(reply.error))


def _served(
    call: PricedCall, reply: Reply, stated: StatedCost | None
) -> tuple[PriceQuery, bool, bool]:
    """Whose price applies, whether that is another model, and whether the user gave that price."""
    query, own = call.query, call.prices.own_names
    served = label(reply.served_model or query.model)
    has_own_price = call.prices.own_price(query.model) is not None
    if reply.shares:
        return query, False, has_own_price
    if served in own:
        return query._replace(model=served), not is_same_model(served, query.model), True
    # A free tier's price is not that of the paid model behind it.
    own = [name for name in own if name.endswith(_FREE_TIER) == served.endswith(_FREE_TIER)]
    has_left_free_tier = query.model.endswith(_FREE_TIER) and stated and stated.micros
    is_priced_deployment = has_own_price and _DEPLOYMENT.search(query.address or "")
    if (is_same_model(served, query.model) and not has_left_free_tier) or is_priced_deployment:
        return query, False, has_own_price
    alias = next((name for name in own if is_same_model(name, served)), None)
    return query._replace(model=alias or served), True, alias is not None


def _rates_and_extras(
    call: PricedCall, query: PriceQuery, reply: Reply
) -> tuple[Rates | None, Mapping[str, int]]:
    """The rates for a reply, and its extras with or without a price."""
    if reply.shares:
        return call.prices.billed_in_shares(query, reply.shares, reply.extras, call.at)
    used = used_extras(reply.extras)
    billed_usage = BilledUsage(reply.usage, reply.served_model, reply.variant, used)
    rates = call.prices.billed(query, billed_usage, call.at)
    return rates, {**reply.extras, **priced_extras(used, rates)}


def _with_stated(given: ModelReply, stated: StatedCost | None, *, is_own: bool) -> ModelReply:
    if stated is None:
        return given
    if stated.is_whole:
        return given._replace(stated_micros=stated.micros, own_price=is_own)
    rates = given.rates
    if rates is not None and stated.micros and not is_own:
        rates = rates.model_copy(update={"extras": {**rates.extras, _GATEWAY_FEE: Decimal(1)}})
    return given._replace(rates=rates, extras={**given.extras, _GATEWAY_FEE: stated.micros})
