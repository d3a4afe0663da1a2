"""Everything that the command line prints goes through here, so recorded text stays text.

Our own output is plain ASCII, and colour only repeats what the words say.
"""

import json
import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

import click

from cli.embedded import current_host

EXIT_FINDING, EXIT_ERROR = 1, 2
_NARROWEST, _WIDEST = 60, 120


def safe(text: str) -> str:
    """Spell out what a terminal would act on or hide: controls, bidi marks, lone surrogates."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def width() -> int:
    return max(_NARROWEST, min(shutil.get_terminal_size().columns, _WIDEST))


def say(line: str = "", colour: str | None = None, *, bold: bool = False) -> None:
    line = safe(line)
    if (colour or bold) and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        line = click.style(line, fg=colour, bold=bold)
    print(line)


def heading(text: str) -> None:
    say()
    say(text, bold=True)


def paragraph(text: str, lead: str = "", colour: str | None = None) -> None:
    """Print wrapped text. It breaks only at spaces, so that an id or a number stays whole."""
    wrapper = textwrap.TextWrapper(
        width(), lead, " " * len(lead), break_long_words=False, break_on_hyphens=False
    )
    for line in wrapper.wrap(safe(text)):
        say(line, colour)


def clipped(text: str, lead: str = "") -> None:
    """One line of recorded content. `--json` has the whole of it."""
    from rich.cells import cell_len, set_cell_size

    room = width()
    line = safe(lead + text[:room])
    say(line if cell_len(line) <= room else set_cell_size(line, room - 3).rstrip() + "...")


def table(
    rows: Sequence[Sequence[str]],
    *,
    right: Collection[int] = (),
    indent: str = "",
    header: bool = True,
    colours: Sequence[str | None] = (),
) -> None:
    """Print a table. No cell is cut or wrapped, so that grep and awk work on it."""
    from rich.cells import cell_len

    cells = [[safe(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        padded = []
        for column, cell in enumerate(row):
            gap = " " * (widths[column] - cell_len(cell))
            padded.append(gap + cell if column in right else cell + gap)
        colour = colours[number] if colours else None
        say((indent + "  ".join(padded)).rstrip(), colour, bold=header and number == 0)


def to_json(value: object, indent: int | None = None) -> str:
    """JSON in ASCII only, so it is as safe on a terminal as it is in a pipe."""
    return json.dumps(value, indent=indent, default=_plain)


def _plain(value: object) -> object:
    from pydantic import BaseModel  # here, so that --help starts quickly

    return value.model_dump(mode="json") if isinstance(value, BaseModel) else as_text(value)


def _print_json(text: str) -> None:
    host = current_host()
    (host.print_json if host else print)(text)


def say_json(value: object) -> None:
    _print_json(to_json(value, indent=2))


def say_json_lines(items: Iterable[object]) -> None:
    for item in items:
        _print_json(to_json(item))


def say_json_array(items: Iterable[object]) -> None:
    """Print an array, with its items as they come."""
    _print_items("[", items, "]")


def say_streamed_json(
    key: str, items: Iterable[object], rest: Callable[[], Mapping[str, object]]
) -> None:
    """Print one object: the items under `key` as they come, then the keys known only after."""
    _print_items(f'{{"{key}": [', items, "],")
    _print_json(to_json(rest(), indent=2).removeprefix("{\n"))


def _print_items(opening: str, items: Iterable[object], closing: str) -> None:
    line = opening
    for number, item in enumerate(items):
        _print_json(f"{line}," if number else line)
        line = f"  {to_json(item)}"
    _print_json(line + closing)


def complain(message: str) -> None:
    if host := current_host():
        host.warnings.append(message)
    else:
        print(f"haltledger: {safe(message)}", file=sys.stderr)


def complain_of(failures: Mapping[str, str]) -> int:
    """Name each run that a command had to pass over, and return the exit code."""
    for run_id, cause in failures.items():
        complain(f"passed over run {run_id}: {cause}")
    return EXIT_ERROR if failures else 0


@contextmanager
def progress(label: str, total: Callable[[], int | None]) -> Iterator[Callable[[int], None]]:
    """Yield what advances a bar on standard error. Off a terminal, `total` is never asked."""
    if host := current_host():
        with host.progress(total) as advance:
            yield advance
        return
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    shared = sys.stdout.isatty()  # then our lines must go above the bar
    with Progress(*columns, console=console, transient=True, redirect_stdout=shared) as bar:
        task = bar.add_task(label, total=total())
        yield lambda done: bar.advance(task, done)


def as_text(value: object) -> str:
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat().replace("+00:00", "Z")
    return str(value)  # such as bytes, in a column that somebody edited
