from collections import Counter
from functools import cache
from pathlib import Path
from typing import get_args

import click

from cli.options import command_line, json_option, open_ledger
from cli.terminal import EXIT_ERROR, complain, heading, paragraph, progress, say, say_json
from cli.views.formats import counted
from ledger.config import load_config, merged
from ledger.context import LedgerContext
from ledger.importers.batch import BatchImport, ImportSummary, find_files
from ledger.importers.detect import FORMATS
from ledger.importers.writer import Change, Labels
from ledger.log.content_writer import ContentPolicy
from ledger.prices import PriceList

_MOST_WARNINGS = 10


def _tags(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> object:
    parts = [text.partition("=") for text in given]
    for key, equals, value in parts:
        if not (key and equals):
            raise click.BadParameter(f"{key + equals + value!r} is no tag; write KEY=VALUE")
    return {key: value for key, _, value in parts}


@click.command("import")
@click.argument(
    "paths",
    metavar="PATH...",
    nargs=-1,
    required=True,
    type=click.Path(readable=False, path_type=Path),
)
@click.option("--format", type=click.Choice(FORMATS), help="Default: recognised in each file.")
@click.option("--name", metavar="NAME", help="Of each new run. Default: from its source.")
@click.option(
    "--tag", "tags", metavar="KEY=VALUE", multiple=True, callback=_tags, help="Of each new run."
)
@click.option("--route", metavar="ROUTE", help="Of each new run. Its limits are not applied.")
@click.option("--user", metavar="ID", help="Of each new run.")
@click.option("--no-content", is_flag=True, help="Keep only digests of replies and tool calls.")
@click.option(
    "--sub-agents-from-parent",
    is_flag=True,
    help="Where a Claude Code sub-agent's file is missing, use its parent's partial copy.",
)
@json_option
def command(
    paths: tuple[Path, ...],
    format: str | None,
    name: str | None,
    tags: dict[str, str],
    route: str | None,
    user: str | None,
    no_content: bool,
    sub_agents_from_parent: bool,
    as_json: bool,
) -> int:
    """Bring in runs that other programs logged.

    A PATH is a file, or a folder to search for logs, which may be gzipped. Importing again
    adds only what is new. The runs are recorded, not enforced, and count against no budget.
    A bad file does not stop the others, and the command exits 2. So it does with no run found.
    """
    config, summary = load_config(), ImportSummary()
    route = route and config.route_for("", route)
    labels = Labels(name, tags, route, user, merged(config.layers(route))[0])

    @cache  # so that a mistyped path creates no ledger
    def context() -> LedgerContext:
        content, prices = ContentPolicy(keep=not no_content), PriceList(config.prices)
        return LedgerContext(open_ledger("create"), content=content, prices=prices)

    files = find_files(paths, summary)
    with progress("Importing", lambda: 2 * sum(file.size_bytes for file in files)) as advance:
        BatchImport(
            context, format, labels, summary, advance, with_excerpts=sub_agents_from_parent
        ).run(files)

    for error in summary.errors:
        line = f", line {error['line']}" if error["line"] else ""
        complain(f"{error['path']}{line}: {error['cause']}")
    if as_json:
        say_json(summary.result())
    else:
        say_import(summary)
    return EXIT_ERROR if summary.errors or not summary.runs else 0


def say_import(summary: ImportSummary) -> None:
    runs = summary.runs
    counts = Counter(run["change"] for run in runs)
    if runs:
        changes = ", ".join(f"{counts[c]:,} {c}" for c in get_args(Change) if c != "erased")
        paragraph(f"{counted(len(runs), 'run')} in {counted(summary.files, 'file')}: {changes}.")
    elif summary.errors:
        say("Nothing was imported.")
    else:
        paragraph(f"Found no runs. The formats are {', '.join(FORMATS)}.")
    if counts["erased"]:
        say(f"Left {counted(counts['erased'], 'erased run')} alone.")
    if summary.skipped:
        say(f"Skipped {counted(len(summary.skipped), 'file')} with no log; --json has the list.")
    if runs and summary.errors:
        say(f"Could not import {counted(len(summary.errors), 'file')}.", "red")
    for warning in summary.warnings[:_MOST_WARNINGS]:
        paragraph(f"{warning['path']}: {warning['cause']}", "Warning: ", "yellow")
    if (more := len(summary.warnings) - _MOST_WARNINGS) > 0:
        say(f"And {counted(more, 'more warning')}; --json has the list.", "yellow")
    if runs:
        heading("They are recorded, not enforced. Try a limit on them, or look at them:")
        whatif = "whatif --set max_steps=30 --set loop_threshold=3"
        for words in whatif, "runs --status imported", f"show {runs[-1]['id']}":
            say(f"  {command_line(words)}")
