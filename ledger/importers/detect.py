"""Turn a file into runs: open it, recognise the format, and call its reader."""

import gzip
import stat
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, cast

from ledger.importers.damage import Damage
from ledger.importers.formats import (
    atif,
    claude_code,
    codex,
    gemini_cli,
    inspect_archive,
    inspect_log,
    langfuse,
    langfuse_csv,
    mini_swe_agent,
    openai_chat,
    otlp,
    tau2,
    unread,
)
from ledger.importers.formats.json_node import Node
from ledger.importers.json_records import (
    MAX_LINE_BYTES,
    Advance,
    parse_document,
    read_records,
    too_large,
)
from ledger.importers.source_run import BadFile, NotALog, SourceRun, WrongValue
from projections.values import label, suggest

MAX_FILE_BYTES = 1024 * 2**20

# In the order tried. Chat is last, since other formats also hold lists of messages.
_READERS = {
    "claude-code": (claude_code.recognises, claude_code.read),
    "codex": (codex.recognises, codex.read),
    "gemini-cli": (gemini_cli.recognises, gemini_cli.read),
    "mini-swe-agent": (mini_swe_agent.recognises, mini_swe_agent.read),
    "inspect": (inspect_log.recognises, inspect_log.read),
    "langfuse": (langfuse.recognises, langfuse.read),
    "otlp": (otlp.recognises, otlp.read),
    "atif": (atif.recognises, atif.read),
    "tau2": (tau2.recognises, tau2.read),
    "openai-chat": (openai_chat.recognises, openai_chat.read),
}
FORMATS = tuple(_READERS)
# A format that is not read shows itself this early, in records or in the items of a list.
_TELLING_RECORDS = 20
_TELLING_BYTES = 4096
_MOST_WRONG_LINES = 10  # each costs another reading of the file


def read_file(
    path: Path, format: str | None = None, advance: Advance = lambda _: None
) -> list[SourceRun]:
    """Read a file's runs, or raise BadFile. `advance` is told of bytes as they are read."""
    if format is not None and format not in FORMATS:
        raise BadFile(f"unknown format {format!r}; {suggest(format, FORMATS)}")
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadFile("not a regular file; save the log to a file and import that")
        if status.st_size > MAX_FILE_BYTES:
            raise too_large("the file", MAX_FILE_BYTES)
        if path.suffix.lower() != ".gz":
            with path.open("rb") as file:
                return _read(file, path.name, status.st_size, format, advance)
        with gzip.open(path) as packed:
            if (size_bytes := packed.seek(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
                raise too_large("the unpacked file", MAX_FILE_BYTES)
            packed.seek(0)
            runs = _read(cast(BinaryIO, packed), path.stem, size_bytes, format, lambda _: None)
        advance(status.st_size)
        return runs
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise BadFile("a damaged or incomplete gzip file; copy it again") from None
    except OSError as error:
        raise _unreadable(error) from None


def _read(
    file: BinaryIO, name: str, size_bytes: int, format: str | None, advance: Advance
) -> list[SourceRun]:
    start = file.read(_TELLING_BYTES)
    file.seek(0)
    if start.startswith(inspect_archive.SIGNATURE):
        records = inspect_archive.records(file, parse_document)
    elif name.lower().endswith(".csv"):
        records = langfuse_csv.records(file, MAX_LINE_BYTES)
    else:
        unread.refuse_text(start)
        return _runs_without_wrong_lines(file, size_bytes, format, advance)
    runs = _runs(records, format)
    advance(size_bytes)
    return runs


def read_traces(paths: Sequence[Path]) -> list[SourceRun]:
    """Read OTLP files as one, or raise BadFile."""
    damages = {path: Damage() for path in paths}

    def records() -> Iterator[Node]:
        for path, damage in damages.items():
            with path.open("rb") as file:
                yield from read_records(file, path.stat().st_size, lambda _: None, damage)

    try:
        runs = otlp.read(records())
    except OSError as error:
        raise _unreadable(error) from None
    for path, damage in damages.items():
        for run in runs if damage.first else ():
            run.warn(f"in {label(path.name)}, {damage.warning()}")
    return runs


def _runs_without_wrong_lines(
    file: BinaryIO, size_bytes: int, format: str | None, advance: Advance
) -> list[SourceRun]:
    """A reader may have taken half of a line that it refuses, so it starts again without it."""
    wrong: list[WrongValue] = []
    while True:
        try:
            return _sound_runs(file, size_bytes, format, advance, Damage(wrong))
        except WrongValue as error:
            is_new = error.line is not None and all(error.line != one.line for one in wrong)
            wrong.append(error)
            if not is_new or len(wrong) > _MOST_WRONG_LINES:
                raise wrong[0] from None
        file.seek(0)
        advance = lambda _: None  # noqa: E731


def _sound_runs(
    file: BinaryIO, size_bytes: int, format: str | None, advance: Advance, damage: Damage
) -> list[SourceRun]:
    """The runs in what is not damaged. Any of them may have had a part in what is."""
    try:
        runs = _runs(read_records(file, size_bytes, advance, damage), format)
    except NotALog as error:
        raise damage.first or error from None
    if damage.first and not runs:
        raise damage.first
    for run in runs if damage.first else ():
        run.warn(damage.warning())
    return runs


def _runs(records: Iterator[Node], format: str | None) -> list[SourceRun]:
    names = [format] if format else list(_READERS)
    # The reader is shown the first unrecognised record too, and decides whether it may be skipped.
    stranger: list[Node] = []
    for position, record in enumerate(records):
        if position < _TELLING_RECORDS and not format:
            for one in islice(record.spread(), _TELLING_RECORDS):
                if isinstance(one.value, dict):
                    unread.refuse_record(one.value)
        if name := _format_of(record, names):
            runs = _READERS[name][1](chain(stranger, [record], records))
            if format and (own := _format_of(record, FORMATS)) != format:
                for run in runs:
                    run.warn(f"the file looks like {own}; read as {format}, usage may be lost")
            return runs
        stranger = stranger or [record]
    if not stranger:
        raise NotALog("the file is empty")
    if format:
        raise NotALog(f"not in the format {format}; leave out --format to have it recognised")
    raise NotALog(f"not an agent log in a known format ({', '.join(FORMATS)})")


def _format_of(record: Node, names: Sequence[str]) -> str | None:
    for name in names:
        recognises = _READERS[name][0]
        if any(isinstance(one.value, dict) and recognises(one.value) for one in record.spread()):
            return name
    return None


def _unreadable(error: OSError) -> BadFile:
    return BadFile(f"cannot be read: {error.strerror}; check the path and its access")
