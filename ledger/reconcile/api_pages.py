"""Read the JSON pages of OpenAI's and Anthropic's usage and cost APIs."""

import json
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, timedelta
from decimal import Decimal
from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, AwareDatetime, BaseModel, Field, TypeAdapter, ValidationError

from ledger.log.json_value import nests_deeper_than
from projections.model_names import ANTHROPIC, OPENAI_CHAT, OPENAI_EMBEDDINGS
from projections.money import EXACT
from projections.reconciliation.bill import BilledLine, Bucket, Unit

MAX_NESTING = 20
_EXPECTED = "give the pages of OpenAI's or Anthropic's usage or cost API, as they came"
_BLANK = re.compile(r"[\s\ufeff]*")
_COUNT: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=0, lt=10**18)])
_AMOUNT: TypeAdapter[Decimal] = TypeAdapter(Annotated[Decimal, Field(gt=-(10**12), lt=10**12)])


class BillingApi(NamedTuple):
    """Which of the APIs a page came from."""

    unit: Unit
    families: frozenset[str]


_OPENAI_COST = BillingApi("micros", frozenset({OPENAI_CHAT, OPENAI_EMBEDDINGS}))
_OPENAI_COMPLETIONS = BillingApi("tokens", frozenset({OPENAI_CHAT}))
_OPENAI_EMBEDDINGS = BillingApi("tokens", frozenset({OPENAI_EMBEDDINGS}))
_ANTHROPIC_COST = BillingApi("micros", frozenset({ANTHROPIC}))
_ANTHROPIC_USAGE = BillingApi("tokens", frozenset({ANTHROPIC}))


class _ApiBucket(BaseModel):
    start: AwareDatetime = Field(validation_alias=AliasChoices("start_time", "starting_at"))
    end: AwareDatetime = Field(validation_alias=AliasChoices("end_time", "ending_at"))
    starting_at: object = None  # only Anthropic's has it
    results: list[dict[str, Any]] = Field(validation_alias=AliasChoices("results", "result"))


class _Page(BaseModel):
    data: list[_ApiBucket]
    has_more: bool | None = None


class ReadPage(NamedTuple):
    buckets: list[Bucket]
    is_blank: bool  # it has no result, so it does not say which API it is from


def read_pages(text: str) -> list[ReadPage]:
    """Read one page, an array of pages, or several of either one after another."""
    pages = []
    for number, value in enumerate(_values(text), 1):
        try:
            pages.append(_read_page(_Page.model_validate(value)))
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or f"{first['input']!r:.40}"
            raise ValueError(f"page {number}: {where}: {first['msg']}; {_EXPECTED}") from None
        except KeyError as error:
            raise ValueError(f"page {number}: a result lacks {error}; {_EXPECTED}") from None
    return pages


def buckets_of(pages: Sequence[ReadPage]) -> Iterator[Bucket]:
    """All buckets. A blank page is taken to be from the same APIs as the pages like it."""
    filled = [bucket for page in pages if not page.is_blank for bucket in page.buckets]
    yield from filled
    apis = {(BillingApi(each.unit, each.families), _is_daily(each)) for each in filled}
    for bucket in (bucket for page in pages if page.is_blank for bucket in page.buckets):
        likely = [
            api
            for api, is_daily in apis
            if api.families <= bucket.families and is_daily == _is_daily(bucket)
        ]
        for unit, families in likely or [BillingApi(bucket.unit, bucket.families)]:
            yield bucket._replace(unit=unit, families=families)


def _is_daily(bucket: Bucket) -> bool:
    return bucket.end - bucket.start > timedelta(hours=1)


def _values(text: str) -> Iterator[object]:
    decoder, place = json.JSONDecoder(parse_float=Decimal), 0
    too_deep = ValueError(f"its JSON nests deeper than {MAX_NESTING} levels; {_EXPECTED}")
    while (blank := _BLANK.match(text, place)) and blank.end() < len(text):
        try:
            value, place = decoder.raw_decode(text, blank.end())
        except RecursionError:
            raise too_deep from None
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno}: bad JSON ({error.msg}); {_EXPECTED}") from None
        if nests_deeper_than(value, MAX_NESTING):
            raise too_deep
        yield from value if isinstance(value, list) else [value]


def _read_page(page: _Page) -> ReadPage:
    apis = {_api_of(result) for bucket in page.data for result in bucket.results}
    if len(apis) > 1:
        raise ValueError(f"one page mixes the results of several APIs; {_EXPECTED}")
    buckets, last = [], max((bucket.end for bucket in page.data), default=None)
    for each in page.data:
        if not timedelta(0) < each.end - each.start <= timedelta(hours=25):
            raise ValueError(
                f"a bucket runs from {each.start} to {each.end}; export with bucket_width 1d or 1h"
            )
        api = next(iter(apis), _ANTHROPIC_COST if each.starting_at else _OPENAI_COST)
        buckets.append(
            Bucket(
                *api,
                each.start.astimezone(UTC),
                each.end.astimezone(UTC),
                tuple(_line(api, result) for result in each.results),
                frozenset(name for result in each.results for name in _group(result)),
                has_more=bool(page.has_more) and each.end == last,
            )
        )
    return ReadPage(buckets, is_blank=not apis)


def _api_of(result: dict[str, Any]) -> BillingApi:
    match result:
        case {"object": "organization.usage.completions.result"}:
            return _OPENAI_COMPLETIONS
        case {"object": "organization.usage.embeddings.result"}:
            return _OPENAI_EMBEDDINGS
        case {"amount": dict()}:
            return _OPENAI_COST
        case {"object": str(kind)}:
            raise ValueError(f"{kind:.60} has no tokens or cost to compare; give the costs export")
        case {"uncached_input_tokens": _}:
            return _ANTHROPIC_USAGE
        case {"amount": _, "currency": _}:
            return _ANTHROPIC_COST
        case {"input_tokens": _, "output_tokens": _}:
            return _OPENAI_COMPLETIONS
    raise ValueError(f"a result has neither tokens nor an amount; {_EXPECTED}")


def _line(api: BillingApi, result: dict[str, Any]) -> BilledLine:
    item = result.get("model")
    if api == _OPENAI_COST:
        amount = _micros(result["amount"]["value"], result["amount"].get("currency"), 6)
        item = model_of_line_item(str(result.get("line_item") or ""))
    elif api == _ANTHROPIC_COST:
        amount = _micros(result["amount"], result["currency"], 4)  # in cents
        item = item or result.get("description") or result.get("cost_type")
    else:
        amount = Decimal(sum(map(_COUNT.validate_python, _token_counts(api, result))))
    return BilledLine(str(item) if item else None, amount, repr(sorted(_group(result).items())))


def _token_counts(api: BillingApi, result: dict[str, Any]) -> list[object]:
    if api == _OPENAI_EMBEDDINGS:
        return [result["input_tokens"]]
    if api == _OPENAI_COMPLETIONS:  # whose input includes the cache
        return [result["input_tokens"], result["output_tokens"]]
    written = result.get("cache_creation") or result.get("cache_creation_input_tokens")
    cached = [result.get("cache_read_input_tokens")]
    cached += written.values() if isinstance(written, dict) else [written]
    return [result["uncached_input_tokens"], result["output_tokens"], *filter(None, cached)]


def _micros(amount: object, currency: object, places: int) -> Decimal:
    if str(currency or "usd").lower() != "usd":
        raise ValueError(f"an amount is in {currency!s:.20}; give an export in US dollars")
    return EXACT.scaleb(_AMOUNT.validate_python(amount), places)


def _group(result: dict[str, Any]) -> dict[str, object]:
    """The fields that a result was grouped by."""
    return {
        name: value
        for name, value in result.items()
        if isinstance(value, str | bool) and not name.endswith(("amount", "_tokens", "_requests"))
    }


def model_of_line_item(line_item: str) -> str:
    """The model in one of OpenAI's line items, such as "batch | gpt-4o audio, cached input"."""
    item = line_item.rpartition("|")[2].partition(",")[0].strip()
    return re.sub(r" (text|audio|image)$", "", item)
