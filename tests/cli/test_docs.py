import os
from pathlib import Path

import click

from cli.main import haltledger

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
        yield f"## {title}\n\n```text\n{context.get_help()}\n```\n"
        if isinstance(context.command, click.Group):
            yield from sections(context)


def test_the_reference_is_the_help_text_of_every_command():
    expected = f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n\n{reference()}"
    if os.environ.get("HALTLEDGER_WRITE_DOCS"):
        PAGE.write_text(expected)

    assert PAGE.read_text() == expected, f"docs/reference/commands.md is stale. {MARK}"
