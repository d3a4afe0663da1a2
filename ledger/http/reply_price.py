"""Find the rates that a reply is charged at."""

from collections.abc import Mapping
from datetime import datetime

from ledger.http.request_reader import RequestReader, priced_extras, used_extras
from ledger.prices import BilledUsage, PriceList
from ledger.providers.base import Reply
from projections.money import Rates


def price_reply(
    prices: PriceList, request: RequestReader, reply: Reply, at: datetime
) -> tuple[Rates | None, Mapping[str, int]]:
    """The rates for a reply, and its extras with or without a price."""
    if request.wire is None:
        return None, {}
    used = used_extras(reply.extras)
    if reply.shares:
        return prices.billed_in_shares(request.price_query, reply.shares, reply.extras, at)
    billed_usage = BilledUsage(reply.usage, reply.served_model, reply.variant, used)
    rates = prices.billed(request.price_query, billed_usage, at)
    return rates, {**reply.extras, **priced_extras(used, rates)}
