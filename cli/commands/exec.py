import os
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import click
from pydantic import ValidationError

from cli.limit_options import warn_of_zeros
from cli.options import command_line, given_db
from cli.price_options import price_option, provider_option
from cli.terminal import complain
from cli.views.formats import at_least, counted
from ledger.api import Ledger
from ledger.config import in_plain_words
from ledger.errors import LedgerError
from projections.durations import parse_duration
from projections.events import LimitApproached, LimitObserved, NoticeKey
from projections.limits import IGNORE_FIELDS, Limits, ToolLimits
from projections.zero import flattened

if TYPE_CHECKING:
    from ledger.proxy.child import Command
    from ledger.proxy.exec import CommandExit

EXIT_HALTED, _EXIT_SIGNALLED = 3, 128
GRACE = "5s"

_RUN_FIELDS = [name for name in Limits.model_fields if name != "tools"]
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
_HELP = {
    "max_steps": "N Steps. Each request that is no retry begins one.",
    "max_consecutive_tool_failures": "N Failed tools in a row.",
    "loop_threshold": "N Identical tool calls and results in a row.",
    "cycle_threshold": "N Repeats of a block of tool calls and results.",
    "max_active_time": "TIME How long the command may run, such as 90s or 15m.",
    "max_elapsed_time": "TIME How long the run may last.",
    "max_model_calls": "N Model calls, with retries.",
    "max_total_tokens": "N Input and output tokens.",
    "max_cost": "DOLLARS What the run may spend.",
    "max_tool_calls": "N Tools that replies ask for.",
    "max_output_tokens_per_call": "N Set or lower each request's output cap.",
    "approval_ttl": "TIME Only recorded: a command asks for no approval.",
    "grant_ttl": "TIME Only recorded, likewise.",
    "ignore_argument_keys": "KEY,... Arguments that do not tell tool calls apart.",
    "ignore_patterns": "REGEX Text that does not tell results apart. Repeat the flag for more.",
    "enforce": "on|off With off, only record what the limits would have stopped.",
    "warn_at": "SHARE Record a warning at this share of a limit, such as 0.8.",
    "wrap_up_cost": "DOLLARS Set aside from --max-cost for a last call from Python.",
    "tool_max_calls": "TOOL=N Calls of one tool.",
    "tool_loop_threshold": "TOOL=N One tool's own loop threshold.",
    "tool_ignore_keys": "TOOL=KEY,... Keys of its results that do not tell them apart.",
    "tool_ignore_argument_keys": "TOOL=KEY,... More such arguments, for one tool.",
    "tool_ignore_patterns": "TOOL=REGEX More such text, for one tool.",
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _limit_flags(command: Callable[..., int]) -> Callable[..., int]:
    for name in reversed([*_RUN_FIELDS, *(f"tool_{name}" for name in ToolLimits.model_fields)]):
        metavar, _, text = _HELP.get(name, "VALUE").partition(" ")
        repeats = name not in _RUN_FIELDS or name in IGNORE_FIELDS
        click.option(_flag(name), metavar=metavar, help=text, multiple=repeats)(command)
    return command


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
@_limit_flags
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
    limits, tags = _limits(flags), _pairs("tag", flags["tag"])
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


def runnable(words: tuple[str, ...], grace: str) -> "Command":
    """The command, once it is known that it can be run behind the proxy."""
    if os.name != "posix" or find_spec("termios") is None:
        raise LedgerError("running a command needs POSIX process groups; on Windows, use WSL")
    if missing := [name for name in ("aiohttp", "dotenv", "json5", "yaml") if not find_spec(name)]:
        raise LedgerError(
            f"running a command needs {missing[0]}; "
            "in haltledger's source folder: pip install '.[exec]'"
        )
    from ledger.proxy.child import Command

    try:
        child = Command(words, parse_duration(grace).total_seconds())
    except ValueError as error:
        raise click.UsageError(f"--grace: {str(error).replace('a timedelta, ', '')}") from None
    child.check()
    return child


def _tell(message: str) -> None:
    """Tell the user something. A closed pipe or terminal must change no reply or exit code."""
    try:
        complain(message)
    except OSError:
        # Otherwise Python fails to flush on its way out, and exits with a code of its own.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stderr.fileno())


def _pairs(name: str, given: tuple[str, ...]) -> dict[str, str]:
    for pair in given:
        if not all(pair.partition("=")):
            raise click.UsageError(f"{_flag(name)} is {pair!r}; give NAME=VALUE")
    return dict(pair.split("=", 1) for pair in given)


def _limits(flags: dict[str, Any]) -> Limits:
    """The limits of only those flags that were given, so the rest come from haltledger.toml."""

    def value_of(name: str, texts: Sequence[str]) -> object:
        is_off = texts[-1].lower() == "off"
        if name == "enforce":
            return texts[-1]
        if name not in IGNORE_FIELDS:
            return None if is_off else texts[-1]
        if is_off and name != "ignore_keys":  # where "off" has always named a key
            return ()
        return tuple(texts if name == "ignore_patterns" else ",".join(texts).split(","))

    fields = {
        name: value_of(name, flags[name] if name in IGNORE_FIELDS else [flags[name]])
        for name in _RUN_FIELDS
        if flags[name] not in (None, ())
    }
    tools: dict[str, dict[str, object]] = {}
    for name in ToolLimits.model_fields:
        given: dict[str, list[str]] = {}
        for pair in flags[f"tool_{name}"]:
            [(tool, text)] = _pairs(f"tool_{name}", (pair,)).items()
            given.setdefault(tool, []).append(text)
        for tool, texts in given.items():
            tools.setdefault(tool, {})[name] = value_of(name, texts)
    fields["tools"] = tools
    warn_of_zeros(flattened(fields))
    try:
        return Limits.model_validate(fields)
    except ValidationError as error:
        mistake = error.errors()[0]
    field, *within = mistake["loc"]
    said = in_plain_words(mistake).replace("None is", "'off' is")
    raise click.UsageError(f"{_flag(f'tool_{within[-1]}' if within else str(field))}: {said}")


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
