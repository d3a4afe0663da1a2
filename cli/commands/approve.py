import json
from typing import Any

import click

from cli.approval_options import decide, decision_parameters
from cli.options import json_option


def _json_object(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"this is no JSON: {error}") from None
    if not isinstance(value, dict):
        raise click.BadParameter('give a JSON object, such as {"order": "A1", "cents": 200}')
    return value


@click.command("approve")
@decision_parameters
@click.option(
    "--skip", is_flag=True, help="For a second try: let the run go on without running it again."
)
@click.option(
    "--arguments",
    metavar="JSON",
    callback=_json_object,
    help="Approve these in place of those that were asked for. Any left out get their defaults.",
)
@json_option
def command(skip: bool, **given: Any) -> int:
    """Allow the tool that a run waits for.

    Nothing runs until the application resumes or enters the run. Exits 1 if the request has
    expired, and the run is then cancelled.
    """
    return decide("skipped" if skip else "approved", **given)
