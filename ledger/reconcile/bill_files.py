"""Make one bill of several files, in which nothing counts twice."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from ledger.errors import LedgerError
from ledger.reconcile.api_pages import ReadPage, buckets_of, read_pages
from ledger.reconcile.csv_export import Spelling, read_csv
from projections.reconciliation.bill import Bucket

MAX_FILE_BYTES = 50_000_000


class Bill(NamedTuple):
    digests: tuple[str, ...]
    buckets: list[Bucket]
    missing_pages: list[datetime]  # when each would begin


def read_bill(paths: Iterable[Path], spelling: Spelling) -> Bill:
    digests: list[str] = []
    pages: list[ReadPage] = []
    buckets: list[Bucket] = []
    for path in paths:
        try:
            data = _read_bytes(path)
            text = data.decode(json.detect_encoding(data)).lstrip("\ufeff")
            if text.lstrip().startswith(("{", "[")):
                pages += read_pages(text)
            else:
                buckets += read_csv(text, spelling)
        except OSError as error:
            raise LedgerError(f"cannot read {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise LedgerError(f"{path} is not UTF-8 text; save it as CSV UTF-8 or JSON") from None
        except (ValueError, OverflowError) as error:
            raise LedgerError(f"cannot read {path}: {error}") from None
        digests.append(sha256(data).hexdigest())
    buckets = _counted_once([*buckets, *buckets_of(pages)])
    _refuse_overlaps(buckets)
    return Bill(tuple(dict.fromkeys(digests)), buckets, _missing_pages(buckets))


def _read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is over {MAX_FILE_BYTES // 10**6} MB; split it by date")
    return data


def _counted_once(buckets: Iterable[Bucket]) -> list[Bucket]:
    """Join the copies of each bucket. A page may repeat one, or hold more of its groups."""
    joined: dict[object, Bucket] = {}
    for bucket in buckets:
        key = bucket.unit, bucket.families, bucket.start, bucket.end
        if (known := joined.setdefault(key, bucket)) is bucket:
            continue
        old, new = _by_group(known), _by_group(bucket)
        is_regrouped = old and new and known.grouped_by != bucket.grouped_by
        if is_regrouped or any(old[group] != new[group] for group in old.keys() & new.keys()):
            raise _billed_twice(bucket)
        joined[key] = known._replace(
            lines=(*known.lines, *(line for line in bucket.lines if line.group not in old)),
            grouped_by=known.grouped_by if old else bucket.grouped_by,
            has_more=known.has_more and bucket.has_more,
        )
    return sorted(joined.values(), key=lambda bucket: bucket.start)


def _by_group(bucket: Bucket) -> dict[str, Decimal]:
    amounts = defaultdict[str, Decimal](Decimal)
    for line in bucket.lines:
        amounts[line.group] += line.amount
    return amounts


def _refuse_overlaps(in_order: Sequence[Bucket]) -> None:
    unfinished: list[Bucket] = []
    for bucket in in_order:
        unfinished = [each for each in unfinished if each.end > bucket.start]
        for other in unfinished:
            is_apart = other.families and bucket.families and not other.families & bucket.families
            if other.unit == bucket.unit and not is_apart:
                raise _billed_twice(bucket)
        unfinished.append(bucket)


def _billed_twice(bucket: Bucket) -> LedgerError:
    what = "cost" if bucket.unit == "micros" else "tokens"
    return LedgerError(
        f"the files give the {what} of {bucket.start.date()} twice, with other figures, groups "
        "or buckets, so it could count double; give one export of that day"
    )


def _missing_pages(buckets: Sequence[Bucket]) -> list[datetime]:
    starts = {(bucket.unit, bucket.families, bucket.start) for bucket in buckets}
    last = (bucket for bucket in buckets if bucket.has_more)
    return sorted({each.end for each in last if (each.unit, each.families, each.end) not in starts})
