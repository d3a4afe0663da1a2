"""Turn a file into runs: split it into JSON records, recognise the format, and call its reader."""

import gzip
import json
import re
import stat
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count, islice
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
from ledger.importers.formats.json_node import MAX_DEPTH, Node, too_deep
from ledger.importers.source_run import BadFile, NotALog, SourceRun, WrongValue
from projections.values import label, suggest

__all__ = ["FORMATS", "NotALog", "read_file", "read_traces"]

MAX_FILE_BYTES = 1024 * 2**20
MAX_DOCUMENT_BYTES = 256 * 2**20
MAX_LINE_BYTES = 64 * 2**20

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

# Not orjson: it refuses the lone surrogates and NaNs that real logs hold.
_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
# What is left where a file stops inside a literal, a number or an escape.
_CUT_TOKEN = re.compile(r"(t|tr|tru|f|fa|fal|fals|n|nu|nul|[-.]|[eE][-+]?|\\?u[0-9a-fA-F]{0,4})?")
_TOO_DEEP = f"JSON is nested more than {MAX_DEPTH} levels deep; flatten or remove that value"

Advance = Callable[[int], object]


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
            raise _too_large("the file", MAX_FILE_BYTES)
        if path.suffix.lower() != ".gz":
            with path.open("rb") as file:
                return _read(file, path.name, status.st_size, format, advance)
        with gzip.open(path) as packed:
            if (size := packed.seek(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
                raise _too_large("the unpacked file", MAX_FILE_BYTES)
            packed.seek(0)
            runs = _read(cast(BinaryIO, packed), path.stem, size, format, lambda _: None)
        advance(status.st_size)
        return runs
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise BadFile("a damaged or incomplete gzip file; copy it again") from None
    except OSError as error:
        raise BadFile(f"cannot be read: {error.strerror}; check the path and its access") from None


def _read(
    file: BinaryIO, name: str, size: int, format: str | None, advance: Advance
) -> list[SourceRun]:
    start = file.read(_TELLING_BYTES)
    file.seek(0)
    if start.startswith(inspect_archive.SIGNATURE):
        records = inspect_archive.records(file, _document)
    elif name.lower().endswith(".csv"):
        records = langfuse_csv.records(file, MAX_LINE_BYTES)
    else:
        unread.refuse_text(start)
        return _runs_without_wrong_lines(file, size, format, advance)
    runs = _runs(records, format)
    advance(size)
    return runs


def read_traces(paths: Sequence[Path]) -> list[SourceRun]:
    """Read OTLP files as one, or raise BadFile."""
    damages = {path: Damage() for path in paths}

    def records() -> Iterator[Node]:
        for path, damage in damages.items():
            with path.open("rb") as file:
                yield from _records(file, path.stat().st_size, lambda _: None, damage)

    try:
        runs = otlp.read(records())
    except OSError as error:
        raise BadFile(f"cannot be read: {error.strerror}; check the path and its access") from None
    for path, damage in damages.items():
        for run in runs if damage.first else ():
            run.warn(f"in {label(path.name)}, {damage.warning()}")
    return runs


def _runs_without_wrong_lines(
    file: BinaryIO, size: int, format: str | None, advance: Advance
) -> list[SourceRun]:
    """A reader may have taken half of a line that it refuses, so it starts again without it."""
    wrong: list[WrongValue] = []
    while True:
        try:
            return _sound_runs(file, size, format, advance, Damage(wrong))
        except WrongValue as error:
            is_new = error.line is not None and all(error.line != one.line for one in wrong)
            wrong.append(error)
            if not is_new or len(wrong) > _MOST_WRONG_LINES:
                raise wrong[0] from None
        file.seek(0)
        advance = lambda _: None  # noqa: E731


def _sound_runs(
    file: BinaryIO, size: int, format: str | None, advance: Advance, damage: Damage
) -> list[SourceRun]:
    """The runs in what is not damaged. Any of them may have had a part in what is."""
    try:
        runs = _runs(_records(file, size, advance, damage), format)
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


def _records(file: BinaryIO, size: int, advance: Advance, damage: Damage) -> Iterator[Node]:
    """A file whose first line is a whole value is JSON Lines. Any other is read as a document."""
    started, bytes_read = False, 0
    for number in count(1):
        # The first line may turn out to be a whole document, written without line breaks.
        limit = MAX_LINE_BYTES if started or size > MAX_DOCUMENT_BYTES else MAX_DOCUMENT_BYTES
        line = file.readline(limit + 1)
        if not line:
            damage.refuse_if_most()
            return
        if len(line) > limit:
            raise _too_large("the line", limit, number)
        advance(len(line))
        bytes_read += len(line)
        if number in damage.wrong:
            damage.add(damage.wrong[number])
            started = True
            continue
        try:
            # After a crash, a file system can leave zeros where a write was under way.
            values = list(_values(line.strip(b"\0"), number))
        except _Malformed as error:
            if started and error.is_cut_short and not line.endswith(b"\n"):
                continue  # still being written
            is_opening = error.is_cut_short and not started and not damage.first
            if not is_opening or not line.endswith(b"\n") or _is_json_lines(file, line):
                damage.add(error)
                continue
            if size > MAX_DOCUMENT_BYTES:
                raise _too_large("the JSON document", MAX_DOCUMENT_BYTES) from None
            file.seek(0)
            document = file.read(MAX_DOCUMENT_BYTES)
            advance(len(document) - bytes_read)
            # The line on which a document starts says nothing, so its errors give only a path.
            yield from (Node(value) for value in _values(document, 1))
            return
        if line.startswith(b"\0") or line.endswith(b"\0"):
            damage.add(BadFile("not valid JSON: it has NUL bytes; export again", number))
        started = started or bool(values)
        damage.sound_lines += bool(values)
        yield from (Node(value, line=number) for value in values)


def _is_json_lines(file: BinaryIO, broken_line: bytes) -> bool:
    """Tell a damaged first record from the opening of a document, by the lines after it."""
    position = file.tell()
    following, third = file.readline(MAX_LINE_BYTES), file.read(1)
    file.seek(position)
    if broken_line.rstrip().endswith((b"[", b"{", b",", b":")) and third != b"{":
        return False
    return following.startswith(b"{") and following.rstrip().endswith(b"}")


class _Malformed(BadFile):
    """A file that is not valid JSON, perhaps only because it was cut short."""

    def __init__(self, problem: str, line: int, is_cut_short: bool) -> None:
        super().__init__(problem, line)
        self.is_cut_short = is_cut_short


def _values(data: bytes, first_line: int) -> Iterator[object]:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        is_cut = error.reason == "unexpected end of data"
        line = first_line + error.object.count(b"\n", 0, error.start)
        raise _Malformed("not UTF-8 text; unpack it, or save it as UTF-8", line, is_cut) from None
    end = 0
    while found := _NOT_SPACE.search(text, end):
        start = found.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            last = len(text.rstrip())
            is_cut = error.msg.startswith("Unterminated") or bool(
                _CUT_TOKEN.fullmatch(text, min(error.pos, last), last)
            )
            at_column = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            cause = "it ends in the middle of a value" if is_cut else at_column
            problem = f"not valid JSON: {cause}; mend it, or export again"
            line = first_line + text.count("\n", 0, min(error.pos, last))
            raise _Malformed(problem, line, is_cut) from None
        except RecursionError:
            raise BadFile(_TOO_DEEP, first_line) from None
        except ValueError:
            raise BadFile("a number has thousands of digits; remove it", first_line) from None
        if text.count("{", start, end) + text.count("[", start, end) > MAX_DEPTH and too_deep(
            value
        ):
            raise BadFile(_TOO_DEEP, first_line)
        yield value


def _document(data: bytes) -> object:
    return next(_values(data, 1), None)


def _too_large(what: str, limit_bytes: int, line: int | None = None) -> BadFile:
    return BadFile(f"{what} is over the limit of {limit_bytes // 2**20:,} MiB; split it", line)
