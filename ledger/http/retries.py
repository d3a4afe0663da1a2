"""What an attempt knows about the retry that may follow it. The verdict is the rules'."""

import random
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from math import ceil
from typing import Any, NamedTuple

RETRIES_EXTENSION = "haltledger_retries"
MAX_RETRY_AFTER_MS = 60_000
# A longer wait than this is taken for a mistake, and ignored.
_BELIEVABLE_MS = 3_600_000
# The backoff of the OpenAI and Anthropic SDKs.
SDK_FIRST_BACKOFF_MS, _SDK_LONGEST_BACKOFF_MS = 500, 8_000
# Google names the wait in the error's body.
_RETRY_DELAY = re.compile(rb'"retryDelay"\s*:\s*"([0-9]{1,9}(\.[0-9]{1,9})?)s"')


class Retries(NamedTuple):
    """How many retries of a request were made and are allowed, and how long to wait."""

    made: int
    allowed: int
    backoff_ms: int
    # An SDK that has none left raises its own error. With our own retries the run halts.
    are_ours: bool = False
    max_retry_after_ms: int = MAX_RETRY_AFTER_MS
    deadline: datetime | None = None
    # Told the wait in milliseconds, if and only if a retry is scheduled.
    on_retry: Callable[[int], object] | None = None
    # Whether the sender retries after this status or error at all.
    is_wanted: Callable[[int | BaseException], bool] = lambda _cause: True


def own_retries(request: Any) -> Retries | None:
    """The retries of a request whose sender states them, as the driver does."""
    retries: Retries | None = request.extensions.get(RETRIES_EXTENSION)
    return retries


def sdk_retries(headers: Mapping[str, str], allowed: int) -> Retries:
    """The retries of an SDK's request, read from the header in which it counts them."""
    counted = headers.get("x-stainless-retry-count", "")
    made = int(counted) if counted.isdecimal() and len(counted) < 7 else 0
    return Retries(made, allowed, backoff_ms(made))


def backoff_ms(retries_made: int) -> int:
    longest_ms = min(SDK_FIRST_BACKOFF_MS * 2 ** min(retries_made, 16), _SDK_LONGEST_BACKOFF_MS)
    return ceil(longest_ms * random.uniform(0.75, 1))


def is_transient(status: int) -> bool:
    return status in (408, 409, 425, 429) or status >= 500


def retry_after_ms(headers: Mapping[str, str], now: datetime, error: bytes = b"") -> int | None:
    """Read the wait that a provider asks for, in milliseconds, in seconds or as a date."""
    waits_ms: list[float] = []
    for name, unit_ms in ("retry-after-ms", 1), ("x-amz-retry-after", 1), ("retry-after", 1_000):
        with suppress(ValueError):
            waits_ms.append(float(headers.get(name, "")) * unit_ms)
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(headers.get("retry-after", ""))
        waits_ms.append((moment.replace(tzinfo=moment.tzinfo or UTC) - now).total_seconds() * 1_000)
    if named := _RETRY_DELAY.search(error):
        waits_ms.append(float(named[1]) * 1_000)
    return next((ceil(wait) for wait in waits_ms if 0 <= wait <= _BELIEVABLE_MS), None)
