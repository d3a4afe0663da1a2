import os
from copy import copy
from pathlib import Path

import click

from cli.main import haltledger
from ledger.queries.selection import RunFilter

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "commands.md"
MARK = (
    "<!-- Generated from the help text: HALTLEDGER_WRITE_DOCS=1 pytest tests/cli/test_docs.py -->"
)


def reference():
    root = click.Context(
        haltledger, info_name="haltledger", terminal_width=80, **haltledger.context_settings
    )
    return "\n".join([f"```text\n{root.get_help()}\n```\n", *sections(root)])


def sections(parent):
    for name in parent.command.list_commands(parent):
        context = click.Context(parent.command.get_command(parent, name), parent, name)
        title = context.command_path.removeprefix("haltledger ")
        yield f"## {title}\n\n{help_without_repeats(context)}\n"
        if isinstance(context.command, click.Group):
            yield from sections(context)


def help_without_repeats(context):
    """Only `runs` spells out the filters, and only the first page of help has --help."""
    command, runs = copy(context.command), haltledger.get_command(context, "runs")
    filters = {p.opts[0]: p.help for p in runs.params if p.name in RunFilter._fields}
    shared = [p for p in command.params if (p.opts[0], getattr(p, "help", "")) in filters.items()]
    if context.command is runs:
        shared = []
    command.params = [p for p in command.params if p not in shared]
    command.add_help_option = False
    text = f"```text\n{command.get_help(context).rstrip()}\n```"
    if not shared:
        return text
    lacking = [f"`{flag}`" for flag in filters if flag not in (p.opts[0] for p in shared)]
    but = f", without {' and '.join(lacking)}" if lacking else ""
    return f"{text}\n\nIt takes the filters of [`runs`](#runs){but}."


def test_the_reference_is_the_help_text_of_every_command():
    expected = f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n\n{reference()}"
    if os.environ.get("HALTLEDGER_WRITE_DOCS"):
        PAGE.write_text(expected)

    assert PAGE.read_text() == expected, f"docs/reference/commands.md is stale. {MARK}"
