"""What `approve` and `reject` share."""

from collections.abc import Callable
from typing import Any

import click

from cli.options import content_note_option, open_ledger, somebody
from cli.terminal import EXIT_FINDING, say_json
from cli.views.approvals import say_answer
from ledger.admin.approvals import Answer, Decision, answer
from ledger.context import LedgerContext
from ledger.queries.run_ids import resolve_run

_PARAMETERS = (
    click.argument("run"),
    click.option(
        "--by",
        metavar="NAME",
        required=True,
        callback=somebody,
        help="Who decides. It stays in the log, unverified.",
    ),
    content_note_option,
    click.option(
        "--digest",
        metavar="DIGEST",
        help="Decide only if the run still waits for the request that `approvals` showed.",
    ),
)


def decision_parameters(command: Callable[..., Any]) -> Callable[..., Any]:
    for parameter in reversed(_PARAMETERS):
        command = parameter(command)
    return command


def decide(decision: Decision, run: str, as_json: bool, **given: Any) -> int:
    context = LedgerContext(open_ledger("write"))
    request = answer(context, resolve_run(context.store, run), Answer(decision, **given))
    if as_json:
        say_json(request)
    else:
        say_answer(request)
    return EXIT_FINDING if request["expired"] else 0
