"""Read a run's content, which lives beside the log under digests keyed with the run's secret."""

import json
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ledger.errors import LedgerError
from ledger.log.content_log import ContentLog
from ledger.log.digests import keyed_digest, read_secret
from ledger.log.json_value import JsonValue, to_json
from ledger.log.request_parts import Shape, put_together
from ledger.log.store import Store

CUT_TO_BYTES = 64 * 2**10
# Requests copy ranges from each other, so a few edited manifests could name any number of pieces.
_MAX_PIECES = 5_000_000

Form = Literal["exact", "repr", "redacted", "cut", "missing", "altered", "removed", "withheld"]

# Why nothing may act on content of each form, and what to do.
INEXACT = {
    "missing": "was not kept, or was erased; record such runs without content=False",
    "redacted": "was redacted, so its exact value is gone; record such runs without redact=",
    "cut": "was over 8 MiB, so only its start was kept; have tools return less",
    "altered": "does not match its digest, so it was altered; restore the ledger from a backup",
    "removed": "is gone, though no erasure is recorded; restore the ledger from a backup",
}


class Content(NamedTuple):
    """What was kept of a value. Content that was not kept, or was erased, is "missing".

    It is "withheld" from a reader whom the store's `content_access` does not allow it.
    """

    value: Any
    form: Form


class StoredContent(NamedTuple):
    """A run's secret and all its rows of content, for whoever has read them already."""

    secret: bytes | None
    rows: dict[str, tuple[Any, bytes]]  # the label and the data, by digest


class ContentReader:
    """Reads one run's content, and gives out no value that contradicts the log.

    Without `log`, it reads the run's events once it meets a value that is not exact.
    """

    def __init__(
        self,
        store: Store,
        run_id: str,
        log: ContentLog | None = None,
        stored: StoredContent | None = None,
    ) -> None:
        self._store, self._run_id, self._given_log = store, run_id, log
        self._rows: dict[str, tuple[Any, bytes]] = stored.rows if stored else {}
        self._stored = stored
        if stored:
            self.secret = stored.secret
        self._verdicts: dict[str, tuple[Form, bool]] = {}
        self._piece_values: dict[str, Any] = {}
        self._read_log: ContentLog | None = None
        self._last_request: tuple[str, list[str]] = "", []
        data = f"CAST(data AS {store.dialect.blob})"  # in SQLite, an edited row can hold text
        self._select = f"SELECT digest, form, {data} FROM content WHERE run_id = ?"

    def load_all(self) -> None:
        """Fetch every row in one round trip, for whoever will ask for them all."""
        if self._stored:
            return
        for digest, form, data in self._store.select(self._select, (self._run_id,)):
            self._rows[digest] = form, data

    def read(self, digest: str | None) -> Content:
        access = self._store.content_access
        if digest is None or access is None:
            return self._read(digest)
        return self._read(digest) if access.grants(self._run_id) else Content(None, "withheld")

    def read_user_id(self, digest: str | None) -> Content:
        """It is kept as content so that it can be erased, but every reader may see it."""
        return self._read(digest)

    def _read(self, digest: str | None) -> Content:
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
        values |= {piece: self._read(piece).value for piece in digests if piece not in values}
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
        if access := self._store.content_access:
            access.require(self._run_id)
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
        if not (inexact := self._log.inexact):
            return False  # without hashing the data a second time
        return keyed_digest(self.secret or b"", inexact_identity(digest, form, data)) in inexact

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
        if digest not in self._rows and not self._stored:
            sql = f"{self._select} AND digest = ?"
            for _, form, data in self._store.select(sql, (self._run_id, digest)):
                self._rows[digest] = form, data
        return self._rows.get(digest, (None, b"null"))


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
