"""Content lives beside the log, under digests keyed with the run's own secret.

A request is stored as a manifest of pieces. The manifest copies ranges from a recent request's, so
a growing conversation adds only its new messages, and storage per step stays flat.
"""

import json
import operator
from collections import deque
from collections.abc import Callable
from functools import cached_property
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from ledger.errors import LedgerError
from ledger.log.content_log import ContentLog
from ledger.log.digests import keyed_digest, read_secret
from ledger.log.json_value import JsonValue, to_json
from ledger.log.request_parts import RequestParts, Shape, put_together
from ledger.log.statements import RowChanges
from ledger.log.store import Store

MAX_VALUE_BYTES = 8 * 2**20
CUT_TO_BYTES = 64 * 2**10
# How many interleaved conversations each keep a request of their own to copy from.
_RECENT_REQUESTS = 8
_REQUESTS_ACROSS_TURNS = 3
# Requests copy ranges from each other, so a few edited manifests could name any number of pieces.
_MAX_PIECES = 5_000_000

Form = Literal["exact", "repr", "redacted", "cut", "missing", "altered", "removed"]
Redactor = Callable[[str], str]

# Why nothing may act on content of each form, and what to do.
INEXACT = {
    "missing": "was not kept, or was erased; record such runs without content=False",
    "redacted": "was redacted, so its exact value is gone; record such runs without redact=",
    "cut": "was over 8 MiB, so only its start was kept; have tools return less",
    "altered": "does not match its digest, so it was altered; restore the ledger from a backup",
    "removed": "is gone, though no erasure is recorded; restore the ledger from a backup",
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
        bases = [*self._recent, *self._earlier_as_bases(texts)]
        base = max(bases, key=lambda old: len(old.places.keys() & places), default=None)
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


class ContentReader:
    """Reads one run's content, and gives out no value that contradicts the log.

    Without `log`, it reads the run's events once it meets a value that is not exact.
    """

    def __init__(self, store: Store, run_id: str, log: ContentLog | None = None) -> None:
        self._store, self._run_id, self._given_log = store, run_id, log
        self._rows: dict[str, tuple[Any, bytes]] = {}
        self._verdicts: dict[str, tuple[Form, bool]] = {}
        self._piece_values: dict[str, Any] = {}
        self._read_log: ContentLog | None = None
        self._last_request: tuple[str, list[str]] = "", []
        data = f"CAST(data AS {store.dialect.blob})"  # in SQLite, an edited row can hold text
        self._select = f"SELECT digest, form, {data} FROM content WHERE run_id = ?"

    def load_all(self) -> None:
        """Fetch every row in one round trip, for whoever will ask for them all."""
        for digest, form, data in self._store.select(self._select, (self._run_id,)):
            self._rows[digest] = form, data

    def read(self, digest: str | None) -> Content:
        if digest is None:
            return Content(None, "missing")
        form, _ = self.check(digest)
        label, data = self._row(digest)
        if form in ("altered", "removed") or (form == "missing" and label != "pieces"):
            return Content(None, form)
        if label != "pieces":
            return Content(json.loads(data), form)
        if (request := self._request(digest)) is None:
            return Content(None, form)
        shape, digests = request
        # Requests share the messages that they repeat, so each is parsed once.
        values = self._piece_values
        values |= {piece: self.read(piece).value for piece in digests if piece not in values}
        return Content(put_together(shape, [values[piece] for piece in digests]), form)

    def check(self, digest: str) -> tuple[Form, bool]:
        """The form of a value as the log bears it out, and whether the log could tell.

        It cannot for what a run of format 1 redacted, cut or withheld.
        """
        if digest not in self._verdicts:
            verdict = self._judge(digest)
            if verdict[0] in ("altered", "removed") and self._read_log is not None:
                self._read_log = None  # a live run has written more since
                verdict = self._judge(digest)
            self._verdicts[digest] = verdict
        return self._verdicts[digest]

    def exact(self, digest: str, what: str) -> JsonValue:
        """A single value to act on. It is refused unless it is just what was recorded."""
        (form, _), (label, data) = self.check(digest), self._row(digest)
        if form not in ("exact", "repr") or label == "pieces":
            raise self._inexact(what, form)
        return JsonValue(data, form == "exact")

    def exact_request(self, digest: str, what: str) -> Any:
        """As `exact`, for a value that may be stored in pieces."""
        if self._row(digest)[0] != "pieces":
            return self.exact(digest, what).value()
        if (request := self._request(digest)) is None:
            raise self._inexact(what, self.check(digest)[0])
        shape, digests = request
        return put_together(shape, [self.exact(piece, what).value() for piece in digests])

    def _judge(self, digest: str) -> tuple[Form, bool]:
        label, data = self._row(digest)
        if self._store.excerpt and self._run_id in self._store.excerpt.without_content:
            return "missing", True
        if self.secret is None:
            return "missing" if self._log.is_erased else "removed", True
        if self._given_log and self._given_log.is_erased:
            return "missing", True
        if label == "pieces":
            return self._judge_request(digest)
        if self._has_digest(data, digest):
            return self._judge_whole(digest, label, data)
        if label not in ("redacted", "cut", None):
            return "altered", True
        form: Form = label or "missing"
        if self._is_recorded(digest, form, data) or (label is None and self._log.is_erased):
            return form, True
        if self._log.records_inexact:
            return "altered" if label else "removed", True
        return (form, False) if _may_be(form, data) else ("altered", True)

    def _judge_whole(self, digest: str, label: Any, data: bytes) -> tuple[Form, bool]:
        """The data is what was recorded. Whether it is a repr is for the log to say."""
        if label is None:  # the value null, which stands in for a row that is not there
            is_known = self._is_recorded(digest, "missing", data) or self._log.is_erased
            if is_known or not self._log.records_inexact:
                return "missing", is_known
            return "removed", True
        if label == "exact" and self._given_log is None:
            return "exact", True
        if label not in ("exact", "repr"):
            return "altered", True
        if not self._log.records_inexact:
            return label, True
        if self._is_recorded(digest, "repr", data):
            return "repr", True
        return "exact" if label == "exact" else "altered", True

    def _judge_request(self, digest: str) -> tuple[Form, bool]:
        if (request := self._request(digest)) is None:
            return "altered", True
        verdicts = dict.fromkeys(map(self.check, request[1]))
        forms: list[Form] = [form for form, _ in verdicts if form != "exact"]
        forms.sort(key=lambda form: form not in ("altered", "removed"))
        return next(iter(forms), "exact"), all(checked for _, checked in verdicts)

    @property
    def _log(self) -> ContentLog:
        if self._given_log is not None:
            return self._given_log
        self._read_log = self._read_log or ContentLog.read(self._store, self._run_id)
        return self._read_log

    @cached_property
    def secret(self) -> bytes | None:
        return read_secret(self._store, self._run_id)

    def _has_digest(self, data: bytes, digest: str) -> bool:
        return self.secret is not None and keyed_digest(self.secret, data) == digest

    def _is_recorded(self, digest: str, form: str, data: bytes) -> bool:
        identity = inexact_identity(digest, form, data)
        return keyed_digest(self.secret or b"", identity) in self._log.inexact

    def _inexact(self, what: str, form: str) -> LedgerError:
        return LedgerError(f"{what} of run {self._run_id} {INEXACT.get(form, INEXACT['altered'])}")

    def _request(self, digest: str) -> tuple[Shape, list[str]] | None:
        """A request's shape and pieces, if its manifests give those that its digest covers."""
        try:
            shape, digests = self._pieces(digest)
            if not self._has_digest(manifest_identity(shape, digests), digest):
                return None
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        self._last_request = digest, digests
        return shape, digests

    def _pieces(self, digest: str) -> tuple[Shape, list[str]]:
        chain, seen = [json.loads(self._row(digest)[1])], {digest}
        while (base := chain[-1]["base"]) not in (None, self._last_request[0]):
            if base in seen:
                raise ValueError("requests copy from each other in a circle")
            seen.add(base)
            chain.append(json.loads(self._row(base)[1]))
        digests = [] if base is None else self._last_request[1]
        for link in reversed(chain):
            earlier, digests = digests, []
            for entry in link["pieces"]:
                digests += [entry] if isinstance(entry, str) else earlier[slice(*entry)]
                if len(digests) > _MAX_PIECES:
                    raise ValueError("no request has so many pieces")
        return chain[0]["shape"], digests

    def _row(self, digest: str) -> tuple[Any, bytes]:
        """A row's label and data. The label is None if there is no row."""
        if digest not in self._rows:
            sql = f"{self._select} AND digest = ?"
            for _, form, data in self._store.select(sql, (self._run_id, digest)):
                self._rows[digest] = form, data
        return self._rows.get(digest, (None, b"null"))


def _first_places(texts: list[bytes]) -> dict[bytes, int]:
    return dict(zip(reversed(texts), reversed(range(len(texts))), strict=True))


def _may_be(form: Form, data: bytes) -> bool:
    """Whether a writer could have stored this under that form."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return False
    return form != "cut" or (isinstance(value, str) and len(data) >= CUT_TO_BYTES)


def manifest_identity(shape: Shape, digests: list[str]) -> bytes:
    return b"pieces" + to_json([shape, digests]).data


def inexact_identity(digest: str, form: str, data: bytes) -> bytes:
    """What an entry of an event's `inexact` is the digest of."""
    return f"{form} {digest} ".encode() + data


def _redacted(value: Any, redact: Redactor) -> Any:
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list):
        return [_redacted(item, redact) for item in value]
    if isinstance(value, dict):
        return {redact(key): _redacted(item, redact) for key, item in value.items()}
    return value
