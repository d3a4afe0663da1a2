import sys
from collections import deque
from contextlib import ExitStack, redirect_stdout
from datetime import UTC, datetime
from pathlib import Path

import click

from cli.options import filters, open_ledger
from cli.pages.files import written_whole
from cli.tables import Form, say_csv, table_options
from cli.terminal import EXIT_ERROR, EXIT_FINDING, complain, paragraph, progress, say_json
from cli.time_options import chosen_zone
from cli.views.report import verdict_words
from ledger.evidence.open_bundle import verify_for_report
from ledger.evidence.unpack import BundleStore
from ledger.evidence.verify_ledger import verify_ledger
from ledger.queries.run_ids import count_streams, newest_run
from ledger.queries.selection import RunFilter
from ledger.report.build import LIST_ROWS, ReportBuilder
from ledger.report.run_rows import RUN_COLUMNS

_FILE = click.Path(path_type=Path)


@click.command("report")
@click.option("--out", metavar="FILE", help="Write FILE.html, FILE.json or FILE.csv.")
@click.option("--checkpoint", metavar="FILE", type=_FILE, help="Verify against it. It needs --key.")
@click.option("--key", metavar="KEY.pub", type=_FILE, help="The public key.")
@click.option(
    "--limit",
    metavar="N",
    type=click.IntRange(0),
    default=LIST_ROWS,
    help=f"The most rows in each list; 0 for all. Default: {LIST_ROWS}. CSV always has every run.",
)
@click.option(
    "--arguments",
    is_flag=True,
    help="Show the arguments of each call that needed an approval. They may hold personal data.",
)
@filters
@table_options
def command(
    out: str | None,
    checkpoint: Path | None,
    key: Path | None,
    limit: int,
    arguments: bool,
    selection: RunFilter,
    form: Form,
) -> int:
    """Write a report for an auditor, from the audited log.

    It holds no prompt, result or user id, unless --arguments brings one in. CSV is a row for each
    run, with its verdict. Exits 1 if there is a finding, and 2 if the ledger has runs and the
    filters match no run and no act on one.
    """
    kind = _kind(out, form)
    if (checkpoint is None) != (key is None):
        raise click.UsageError("give --checkpoint FILE together with --key KEY.pub")
    store, verification = open_ledger("read"), None
    with ExitStack() as stack:
        # First, so that a wrong path is refused before the long read.
        file = sys.stdout
        if out is not None:
            file = stack.enter_context(written_whole(out, store, *filter(None, (checkpoint, key))))
        if checkpoint and key and isinstance(store, BundleStore):
            verification = verify_for_report(store, checkpoint, key, selection)
        elif checkpoint and key:
            with progress("Verifying", lambda: count_streams(store)) as advance:
                verification = verify_ledger(store, checkpoint, key, advance)
        most_rows, now = limit or None, datetime.now(UTC)
        stack.enter_context(redirect_stdout(file))
        builder = ReportBuilder(
            store,
            selection,
            most_rows,
            now,
            verification,
            zone=chosen_zone(),
            with_arguments=arguments,
        )
        everything = selection.is_everything
        with progress("Auditing", lambda: count_streams(store) if everything else None) as advance:
            rows = builder.read(advance)
            if kind == "csv":
                say_csv(RUN_COLUMNS, ([row.get(column) for column in RUN_COLUMNS] for row in rows))
            else:
                deque(rows, maxlen=0)  # only the CSV has a row for each run
        report = builder.report
        if kind == "json":
            say_json(report)
        elif kind == "html":
            from cli.pages.render import render

            file.write(render("report.html", **report))

    verdict = report["verdict"]
    if out is not None:
        paragraph(
            f"Wrote {out}. {verdict_words(verdict)}", colour=None if verdict["passed"] else "red"
        )
    elif not verdict["runs"] or (kind == "csv" and not verdict["passed"]):
        complain(verdict_words(verdict))  # a finding may be in no run's row
    if not verdict["passed"]:
        return EXIT_FINDING
    has_selected = verdict["runs"] or verdict["other_runs"]
    return 0 if has_selected or newest_run(store) is None else EXIT_ERROR


def _kind(out: str | None, form: Form) -> str:
    if (out is None) == (form == "text"):
        raise click.UsageError("give one of --out FILE.html, --json and --csv")
    kind = form if out is None else Path(out).suffix.lower().removeprefix(".")
    if kind not in ("html", "json", "csv"):
        raise click.UsageError("--out: end the file's name with .html, .json or .csv")
    return kind
