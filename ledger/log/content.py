"""Content lives beside the log, under digests keyed with the run's own secret.

A request is stored as a manifest of pieces. The manifest copies ranges from a recent request's, so
a growing conversation adds only its new messages, and storage per step stays flat.
"""

import json
import operator
from collections import deque
from collections.abc import Callable
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from ledger.errors import LedgerError
from ledger.log.digests import keyed_digest, read_secret
from ledger.log.json_value import JsonValue, to_json
from ledger.log.request_parts import RequestParts, Shape, put_together
from ledger.log.statements import RowChanges
from ledger.log.store import Store

MAX_VALUE_BYTES = 8 * 2**20
CUT_TO_BYTES = 64 * 2**10
# How many interleaved conversations each keep a request of their own to copy from.
_RECENT_REQUESTS = 8

Form = Literal["exact", "repr", "redacted", "cut", "missing"]
Redactor = Callable[[str], str]

# Why nothing may act on content of each form, and what to do.
INEXACT = {
    "missing": "was not kept, or was erased; record such runs without content=False",
    "redacted": "was redacted, so its exact value is gone; record such runs without redact=",
    "cut": "was over 8 MiB, so only its start was kept; have tools return less",
    "altered": "does not match its digest, so it was altered; restore the ledger from a backup",
}


class ContentPolicy(NamedTuple):
    keep: bool = True
    redact: Redactor | None = None


class Content(NamedTuple):
    """What was kept of a value. Withheld and erased content is "missing"."""

    value: Any
    form: Form


class StoredRequest(NamedTuple):
    digest: str
    texts: list[bytes]
    digests: list[str]
    places: dict[bytes, int]  # where each text first stands

    def shared_from(self, start: int, texts: list[bytes], place: int) -> int:
        """How many pieces are equal, from `start` in this request and from `place` in `texts`."""
        ours = map(self.texts.__getitem__, range(start, len(self.texts)))
        theirs = map(texts.__getitem__, range(place, len(texts)))
        return len(list(takewhile(bool, map(operator.eq, ours, theirs))))


class ContentWriter:
    def __init__(self, run_id: str, secret: bytes, policy: ContentPolicy) -> None:
        self._run_id, self._secret, self._policy = run_id, secret, policy
        self._recent: list[StoredRequest] = []
        # A reply or a result comes back in the next request, and need not be sent again.
        self._just_stored: deque[str] = deque(maxlen=16)

    def digest(self, data: bytes) -> str:
        return keyed_digest(self._secret, data)

    def keep(self, value: JsonValue, rows: RowChanges) -> str:
        digest = self.digest(value.data)
        if digest in self._just_stored:
            return digest
        rows.digests.append(digest)
        form, data = self.filtered(value)
        if form != "missing":
            rows.insert("content", {"run_id": self._run_id, "digest": digest}, form=form, data=data)
        return digest

    def committed(self, rows: RowChanges) -> None:
        self._just_stored += rows.digests

    def keep_request(
        self, request: RequestParts, rows: RowChanges
    ) -> tuple[str, Callable[[], None]]:
        """Return the request's digest, and what to call once `rows` are committed."""
        if self._policy.redact and self.filtered(to_json(request.shape))[0] != "exact":
            # The manifest would hold a key that the filter objects to, so store the request whole.
            whole = put_together(request.shape, [piece.value() for piece in request.pieces])
            return self.keep(to_json(whole), rows), lambda: None
        texts = [piece.data for piece in request.pieces]
        places = dict(zip(reversed(texts), reversed(range(len(texts))), strict=True))
        base = max(self._recent, key=lambda old: len(old.places.keys() & places), default=None)
        digests: list[str] = []
        entries: list[str | list[int]] = []  # a new piece's digest, or a range of the base's
        while (place := len(digests)) < len(texts):
            if base is None or (start := base.places.get(texts[place])) is None:
                digests.append(self.keep(request.pieces[place], rows))
                entries.append(digests[-1])
            else:
                stop = start + base.shared_from(start, texts, place)
                digests += base.digests[start:stop]
                entries.append([start, stop])

        digest = self.digest(manifest_identity(request.shape, digests))
        if self._policy.keep:
            manifest = {"shape": request.shape, "base": base and base.digest, "pieces": entries}
            key = {"run_id": self._run_id, "digest": digest}
            rows.insert("content", key, form="pieces", data=to_json(manifest).data)
        return digest, lambda: self._remember(StoredRequest(digest, texts, digests, places), base)

    def filtered(self, value: JsonValue) -> tuple[Form, bytes]:
        """What may be stored of a value."""
        if not self._policy.keep:
            return "missing", b"null"
        form: Form = "exact" if value.exact else "repr"
        data = value.data
        if self._policy.redact is not None:
            try:
                original = value.value()
                redacted = _redacted(original, self._policy.redact)
            except Exception:
                return "missing", b"null"  # a broken filter must not let anything through
            if redacted != original:
                form, data = "redacted", to_json(redacted).data
        if len(data) > MAX_VALUE_BYTES:
            return "cut", to_json(data[:CUT_TO_BYTES].decode(errors="ignore")).data
        return form, data

    def _remember(self, request: StoredRequest, base: StoredRequest | None) -> None:
        outgrown = base is not None and base.places.keys() <= request.places.keys()
        others = [old for old in self._recent if not (outgrown and old is base)]
        self._recent = [request, *others][:_RECENT_REQUESTS]


class ContentReader:
    """Reads one run's content."""

    def __init__(self, store: Store, run_id: str) -> None:
        self._store, self._run_id = store, run_id
        self._secret: bytes | None = None
        self._rows: dict[str, tuple[Any, bytes]] = {}
        self._verified: set[str] = set()

    def read(self, digest: str | None) -> Content:
        form, data = self._row(digest)
        if form != "pieces":
            return Content(json.loads(data), form)
        shape, digests = self._pieces(json.loads(data))
        if digests is None:
            return Content(None, "missing")
        pieces = [self.read(piece) for piece in digests]
        worst: Form = next((piece.form for piece in pieces if piece.form != "exact"), "exact")
        return Content(put_together(shape, [piece.value for piece in pieces]), worst)

    def exact(self, digest: str, what: str) -> JsonValue:
        """A single value to act on. It is refused unless it is just what was recorded."""
        form, data = self._row(digest)
        if form in ("exact", "repr"):
            if digest in self._verified or self._has_digest(data, digest):
                self._verified.add(digest)
                return JsonValue(data, form == "exact")
            form = "altered"
        raise self._inexact(what, form)

    def exact_request(self, digest: str, what: str) -> Any:
        """As `exact`, for a value that may be stored in pieces."""
        form, data = self._row(digest)
        if form != "pieces":
            return self.exact(digest, what).value()
        try:
            shape, digests = self._pieces(json.loads(data))
        except (ValueError, LookupError, TypeError):
            raise self._inexact(what, "altered") from None
        if digests is None:
            raise self._inexact(what, "missing")
        if not self._has_digest(manifest_identity(shape, digests), digest):
            raise self._inexact(what, "altered")
        return put_together(shape, [self.exact(piece, what).value() for piece in digests])

    def _has_digest(self, data: bytes, digest: str) -> bool:
        self._secret = self._secret or read_secret(self._store, self._run_id)
        return self._secret is not None and keyed_digest(self._secret, data) == digest

    def _inexact(self, what: str, form: str) -> LedgerError:
        return LedgerError(f"{what} of run {self._run_id} {INEXACT.get(form, INEXACT['altered'])}")

    def _pieces(self, manifest: dict[str, Any]) -> tuple[Shape, list[str] | None]:
        chain, seen = [manifest], set()
        while (base := chain[-1]["base"]) is not None:
            form, data = self._row(base)
            if form != "pieces" or base in seen:
                return None, None
            seen.add(base)
            chain.append(json.loads(data))
        digests: list[str] = []
        for link in reversed(chain):
            digests = [
                digest
                for entry in link["pieces"]
                for digest in ([entry] if isinstance(entry, str) else digests[slice(*entry)])
            ]
        return manifest["shape"], digests

    def _row(self, digest: str | None) -> tuple[Any, bytes]:
        if digest is not None and digest not in self._rows:
            sql = "SELECT form, data FROM content WHERE run_id = ? AND digest = ?"
            for row in self._store.select(sql, (self._run_id, digest)):
                self._rows[digest] = row
        return self._rows.get(digest or "", ("missing", b"null"))


def manifest_identity(shape: Shape, digests: list[str]) -> bytes:
    return b"pieces" + to_json([shape, digests]).data


def _redacted(value: Any, redact: Redactor) -> Any:
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list):
        return [_redacted(item, redact) for item in value]
    if isinstance(value, dict):
        return {redact(key): _redacted(item, redact) for key, item in value.items()}
    return value
