import os
import pkgutil
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

import click

from cli.child_command import GRACE, runnable
from cli.options import command_line, json_option, open_ledger
from cli.terminal import EXIT_FINDING, complain, paragraph, say, say_json
from cli.views.formats import counted
from ledger.errors import LedgerError

if TYPE_CHECKING:
    from ledger.replay.result import Replay

_MOST_DIFF_LINES = 60
_COLOURS = {"-": "red", "+": "green"}
_STDERR = 2


@click.command("replay")
@click.argument("run")
@click.argument("words", metavar="[-- COMMAND [ARGUMENT]...]", nargs=-1)
@click.option(
    "--agent",
    metavar="MODULE:NAME",
    help="A function with no arguments, or the Driver of a driven run.",
)
@json_option
def command(run: str, words: tuple[str, ...], agent: str | None, as_json: bool) -> int:
    """Run an agent's code again on a recording.

    With --agent, wrapped clients and decorated tools get their recorded outcomes; all other code
    really runs. MODULE is imported from the working directory. A COMMAND gets the recorded model
    replies, and its own tools really run. Exits 1 if the code diverges.
    """
    from ledger.config import load_config
    from ledger.context import LedgerContext
    from ledger.replay.runner import replay

    if (agent is None) == (not words):
        raise click.UsageError("give either --agent MODULE:NAME, or a command after --")
    if agent is not None and (not all(agent.partition(":")) or "/" in agent or ".py:" in agent):
        raise click.UsageError(f"--agent is {agent!r}; give MODULE:NAME, such as support:main")
    context = LedgerContext(open_ledger("read"), messages=load_config().messages)
    if agent is None:
        child = runnable(words, GRACE)._replace(stdout=_STDERR if as_json else None)
        from ledger.proxy.replay import replay_command

        result = replay_command(context, run, child, complain)
    else:
        with redirect_stdout(sys.stderr):  # what the agent prints is no part of the verdict
            result = replay(context, run, partial(_imported, agent))
    if as_json:
        say_json({"same": result.same, **asdict(result)})
    else:
        say_replay(result)
    return 0 if result.same else EXIT_FINDING


def _imported(agent: str) -> object:
    from ledger.log.json_value import error_text

    sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(agent)
    except (Exception, SystemExit) as error:
        raise LedgerError(
            f"cannot load {agent} from {os.getcwd()}: {error_text(error)}; "
            "--agent names a module that imports from there, and something in it"
        ) from None


def say_replay(result: "Replay") -> None:
    ending = result.status + (f" ({result.reason})" if result.reason else "")
    if (divergence := result.divergence) is None:
        say(f"Same: run {result.run_id}, {ending}", "green", bold=True)
        paragraph("The code made every recorded request again, as far as the recording goes.")
        if result.skipped_calls:
            calls = counted(result.skipped_calls, "call")
            paragraph(f"Not checked: {calls} recorded inside tools, which did not run.")
        return
    say(f"Diverged: run {result.run_id}, recorded as {ending}", "red", bold=True)
    place, *lines = str(divergence).split("\n")
    paragraph(f"A{place[1:]}.")
    say()
    for line in lines[:_MOST_DIFF_LINES]:
        say(line, _COLOURS.get(line[:1]))
    if rest := lines[_MOST_DIFF_LINES:]:
        say(f"... and {counted(len(rest), 'more line')}, which --json has")
    say()
    say(f"To see the recording: {command_line('show ' + result.run_id)}")
