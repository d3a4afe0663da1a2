from typing import Any

import click

from cli.approval_options import decide, decision_parameters
from cli.options import json_option


@click.command("reject")
@decision_parameters
@click.option(
    "--go-on", is_flag=True, help="Do not cancel the run. Its model is told, with the note."
)
@json_option
def command(**given: Any) -> int:
    """Refuse the tool that a run waits for, and cancel the run.

    Exits 1 if the request had already expired.
    """
    return decide("rejected", **given)
