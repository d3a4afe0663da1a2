"""Import files and folders. One that is bad does not stop the others."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypedDict

from ledger.context import LedgerContext
from ledger.importers.detect import MAX_FILE_BYTES, read_file, read_traces
from ledger.importers.source_run import BadFile, NotALog, SourceRun
from ledger.importers.split_traces import sharing_traces, trace_ids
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


class BatchImport:
    """Imports files into `report`. `advance` is given twice each one's size: to read and write."""

    def __init__(
        self,
        context: Callable[[], LedgerContext],
        format: str | None,
        labels: Labels,
        report: ImportSummary,
        advance: Callable[[int], object],
        *,
        with_excerpts: bool = False,
    ) -> None:
        self._with_excerpts = with_excerpts
        self._context, self._format, self._labels = context, format, labels
        self._report, self._advance = report, advance
        self._traces: dict[Path, set[str]] = {}
        self._sub_agents: set[str | None] = set()
        self._excerpts: list[tuple[Path, SourceRun]] = []
        self._copied: set[str | None] = set()
        self._parents: list[tuple[Path, str, set[str]]] = []

    def run(self, files: list[Found]) -> None:
        """Import them all. Files that share a trace are read together."""
        waiting = {file.path: file for file in files}
        for file in files if self._format in (None, "otlp") else ():
            is_opened = _is_opened(file) and 0 < file.size_bytes <= MAX_FILE_BYTES
            if is_opened and (ids := trace_ids(file.path)) is not None:
                self._traces[file.path] = ids
        groups = sharing_traces(self._traces)
        for file in files:
            if file.path in waiting:
                group = [waiting.pop(path) for path in sorted(groups.get(file.path, [file.path]))]
                self._import_group(group)
        for path, run in self._excerpts:
            if run.sub_agent_id not in self._sub_agents:
                self._write_runs(path, {}, [run], 0)
        for path, run_id, started in self._parents:
            if missing := started - self._sub_agents:
                cause = (
                    f"{len(missing):,} of its sub-agents' files were not in this import, and its "
                    "own figures leave their calls out; import the whole folder"
                )
                if missing & self._copied:
                    cause += ", or give --sub-agents-from-parent if they are gone"
                self._report.warnings.append(FileWarning(path=path, cause=cause, runs=[run_id]))

    def _import_group(self, files: list[Found]) -> None:
        size_bytes = sum(file.size_bytes for file in files)
        if len(files) > 1 and size_bytes <= MAX_FILE_BYTES:
            try:
                runs = read_traces([file.path for file in files])
            except BadFile:
                pass  # read alone, the bad one is named, and the others' steps are joined by id
            else:
                self._advance(size_bytes)
                self._write(files, runs)
                return
        for file in files:
            self._import_file(file)

    def _import_file(self, file: Found) -> None:
        report = self._report
        if not _is_opened(file):
            report.skipped.append(file.path)
            self._advance(2 * file.size_bytes)
            return
        try:
            runs = read_file(file.path, self._format, self._advance)
        except BadFile as error:
            if isinstance(error, NotALog) and not file.is_named:
                report.skipped.append(file.path)
            else:
                report.errors.append({"path": file.path, "line": error.line, "cause": str(error)})
            self._advance(file.size_bytes)
            return
        self._write([file], runs)

    def _write(self, files: list[Found], runs: list[SourceRun]) -> None:
        report, first = self._report, files[0].path
        report.files += len(files)
        paths = {one: f.path for f in reversed(files) for one in self._traces.get(f.path, ())}
        share_bytes = sum(file.size_bytes for file in files) // max(len(runs), 1)
        self._write_runs(first, paths, runs, share_bytes)

    def _write_runs(
        self, first: Path, paths: dict[str, Path], runs: list[SourceRun], share_bytes: int
    ) -> None:
        report = self._report
        streams: set[str] = set()
        warned: dict[tuple[Path, str], list[str]] = {}
        if not runs and first in self._traces:
            warned[first, "no span in it is a model call in a known convention"] = []
        for run in runs:
            run_id, change = ImportWriter(self._context(), run, self._labels, streams).write()
            path, source_id = paths.get(run.source_id, first), label(run.source_id)
            streams.add(run_id)
            report.runs.append(
                RunOutcome(
                    id=run_id, change=change, path=path, format=run.format, source_id=source_id
                )
            )
            for cause in run.warnings:
                warned.setdefault((path, cause), []).append(run_id)
            self._sub_agents.add(run.sub_agent_id)
            if self._with_excerpts:
                self._excerpts += ((path, excerpt) for excerpt in run.excerpts)
            self._copied.update(excerpt.sub_agent_id for excerpt in run.excerpts)
            if run.sub_agent_ids:
                self._parents.append((path, run_id, run.sub_agent_ids))
            self._advance(share_bytes)
        for (path, cause), run_ids in warned.items():
            report.warnings.append(FileWarning(path=path, cause=cause, runs=run_ids))


def _is_opened(file: Found) -> bool:
    return file.is_named or _may_be_a_log(file.path)


def _may_be_a_log(path: Path) -> bool:
    """Others are not even opened: closing the ledger's own file would drop SQLite's locks on it."""
    name = path.name.lower().removesuffix(".gz")
    return name.endswith((".json", ".jsonl", ".ndjson", ".eval", ".traj", ".csv"))
