"""Fetch genai-prices' feed when a person asks, and keep it in a file for later processes."""

import json
import os
import re
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, date, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import AwareDatetime

from ledger.catalogue.names import rules_of
from ledger.errors import LedgerError
from projections.money import parse_dollars
from projections.values import Value

if TYPE_CHECKING:
    from genai_prices.types import Provider

FILE_VARIABLE = "HALTLEDGER_PRICES"
MAX_BYTES = 16 * 2**20
_MAX_SECONDS = 60
_DATE = re.compile(r"(20\d\d)-?([01]\d)-?([0-3]\d)(?!\d)")


class _Kept(Value):
    fetched_at: AwareDatetime
    modified_at: AwareDatetime | None  # by the server's word
    origin: str
    beside_version: str  # of the genai-prices that was installed
    feed: str


class Update(NamedTuple):
    kept: _Kept
    providers: "list[Provider]"


_path_of = lru_cache(maxsize=1)(Path)  # every look-up of a price asks for it


def update_path() -> Path:
    folder = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    named = os.environ.get(FILE_VARIABLE) or os.path.join(folder, "haltledger", "prices.json")
    return _path_of(os.path.expanduser(named))


def bundled_version() -> str:
    from genai_prices import __version__

    return __version__


def read_update(path: Path) -> Update:
    """A damaged file is an error: falling back would charge older prices without a word."""
    try:
        with path.open("rb") as file:
            kept = _Kept.model_validate_json(file.read(3 * MAX_BYTES))  # escaping lengthens a feed
        return Update(kept, _parse(kept.feed))
    except (OSError, ValueError, LedgerError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is damaged"
        raise LedgerError(
            f"cannot use the price update in {path}: {cause}; "
            "delete it, or fetch it again with: haltledger prices --update"
        ) from None


def is_superseded(update: Update, bundled: "list[Provider]") -> bool:
    """Whether genai-prices was upgraded after the update, to data that is not plainly older."""
    then, now = (
        [int(number) for number in re.findall(r"\d+", version)[:3]]
        for version in (update.kept.beside_version, bundled_version())
    )
    return now > then and _newest_model(bundled) >= _newest_model(update.providers)


def fetch_update(url: str | None, now: datetime) -> Update:
    """Download, check and keep the feed. If anything is wrong, the prices stay as they were."""
    from genai_prices.data import providers as bundled
    from genai_prices.update_prices import DEFAULT_UPDATE_URL

    kept = _download(DEFAULT_UPDATE_URL if url is None else url, now)
    update, path = Update(kept, _parse(kept.feed)), update_path()
    earlier = None
    with suppress(LedgerError):  # a missing or damaged one is replaced
        earlier = read_update(path)
    if _is_older(update, bundled, None) or (
        earlier and _is_older(update, earlier.providers, earlier.kept.modified_at)
    ):
        raise LedgerError(
            f"the prices at {kept.origin} are older than those in use, which stay; "
            "give the --url of a current feed"
        )
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(kept.model_dump_json().encode())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise LedgerError(
            f"cannot write {path}: {error.strerror}; set {FILE_VARIABLE} to a writable file"
        ) from None
    return update


def _download(url: str, now: datetime) -> _Kept:
    """`UpdatePrices.fetch` would read a reply of any size, and gives back nothing to keep."""
    import httpx2

    content, deadline = bytearray(), time.monotonic() + _MAX_SECONDS
    try:
        with httpx2.stream("GET", url, timeout=10) as reply:
            origin = f"{reply.url.scheme}://{reply.url.netloc.decode()}"  # the rest may be secret
            if reply.status_code != httpx2.codes.OK:
                raise LedgerError(
                    f"{origin} answered {reply.status_code}; check the --url, or try again later"
                )
            for chunk in reply.iter_bytes():
                content += chunk
                if len(content) > MAX_BYTES or time.monotonic() > deadline:
                    raise LedgerError(
                        f"the feed at {origin} is over {MAX_BYTES >> 20} MiB or took over "
                        f"{_MAX_SECONDS} seconds; check the --url"
                    )
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
        raise LedgerError(
            f"cannot fetch prices ({type(error).__name__}); check the network, HTTPS_PROXY, "
            "and that any --url is an http:// or https:// address"
        ) from None
    modified_at = None
    with suppress(ValueError):
        said = parsedate_to_datetime(reply.headers.get("last-modified", ""))
        modified_at = min(now, said.replace(tzinfo=said.tzinfo or UTC))
    with _as_bad_feed():
        feed = content.decode("utf-8-sig")
    return _Kept(
        fetched_at=now,
        modified_at=modified_at,
        origin=origin,
        beside_version=bundled_version(),
        feed=feed,
    )


def _parse(feed: str) -> "list[Provider]":
    """Read a feed with genai-prices' own parser, and check what that leaves until first use."""
    from genai_prices.types import _providers_from_raw
    from genai_prices.units import UnitRegistry

    with _as_bad_feed(), warnings.catch_warnings(action="ignore"):  # of units that we do not read
        raw = json.loads(feed)
        if isinstance(raw, dict):
            providers = _providers_from_raw(raw["providers"], UnitRegistry(raw["units"]))
        else:
            providers = _providers_from_raw(raw)
        if not any(provider.models for provider in providers):
            raise ValueError("it has no model")
        for provider in providers:
            re.compile(provider.api_pattern)
            for match in filter(None, [provider.model_match, *(m.match for m in provider.models)]):
                for kind, text in rules_of(match):
                    if kind == "regex":
                        re.compile(text)
            for model in provider.models:
                _check_prices(model)
    return providers


def _check_prices(model: Any) -> None:
    if model.prices == []:
        raise ValueError(f"{model.id!r} has no prices")
    dated = model.prices if isinstance(model.prices, list) else [model]
    for each in (*dated, *(model.price_variants or ())):
        for rate in filter(None, vars(each.prices).values()):
            tiers = [tier.price for tier in getattr(rate, "tiers", ())]
            for amount in (getattr(rate, "base", rate), *tiers):
                parse_dollars(amount)


@contextmanager
def _as_bad_feed() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, re.error) as error:
        cause = str(error).partition("\n")[0][:200]
        raise LedgerError(
            f"that is no price feed of genai-prices ({type(error).__name__}: {cause}); "
            "check the --url"
        ) from None


def _is_older(update: Update, known: "list[Provider]", known_at: datetime | None) -> bool:
    """A feed has no date of its own, so go by the server's and by the newest model in each."""
    newest = _newest_model(known)
    modified_at = update.kept.modified_at
    if modified_at and (modified_at.date() < newest or modified_at < (known_at or modified_at)):
        return True
    # A short list of chosen models says nothing by what it leaves out.
    is_whole = 2 * count_models(update.providers) > count_models(known) > 100
    return is_whole and _newest_model(update.providers) < newest


def count_models(providers: "Iterable[Provider]") -> int:
    return sum(len(provider.models) for provider in providers)


def _newest_model(providers: "Iterable[Provider]") -> date:
    """The latest date in a model's name. The data cannot be older than that."""
    dates = [date.min]
    for model in (model for provider in providers for model in provider.models):
        for found in _DATE.finditer(" ".join(text for _, text in rules_of(model.match))):
            with suppress(ValueError):
                dates.append(date(*map(int, found.groups())))
    return max(dates)
