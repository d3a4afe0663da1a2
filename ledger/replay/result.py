"""The verdict of a re-execution."""

import json
from dataclasses import dataclass
from difflib import unified_diff
from os.path import commonprefix

_LONGEST_LINE_CHARS, _LEAD_CHARS = 200, 40


@dataclass(frozen=True)
class Divergence:
    """The first place where the code left the recording. `version` is the recorded event's."""

    step: int | None
    version: int
    what: str
    diff: str

    def __str__(self) -> str:
        step = f"step {self.step}, " if self.step else ""
        return f"at {step}event {self.version}: {self.what}\n{self.diff}"


@dataclass(frozen=True, repr=False)
class Replay:
    """True if the code did the same again. `status` and `reason` are the recording's.

    `skipped_calls` were recorded while a tool ran, and are taken for that tool's own work.
    """

    run_id: str
    status: str
    reason: str | None
    divergence: Divergence | None
    skipped_calls: int

    @property
    def same(self) -> bool:
        return self.divergence is None

    def __bool__(self) -> bool:
        return self.same

    def __repr__(self) -> str:
        # pytest keeps only the two ends of a long repr, so the place comes first.
        if self.divergence is not None:
            return f"diverged {self.divergence}"
        return f"same: {self.status}" + (f", {self.reason}" if self.reason else "")


def lines_of(value: object) -> list[str]:
    """Indented JSON, in which each line of a long prompt has a line of its own."""
    text = json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False)
    return text.replace("\\n", "\\n\n").split("\n")


def diff_of(recorded: object, replayed: object) -> str:
    """A unified diff of two values, with long lines shortened."""
    lines = list(
        unified_diff(lines_of(recorded), lines_of(replayed), "recorded", "replayed", lineterm="")
    )
    return "\n".join(_shortened(line, lines) for line in lines)


def _shortened(line: str, lines: list[str]) -> str:
    """A long line is shown from just before it parts from its counterpart."""
    if len(line) <= _LONGEST_LINE_CHARS:
        return line
    other_sign = {"+": "-", "-": "+"}.get(line[0])
    others = (other[1:] for other in lines if other[:1] == other_sign)
    shared = (len(commonprefix([line[1:], other])) for other in others)  # noqa: RUF071
    start = max(0, max(shared, default=0) - _LEAD_CHARS)
    rest = line[1 + start :]
    cut = "..." if len(rest) > _LONGEST_LINE_CHARS else ""
    return f"{line[0]}{'...' if start else ''}{rest[:_LONGEST_LINE_CHARS]}{cut}"
