"""Split a file into JSON records, whether it is JSON Lines or one document."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import count
from typing import BinaryIO

from ledger.importers.damage import Damage
from ledger.importers.formats.json_node import MAX_DEPTH, Node
from ledger.importers.source_run import BadFile
from ledger.log.json_value import nests_deeper_than

MAX_DOCUMENT_BYTES = 256 * 2**20
MAX_LINE_BYTES = 64 * 2**20

# Not orjson: it refuses the lone surrogates and NaNs that real logs hold.
_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
# What is left where a file stops inside a literal, a number or an escape.
_CUT_TOKEN = re.compile(r"(t|tr|tru|f|fa|fal|fals|n|nu|nul|[-.]|[eE][-+]?|\\?u[0-9a-fA-F]{0,4})?")
_TOO_DEEP = f"JSON is nested more than {MAX_DEPTH} levels deep; flatten or remove that value"

Advance = Callable[[int], object]


def read_records(
    file: BinaryIO, size_bytes: int, advance: Advance, damage: Damage
) -> Iterator[Node]:
    """A file whose first line is a whole value is JSON Lines. Any other is read as a document."""
    started, bytes_read = False, 0
    for number in count(1):
        # The first line may turn out to be a whole document, written without line breaks.
        limit = MAX_LINE_BYTES if started or size_bytes > MAX_DOCUMENT_BYTES else MAX_DOCUMENT_BYTES
        line = file.readline(limit + 1)
        if not line:
            damage.refuse_if_most()
            return
        if len(line) > limit:
            raise too_large("the line", limit, number)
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
            if size_bytes > MAX_DOCUMENT_BYTES:
                raise too_large("the JSON document", MAX_DOCUMENT_BYTES) from None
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
        brackets = text.count("{", start, end) + text.count("[", start, end)
        if brackets > MAX_DEPTH and nests_deeper_than(value, MAX_DEPTH):
            raise BadFile(_TOO_DEEP, first_line)
        yield value


def parse_document(data: bytes) -> object:
    return next(_values(data, 1), None)


def too_large(what: str, limit_bytes: int, line: int | None = None) -> BadFile:
    return BadFile(f"{what} is over the limit of {limit_bytes // 2**20:,} MiB; split it", line)
