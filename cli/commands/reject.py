from typing import Any

import click

from cli.approval_options import decide, decision_parameters
from cli.options import json_option


@click.command("reject")
@decision_parameters
@json_option
def command(**given: Any) -> int:
    """Refuse the tool that a run waits for, and cancel the run.

    Exits 1 if the request had already expired.
    """
    return decide("rejected", **given)
