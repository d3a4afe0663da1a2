"""Keep the calls that went to another provider off a bill."""

from collections import defaultdict
from collections.abc import Sequence

from projections.model_names import maker
from projections.reconciliation.bill import Bucket
from projections.reconciliation.rows import Booked


def split_by_provider(
    buckets: Sequence[Bucket], booked: Sequence[Booked], named: str | None
) -> tuple[list[Booked], list[Booked]]:
    """The calls that can be on the bill, and those that another provider bills.

    Unless a provider is `named`, OpenAI's and Anthropic's models are taken to be on their maker's
    bill. But a CSV may be a reseller's, and is taken to be if only that one served those models.
    A call with no recorded provider is left to its model's name.
    """
    sellers: dict[str | None, set[str]] = defaultdict(set)
    for calls in booked:
        if calls.provider:
            sellers[_maker(calls)].add(calls.provider)
    is_from_maker = any(bucket.is_from_maker for bucket in buckets)
    kept: list[Booked] = []
    others: list[Booked] = []
    for calls in booked:
        biller = _maker(calls)
        if not is_from_maker and len(sellers[biller]) == 1:
            biller = None
        biller = named or biller
        (others if biller and calls.provider not in (None, biller) else kept).append(calls)
    return kept, others


def _maker(calls: Booked) -> str | None:
    return maker(calls.served_model or "") or maker(calls.model)
