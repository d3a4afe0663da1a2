"""The long form: python -m tests.torture.service"""

import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import click

from tests.support import postgres
from tests.torture.service.soak import Soak

SHOWN_OF_EACH_KIND = 4


@click.command()
@click.option("--seed", default=1)
@click.option("--clients", default=200, type=click.IntRange(12, 500))
@click.option("--outage-seconds", default=30, type=click.IntRange(7, 60))
@click.option("--calm-seconds", default=5, type=click.IntRange(0, 60))
def soak(**settings):
    """Put the guide's web service through hang-ups and outages, and check it against a bill."""
    if (binaries := postgres.find_binaries()) is None:
        raise click.UsageError("PostgreSQL's initdb is missing; install it")
    folder = Path(tempfile.mkdtemp(prefix="haltledger-soak-"))
    click.echo("service: " + ", ".join(f"{name} {n}" for name, n in settings.items()))
    with postgres.throwaway_server(binaries) as server:
        report = Soak(folder, server, **settings).run()
    for what, number in report.happened.items():
        click.echo(f"{number:8,}  {what}")
    by_kind = defaultdict(list)
    for problem in report.problems:
        by_kind[problem.partition(":")[0]].append(problem)
    for kind, problems in by_kind.items():
        click.echo("\n  ".join([f"{kind} ({len(problems):,})", *problems[:SHOWN_OF_EACH_KIND]]))
    if report.problems:
        click.echo(
            f"FAILED with {len(report.problems):,} problems; the service's log is in {folder}"
        )
        raise SystemExit(1)
    click.echo("The ledger agrees with the bill.")
    shutil.rmtree(folder)


soak()
