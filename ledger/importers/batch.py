"""Import files and folders. One that is bad does not stop the others."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypedDict

from ledger.context import LedgerContext
from ledger.importers.detect import read_file
from ledger.importers.source_run import BadFile, NotALog
from ledger.importers.writer import Change, ImportWriter, Labels
from projections.values import label


class Found(NamedTuple):
    """A file to import."""

    path: Path
    size_bytes: int
    is_named: bool  # by the person, who therefore takes it for a log


class RunOutcome(TypedDict):
    """What an import did with one run."""

    id: str
    change: Change
    path: Path
    format: str
    source_id: str


class FileError(TypedDict):
    """Why a file could not be imported."""

    path: Path
    line: int | None
    cause: str


class FileWarning(TypedDict):
    """Why the figures of some runs of a file may be wrong."""

    path: Path
    cause: str
    runs: list[str]


class ImportResult(TypedDict):
    """How many runs met each `Change`, with the runs and files behind those counts."""

    files: int
    new: int
    grown: int
    corrected: int
    unchanged: int
    erased: int
    runs: list[RunOutcome]
    skipped: list[Path]
    errors: list[FileError]
    warnings: list[FileWarning]


@dataclass
class ImportSummary:
    """What became of all the files of one import."""

    files: int = 0
    runs: list[RunOutcome] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    errors: list[FileError] = field(default_factory=list)
    warnings: list[FileWarning] = field(default_factory=list)

    def result(self) -> ImportResult:
        changes = Counter(run["change"] for run in self.runs)
        return {
            "files": self.files,
            "new": changes["new"],
            "grown": changes["grown"],
            "corrected": changes["corrected"],
            "unchanged": changes["unchanged"],
            "erased": changes["erased"],
            "runs": self.runs,
            "skipped": self.skipped,
            "errors": self.errors,
            "warnings": self.warnings,
        }


def find_files(paths: Iterable[Path], report: ImportSummary) -> list[Found]:
    """Each file once, in a fixed order. Links to folders are followed only where they are named."""
    found: dict[str, Found] = {}
    for given in paths:
        is_named = not os.path.isdir(given)
        for path in [given] if is_named else _walk(given, report):
            size_bytes = os.path.getsize(path) if os.path.isfile(path) else 0
            if (real := os.path.realpath(path)) not in found or is_named:
                found[real] = Found(path, size_bytes, is_named)
    return list(found.values())


def _walk(folder: Path, report: ImportSummary) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        cause = f"cannot be read: {error.strerror}; check its access"
        report.errors.append({"path": Path(error.filename), "line": None, "cause": cause})

    for parent, folders, names in os.walk(folder, onerror=unreadable):
        folders.sort()
        yield from (Path(parent, name) for name in sorted(names))


def import_file(
    context: Callable[[], LedgerContext],
    file: Found,
    format: str | None,
    labels: Labels,
    report: ImportSummary,
    advance: Callable[[int], object],
) -> None:
    """`advance` is given twice the file's size in all: once for reading, once for writing."""
    if not file.is_named and not _may_be_a_log(file.path):
        report.skipped.append(file.path)
        advance(2 * file.size_bytes)
        return
    try:
        runs = read_file(file.path, format, advance)
    except BadFile as error:
        if isinstance(error, NotALog) and not file.is_named:
            report.skipped.append(file.path)
        else:
            report.errors.append({"path": file.path, "line": error.line, "cause": str(error)})
        advance(file.size_bytes)
        return
    report.files += 1
    streams: set[str] = set()
    warned: dict[str, list[str]] = {}
    for run in runs:
        run_id, change = ImportWriter(context(), run, labels, streams).write()
        streams.add(run_id)
        for cause in run.warnings:
            warned.setdefault(cause, []).append(run_id)
        report.runs.append(
            RunOutcome(
                id=run_id,
                change=change,
                path=file.path,
                format=run.format,
                source_id=label(run.source_id),
            )
        )
        advance(file.size_bytes // len(runs))
    report.warnings += (FileWarning(path=file.path, cause=c, runs=ids) for c, ids in warned.items())


def _may_be_a_log(path: Path) -> bool:
    """Others are not even opened: closing the ledger's own file would drop SQLite's locks on it."""
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson", ".eval", ".traj")
