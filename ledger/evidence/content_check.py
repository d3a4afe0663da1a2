"""Which of a run's content its events name, and whether that content matches its digests."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from ledger.log.content import inexact_identity, manifest_identity
from ledger.log.content_log import ContentLog
from ledger.log.digests import keyed_digest
from ledger.log.store import Store
from projections.chain import Record

# Requests copy ranges from each other, so a few small manifests could name any number of pieces.
MAX_PIECES_PER_RUN = 20_000_000
_DIGEST = re.compile(rb'"([0-9a-f]{32})"')

Verdict = Literal["matches", "unchecked", "altered"]


class _Manifest(BaseModel):
    shape: Any
    base: str | None
    pieces: list[str | tuple[int, int]]


def named_content(
    store: Store, run_id: str, records: Iterable[Record]
) -> Iterator[tuple[str, str, bytes]]:
    """The content that a run's events name, in their order, so a request follows its base."""
    sql = (
        f"SELECT form, CAST(data AS {store.dialect.blob}) FROM content "
        "WHERE run_id = ? AND digest = ?"
    )
    seen: set[str] = set()
    for record in records:
        texts = [record.data]
        while texts:
            for digest in map(bytes.decode, _DIGEST.findall(texts.pop())):
                if digest in seen:
                    continue
                seen.add(digest)
                for form, data in store.select(sql, (run_id, digest)):
                    yield digest, str(form), data
                    if form == "pieces":
                        texts.append(data)


def content_checker(secret: bytes, log: ContentLog) -> Callable[[str, str, bytes], Verdict]:
    """Judges one run's rows, in the order of `named_content`."""
    requests: dict[str | None, list[str]] = {None: []}
    room = MAX_PIECES_PER_RUN

    def check(digest: str, form: str, data: bytes) -> Verdict:
        nonlocal room
        if form in ("redacted", "cut"):
            if keyed_digest(secret, inexact_identity(digest, form, data)) in log.inexact:
                return "matches"
            # In format 1, the only digest is of the original.
            return "altered" if log.records_inexact else "unchecked"
        if form == "pieces":
            try:
                manifest = _Manifest.model_validate_json(data)
            except ValidationError:
                return "altered"
            if (base := requests.get(manifest.base)) is None:
                return "unchecked"
            pieces: list[str] = []
            for entry in manifest.pieces:
                pieces += [entry] if isinstance(entry, str) else base[slice(*entry)]
                if len(pieces) > room:
                    room = 0
                    return "unchecked"
            requests[digest], room = pieces, room - len(pieces)
            data = manifest_identity(manifest.shape, pieces)
        return "matches" if keyed_digest(secret, data) == digest else "altered"

    return check
