from typing import Any

import click

from cli.approval_options import decide, decision_parameters
from cli.options import json_option


@click.command("approve")
@decision_parameters
@click.option(
    "--skip", is_flag=True, help="For a second try: let the run go on without running it again."
)
@json_option
def command(skip: bool, **given: Any) -> int:
    """Allow the tool that a run waits for.

    Nothing runs until the application resumes the run. Exits 1 if the request has expired, and
    the run is then cancelled.
    """
    return decide("skipped" if skip else "approved", **given)
