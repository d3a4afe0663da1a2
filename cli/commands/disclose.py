import click

from cli.options import json_option, open_ledger
from cli.pages.files import written_whole
from cli.terminal import EXIT_FINDING, complain, paragraph, say_json, to_json
from cli.views.disclosure import disclosure_lines
from cli.views.formats import counted
from ledger.admin.disclose import Disclosure
from ledger.errors import LedgerError


@click.command("disclose")
@click.option("--user", "users", metavar="ID", multiple=True, required=True, help="Whose data.")
@click.option("--out", metavar="FILE", required=True, help="Text, or JSON if it ends in .json.")
@json_option
def command(users: tuple[str, ...], out: str, as_json: bool) -> int:
    """Write one user's data to a file, to answer their request.

    It has their runs, conversations, tool calls and decisions, and leaves out other users' runs,
    shared budgets and operators' names and notes. Exits 1 if part of the record is damaged.
    """
    if len(users) != 1 or not (user := users[0]):
        raise click.UsageError("give --user once, with the id that the runs were started with")
    store = open_ledger("read")
    disclosure = Disclosure(store, user)
    if not disclosure.run_ids:
        hint = (
            "; some runs are damaged, see: haltledger audit"
            if disclosure.totals()["damaged"]
            else ""
        )
        raise LedgerError(
            f"no run is of this user, or all are erased, so nothing was written{hint}"
        )
    with written_whole(out, store) as file:
        if out.lower().endswith(".json"):
            print(to_json({"user": user, "runs": list(disclosure.runs())}, indent=2), file=file)
        else:
            file.writelines(f"{line}\n" for line in disclosure_lines(user, disclosure.runs()))
    totals = disclosure.totals()
    if as_json:
        say_json({"file": out, **totals})
    else:
        paragraph(
            f"Wrote {counted(totals['runs'], 'run')} to {out}. Left out as other people's: "
            f"{counted(len(totals['other_users_sub_runs']), 'sub-run')} and "
            f"{counted(totals['withheld_passages'], 'passage')}. Read it before you send it: "
            "a prompt or a tool's result can name people in ways that the ledger cannot tell."
        )
    if damaged := totals["damaged"]:
        complain(f"the file may lack part of these runs; see: haltledger audit {' '.join(damaged)}")
    return EXIT_FINDING if damaged else 0
