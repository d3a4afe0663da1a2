"""The long form: python -m tests.torture"""

import os
import shutil
import tempfile
from contextlib import chdir, nullcontext
from functools import partial
from pathlib import Path

import click

from tests.formats import releases
from tests.support import postgres
from tests.torture.defects import DEFECTS
from tests.torture.failover import replicated
from tests.torture.trial import Trial
from tests.torture.upgrade import Upgrade

PROBLEMS_SHOWN = 20
# What runs, and what starts its server.
TRIALS = {
    "sqlite": (Trial, None),
    "postgres": (Trial, postgres.throwaway_server),
    "failover": (Trial, replicated),
    "sqlite-upgrade": (Upgrade, None),
    "postgres-upgrade": (Upgrade, postgres.throwaway_server),
}
_FOR_DEFECTS = TRIALS | {"lossy-failover": (Trial, partial(replicated, is_synchronous=False))}


@click.command()
@click.option("--seed", default=1)
@click.option("--size", default=300, type=click.IntRange(min=25), help="About how many calls.")
@click.option("--writers", default=8, type=click.IntRange(min=2))
@click.option("--trial", "trials", multiple=True, type=click.Choice(list(TRIALS)))
@click.option("--defects", is_flag=True, help="Plant defects, and fail if one goes unnoticed.")
@click.option("--defect", "chosen", multiple=True, type=click.Choice(list(DEFECTS)))
def torture(trials, defects, chosen, **settings):
    """Inject faults into writers that share budgets, and check the ledger against a tally."""
    os.environ.pop("HALTLEDGER_CONFIG", None)
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
    if defects or chosen:
        passed = [_notices(name, settings) for name in chosen or DEFECTS]
    else:
        passed = [_agrees(name, settings) for name in trials or TRIALS]
    raise SystemExit(not all(passed))


def _run(name, settings):
    kind, start_server = _FOR_DEFECTS[name]
    if start_server and not postgres.find_binaries():
        raise click.UsageError("PostgreSQL's initdb is missing; install it, or give --trial sqlite")
    if kind is Upgrade and not releases.is_in_clone(releases.FIRST_RELEASE):
        raise click.UsageError("the first release is not in this clone; run: git fetch --unshallow")
    folder = Path(tempfile.mkdtemp(prefix="haltledger-torture-"))
    running = start_server(postgres.find_binaries()) if start_server else nullcontext()
    with chdir(folder), running as server:
        return folder, kind(folder, server, **settings).run()


def _agrees(name, settings):
    click.echo(f"{name}: " + ", ".join(f"{setting} {n}" for setting, n in settings.items()))
    folder, report = _run(name, settings)
    for what, number in report.happened.items():
        click.echo(f"{number:8,}  {what}")
    for problem in report.problems[:PROBLEMS_SHOWN]:
        click.echo(f"  {problem}")
    if report.problems:
        click.echo(f"FAILED with {len(report.problems):,} problems; the tally is in {folder}")
    else:
        click.echo("The ledger agrees with the tally.")
        shutil.rmtree(folder)
    return not report.problems


def _notices(name, settings):
    defect = DEFECTS[name]
    with defect.plant():
        folder, report = _run(defect.trial, settings)
    shutil.rmtree(folder)
    sign = next((problem for problem in report.problems if defect.problem in problem), None)
    click.echo(f"{name}: {sign or 'FAILED, since it went unnoticed'}")
    return sign is not None


torture()
