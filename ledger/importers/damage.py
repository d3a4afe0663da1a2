"""The lines of a JSON Lines file that could not be read."""

from collections.abc import Sequence

from ledger.importers.source_run import BadFile, WrongValue
from projections.values import label

_MOST_NAMED = 5
_ENOUGH_TO_JUDGE = 1000


class Damage:
    """A few damaged lines are passed over with a warning. A file of little else is refused."""

    def __init__(self, wrong: Sequence[WrongValue] = ()) -> None:
        """`wrong` are the errors that an earlier reading met in well-formed lines."""
        self.wrong = {error.line: error for error in wrong}
        self.first: BadFile | None = None
        self.sound_lines = 0
        self._lines: list[int | None] = []

    def add(self, error: BadFile) -> None:
        self.first = self.first or error
        self._lines.append(error.line)
        if len(self._lines) >= _ENOUGH_TO_JUDGE:
            self.refuse_if_most()

    def refuse_if_most(self) -> None:
        if self.first and len(self._lines) > self.sound_lines:
            raise self.first

    def warning(self) -> str:
        places = (f"{label(one.place)} on line {line}" for line, one in self.wrong.items())
        wrong = f"; mend {', '.join(places)}" if self.wrong else ""
        return damage_warning(self._lines) + wrong


def damage_warning(lines: Sequence[int | None]) -> str:
    named, more = ", ".join(map(str, lines[:_MOST_NAMED])), len(lines) - _MOST_NAMED
    which = f"line {named} is" if len(lines) == 1 else f"lines {named} are"
    if more > 0:
        which = f"lines {named} and {more:,} more are"
    return f"{which} damaged; the rest was imported, so calls or results may be missing"
