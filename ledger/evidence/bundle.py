"""The lines of a bundle, which is JSON Lines. See docs/reference/evidence-formats.md."""

from collections.abc import Iterator
from typing import Annotated, Literal, TextIO

from pydantic import Field, TypeAdapter, ValidationError

from projections.events import Version
from projections.evidence.events import Position, SealTime
from projections.values import Value

MAX_LINE_CHARS = 64 * 2**20

Hex = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Proof(Value):
    leaf: Version
    path: Annotated[list[Hex], Field(max_length=64)]


class HeadProof(Proof):
    version: Position
    hash: str


class TimeProof(Proof):
    at: SealTime


class Header(Value):
    kind: Literal["haltledger.bundle"] = "haltledger.bundle"
    format: Literal[1]
    checkpoint: str | None
    time: TimeProof | None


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


class End(Value):
    kind: Literal["end"] = "end"
    streams: int


Line = Header | StreamLine | EventLine | ContentLine | End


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
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"][1:]))
            if where == "format":
                raise ValueError("it has another format than this release reads") from None
            cause = f"{where}: {first['msg']}"[:200] if where else "no JSON object of a known kind"
            raise ValueError(f"line {number} cannot be read ({cause})") from None
