import click

from cli.options import open_ledger
from cli.tables import Form, say_table, table_options
from cli.terminal import complain_of, say
from cli.views.approvals import say_approvals
from ledger.context import LedgerContext
from ledger.queries.approvals import list_approvals

_COLUMNS = (
    *("id", "name", "tool", "effect", "arguments", "why", "digest", "requested_at", "expires_at"),
    *("expired", "second_try", "decision", "decided_by", "decided_at"),
)


@click.command("approvals")
@click.argument("run", required=False)
@table_options
def command(run: str | None, form: Form) -> int:
    """List waiting runs, with exactly what each will run.

    Those that are already approved, and only await a resume, come last.
    """
    context = LedgerContext(open_ledger("read"))
    requests, failures = list_approvals(context, [] if run is None else [run])

    def say_text() -> None:
        if requests:
            say_approvals(requests, context.now())
        elif not failures:
            say("No run waits for approval." if run is None else "That run waits for no approval.")

    say_table(form, _COLUMNS, requests, say_text)
    return complain_of(failures)
