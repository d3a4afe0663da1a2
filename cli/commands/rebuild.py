import click

from cli.options import command_line, json_option, open_ledger
from cli.terminal import EXIT_FINDING, paragraph, progress, say, say_json
from cli.views.formats import counted
from ledger.log.rebuild import rebuild
from ledger.queries.run_ids import count_streams


@click.command("rebuild")
@json_option
def command(as_json: bool) -> int:
    """Derive the read models again from the log.

    No event changes, and agents can keep running. A run whose events are damaged keeps the rows
    that it had, and the command exits 1.
    """
    store = open_ledger("write")
    with progress("Rebuilding", lambda: count_streams(store)) as advance:
        rebuilt, damaged = rebuild(store, advance)
    if as_json:
        say_json({"rebuilt": rebuilt, "damaged": damaged})
    else:
        say(f"Rebuilt the read models of {counted(rebuilt, 'run')} from the log.")
        for run_id, cause in damaged.items():
            say()
            say(f"Run {run_id} is damaged, and was left as it was.", "red")
            paragraph(cause, "  ")
            say(f"  {command_line(f'audit {run_id}')}")
    return EXIT_FINDING if damaged else 0
