"""The lines of a bundle, which is JSON Lines. See docs/reference/evidence-formats.md."""

import json
from collections.abc import Iterator
from datetime import datetime
from hashlib import sha256
from typing import Annotated, Literal, TextIO

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from projections.events import Version
from projections.evidence.events import Hex, IndexRoot, Position, SealTime, leaf_time
from projections.evidence.index import NO_TIME, Period
from projections.evidence.merkle import is_included
from projections.values import Value

MAX_LINE_CHARS = 64 * 2**20


def _as_in_a_leaf(at: str) -> str:
    is_in_utc = at.endswith("+00:00")
    if at != NO_TIME and not (is_in_utc and at == leaf_time(datetime.fromisoformat(at))):
        raise ValueError("it is not a time as a leaf has it")
    return at


class Proof(Value):
    leaf: Version
    path: Annotated[list[Hex], Field(max_length=64)]

    def proves(self, leaf: bytes, size: int, root: bytes) -> bool:
        return is_included(leaf, self.leaf, list(map(bytes.fromhex, self.path)), size, root)


class HeadProof(Proof):
    version: Position
    hash: str


class TimeProof(Proof):
    at: SealTime
    index: IndexRoot | None = None


class Header(Value):
    kind: Literal["haltledger.bundle"] = "haltledger.bundle"
    format: Literal[1, 2]
    checkpoint: str | None
    time: TimeProof | None
    period: Period | None = None  # None if the runs were chosen by anything but their time
    content: bool | None = None  # format 1 does not say


class StreamLine(Value):
    """The line that begins a stream. Its events follow, and then any content."""

    kind: Literal["stream"] = "stream"
    id: str
    selected: bool  # or else it is here for another's audit
    events: Version
    proof: HeadProof | None
    secret: Hex | None


class EventLine(Value):
    kind: Literal["event"] = "event"
    version: Position
    type: str
    data: str  # the stored bytes
    hash: str


class ContentLine(Value):
    kind: Literal["content"] = "content"
    digest: str
    form: str
    data: str


class EntryLine(Proof):
    """An entry of the seal's index. Its path leads to the index's root."""

    kind: Literal["entry"] = "entry"
    at: Annotated[str, AfterValidator(_as_in_a_leaf)]
    digest: Hex


class End(Value):
    kind: Literal["end"] = "end"
    streams: int
    checksum: Hex | None = None


Line = Header | StreamLine | EventLine | ContentLine | EntryLine | End


class Checksum:
    """Of all lines before the last, however they are spaced.

    It shows damage to what no proof covers. It proves nothing, since a forger can compute it.
    """

    def __init__(self) -> None:
        self._hash = sha256()

    def add(self, line: Line) -> None:
        fields = line.model_dump(mode="json", exclude_unset=True) | {"kind": line.kind}
        self._hash.update(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())

    def hex(self) -> str:
        return self._hash.hexdigest()


def read_lines(file: TextIO) -> Iterator[tuple[int, Line]]:
    """Each line with its number. A line that is none of ours is a `ValueError`."""
    adapter: TypeAdapter[Line] = TypeAdapter(Annotated[Line, Field(discriminator="kind")])
    for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
        if len(text) > MAX_LINE_CHARS:
            raise ValueError(f"line {number} is over 64 MiB")
        if text.isspace():
            continue
        try:
            yield number, adapter.validate_json(text, strict=True)
        except ValidationError as error:
            if any(each["loc"][1:] == ("format",) for each in error.errors()):
                raise ValueError("it has another format; upgrade haltledger") from None
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"][1:]))
            cause = f"{where}: {first['msg']}"[:200] if where else "no JSON object of a known kind"
            raise ValueError(f"line {number} cannot be read ({cause})") from None
