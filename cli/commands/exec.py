import os
import signal
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from cli.child_command import GRACE, runnable
from cli.limit_flags import limit_flags, limits_from_flags, read_pairs
from cli.options import command_line, given_db
from cli.price_options import price_option, provider_option
from cli.terminal import complain
from cli.views.formats import at_least, counted
from ledger.api import Ledger
from projections.events import LimitApproached, LimitObserved, NoticeKey

if TYPE_CHECKING:
    from ledger.proxy.exec import CommandExit

EXIT_HALTED, _EXIT_SIGNALLED = 3, 128

_PRESETS = {
    "coding": {
        "max_steps": "1000",
        "max_consecutive_tool_failures": "10",
        "loop_threshold": "5",
        "max_cost": "25",
        "max_output_tokens_per_call": "32000",  # without one, a cost limit refuses Codex's calls
    }
}
_NOTICES = {
    LimitApproached.type: "warning: it came near",
    LimitObserved.type: "would have stopped it, if enforced",
}


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="-- COMMAND [ARGUMENT]...", nargs=-1, required=True)
@click.option(
    "--preset",
    type=click.Choice(list(_PRESETS)),
    help="Limits that fit a coding agent. They override haltledger.toml, but not a flag.",
)
@click.option(
    "--strict", is_flag=True, help="Do not start if a setting takes calls around the proxy."
)
@limit_flags
@price_option
@provider_option("Whose prices apply at the gateway that a base URL variable names.")
@click.option("--name", metavar="NAME", help="The run's name. Default: the command's.")
@click.option("--route", metavar="ROUTE", help="Take this route's limits from haltledger.toml.")
@click.option("--user", metavar="ID", help="Whom the run is for.")
@click.option("--tag", metavar="KEY=VALUE", multiple=True, help="A label for filters and budgets.")
@click.option(
    "--grace",
    metavar="TIME",
    default=GRACE,
    help=f"How long the command may go on after a halt. Default: {GRACE}.",
)
def command(words: tuple[str, ...], name: str | None, grace: str, **flags: Any) -> int:
    """Guard a program in any language, as one run.

    Variables such as OPENAI_BASE_URL point COMMAND at a loopback proxy, and a known coding agent
    is pointed in its own way. A limit given here overrides haltledger.toml, "off" lifts it, and
    "nothing" allows no cost, tokens or calls. Exits with COMMAND's own code, or 3 for a halt.
    """
    for field, text in _PRESETS.get(flags["preset"], {}).items():
        flags[field] = flags[field] if flags[field] is not None else text
    limits, tags = limits_from_flags(flags), read_pairs("tag", flags["tag"])
    child = runnable(words, grace)
    from ledger.proxy.exec import guard_command
    from ledger.proxy.job_control import die_of_interrupt

    name = name or os.path.basename(words[0])
    with Ledger(given_db(), prices=flags["price"]) as book:
        about = {"user": flags["user"], "route": flags["route"], "tags": tags}
        new_run = partial(book.run, name, limits, **about)
        ending = guard_command(
            book, new_run, child, _tell, flags["provider"], is_strict=flags["strict"]
        )
    _say_ending(ending)
    if ending.halted is not None or ending.returncode is None:
        return EXIT_HALTED
    if ending.returncode == -signal.SIGINT:
        die_of_interrupt(whole_job=ending.took_ctrl_c)
    return ending.returncode if ending.returncode >= 0 else _EXIT_SIGNALLED - ending.returncode


def _tell(message: str) -> None:
    """Tell the user something. A closed pipe or terminal must change no reply or exit code."""
    try:
        complain(message)
    except OSError:
        # Otherwise Python fails to flush on its way out, and exits with a code of its own.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stderr.fileno())


def _limit_name(key: NoticeKey) -> str:
    _, limit, _, scope = key
    name = limit or "impossible usage"
    return name if scope == "run" else f"{name} of {scope.replace(':', ' ', 1)}"


def _say_ending(ending: "CommandExit") -> None:
    from ledger.proxy.exec import saw_a_call

    state, halted = ending.state, ending.halted
    calls = state.model_calls + state.descendants.model_calls
    spend = at_least(state.known_family_micros, is_whole=not state.has_unpriced_family_calls)
    if estimated := state.estimated_micros:
        spend += f" ({at_least(estimated, is_whole=True)} estimated)"
    if ending.returncode is not None and not saw_a_call(state):
        spend = "unknown"
        _tell(
            "warning: no model call came through, so any that the command made were not guarded; "
            "it must take its address from a variable such as OPENAI_BASE_URL"
        )
    for kind, said in _NOTICES.items():
        if names := sorted({_limit_name(key) for key in state.noticed if key[0] == kind}):
            _tell(f"{said}: {', '.join(names)} (see: {command_line('why ' + ending.run_id)})")
    reason = state.finished and state.finished.reason
    line = f"run {ending.run_id} {state.status}{f' ({reason})' if reason else ''}, "
    line += f"cost {spend}, {counted(calls, 'model call')}"
    if halted is not None:
        line += f": {halted.detail} (see: {command_line('why ' + ending.run_id)})"
    _tell(line)
