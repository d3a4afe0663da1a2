"""Store a run's content, as far as the application allows.

A request is stored as a manifest of pieces. The manifest copies ranges from a recent request's, so
a growing conversation adds only its new messages, and storage per step stays flat.
"""

import operator
from collections import deque
from collections.abc import Callable
from itertools import compress, count
from typing import Any, NamedTuple

from ledger.log.content import CUT_TO_BYTES, Form, inexact_identity, manifest_identity
from ledger.log.digests import keyed_digest
from ledger.log.json_value import JsonValue, to_json
from ledger.log.request_parts import RequestParts, put_together
from ledger.log.statements import RowChanges

MAX_VALUE_BYTES = 8 * 2**20
# How many interleaved conversations each keep a request of their own to copy from.
_RECENT_REQUESTS = 8
_REQUESTS_ACROSS_TURNS = 3

Redactor = Callable[[str], str]


class ContentPolicy(NamedTuple):
    keep: bool = True
    redact: Redactor | None = None


class StoredRequest(NamedTuple):
    digest: str
    texts: list[bytes]
    digests: list[str]
    places: dict[bytes, int]  # where each text first stands

    def shared_from(self, start: int, texts: list[bytes], place: int) -> int:
        """How many pieces are equal, from `start` in this request and from `place` in `texts`."""
        ours, theirs = self.texts[start:], texts[place:]
        return next(compress(count(), map(operator.ne, ours, theirs)), min(len(ours), len(theirs)))

    def shared_with(self, places: dict[bytes, int]) -> int:
        """How many of its texts are among these."""
        ours = self.places.keys()
        # The test builds no set, and a conversation's latest request often passes it.
        return len(ours if ours <= places.keys() else ours & places.keys())


class ContentWriter:
    def __init__(self, run_id: str, secret: bytes, policy: ContentPolicy) -> None:
        self._run_id, self.secret, self._policy = run_id, secret, policy
        self._recent: list[StoredRequest] = []
        self.earlier_requests: dict[str, list[str]] = {}  # of earlier turns: their pieces' digests
        # A reply or a result comes back in the next request, and need not be sent again.
        self._just_stored: deque[str] = deque(maxlen=16)

    def digest(self, data: bytes) -> str:
        return keyed_digest(self.secret, data)

    def keep(self, value: JsonValue, rows: RowChanges) -> str:
        digest = self.digest(value.data)
        if digest in self._just_stored:
            return digest
        rows.digests.append(digest)
        form, data = self.filtered(value)
        if form != "exact":
            rows.inexact[digest] = self.digest(inexact_identity(digest, form, data))
        if form != "missing":
            rows.insert("content", {"run_id": self._run_id, "digest": digest}, form=form, data=data)
        return digest

    def committed(self, rows: RowChanges) -> None:
        self._just_stored += (digest for digest in rows.digests if digest not in rows.inexact)

    def keep_request(
        self, request: RequestParts, rows: RowChanges
    ) -> tuple[str, Callable[[], None]]:
        """Return the request's digest, and what to call once `rows` are committed."""
        if self._policy.redact and self.filtered(to_json(request.shape))[0] != "exact":
            # The manifest would hold a key that the filter objects to, so store the request whole.
            whole = put_together(request.shape, [piece.value() for piece in request.pieces])
            return self.keep(to_json(whole), rows), lambda: None
        texts = [piece.data for piece in request.pieces]
        places = _first_places(texts)
        base = _most_alike([*self._recent, *self._earlier_as_bases(texts)], places)
        digests: list[str] = []
        entries: list[str | list[int]] = []  # a new piece's digest, or a range of the base's
        while (place := len(digests)) < len(texts):
            if base is None or (start := base.places.get(texts[place])) is None:
                piece, is_kept = request.pieces[place], self._policy.keep
                digests.append(self.keep(piece, rows) if is_kept else self.digest(piece.data))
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
        else:
            rows.inexact[digest] = self.digest(inexact_identity(digest, "missing", b"null"))
        return digest, lambda: self._remember(StoredRequest(digest, texts, digests, places), base)

    def latest_requests(self) -> dict[str, list[str]]:
        """The `earlier_requests` of the next turn."""
        own = [(old.digest, old.digests) for old in self._recent if self._policy.keep]
        return dict([*own, *self.earlier_requests.items()][:_REQUESTS_ACROSS_TURNS])

    def _earlier_as_bases(self, texts: list[bytes]) -> list[StoredRequest]:
        """Only their digests are at hand, so a piece that `texts` lacks gets a stand-in."""
        known = {self.digest(text): text for text in texts} if self.earlier_requests else {}
        bases = []
        for digest, pieces in self.earlier_requests.items():
            theirs = [known.get(piece) or b"\0" + piece.encode() for piece in pieces]
            bases.append(StoredRequest(digest, theirs, pieces, _first_places(theirs)))
        return bases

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
        if outgrown and base is not None:
            self.earlier_requests.pop(base.digest, None)
        others = [old for old in self._recent if not (outgrown and old is base)]
        self._recent = [request, *others][:_RECENT_REQUESTS]


def _redacted(value: Any, redact: Redactor) -> Any:
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list):
        return [_redacted(item, redact) for item in value]
    if isinstance(value, dict):
        return {redact(key): _redacted(item, redact) for key, item in value.items()}
    return value


def _most_alike(bases: list[StoredRequest], places: dict[bytes, int]) -> StoredRequest | None:
    """The first of the requests that have the most of these pieces."""
    if len(bases) == 1:
        return bases[0]
    best, most = None, -1
    for old in bases:
        if len(old.places) > most and (shared := old.shared_with(places)) > most:
            best, most = old, shared
    return best


def _first_places(texts: list[bytes]) -> dict[bytes, int]:
    return dict(zip(reversed(texts), reversed(range(len(texts))), strict=True))
