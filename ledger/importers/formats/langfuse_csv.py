"""Langfuse's exports in CSV: a row for each observation, with JSON in some of the cells."""

import csv
import io
from collections.abc import Iterator
from typing import BinaryIO

from ledger.importers.formats.json_node import Node
from ledger.importers.source_run import BadFile, NotALog

_COLUMNS = ({"id", "type", "traceId", "startTime"}, {"id", "type", "trace_id", "start_time"})


def records(file: BinaryIO, max_cell_chars: int) -> Iterator[Node]:
    """Each row, as a JSON export would have it."""
    csv.field_size_limit(max(csv.field_size_limit(), max_cell_chars))
    is_export = False
    with io.TextIOWrapper(file, "utf-8-sig", newline="") as text:
        rows = csv.reader(text)  # not strict: some versions leave the quotes in a text undoubled
        try:
            names = next(rows, [])
            if not (is_export := any(columns <= set(names) for columns in _COLUMNS)):
                raise _not_an_export()
            for row in (row for row in rows if any(map(str.strip, row))):
                if len(row) != len(names):
                    raise csv.Error(f"the row has {len(row)} cells for {len(names)} columns")
                yield Node(dict(zip(names, map(_value, row), strict=True)), line=rows.line_num)
        except (csv.Error, UnicodeDecodeError) as error:
            problem = BadFile(f"not valid CSV in UTF-8: {error}; export again", rows.line_num)
            raise problem if is_export else _not_an_export() from None


def _not_an_export() -> NotALog:
    return NotALog("not Langfuse's observations in CSV; export those, with commas and in UTF-8")


def _value(cell: str) -> object:
    """Some versions write every value as JSON, and others all but text."""
    value = Node(cell).parsed() if cell.startswith(('"', "{", "[")) else cell
    return None if value == "" else value
