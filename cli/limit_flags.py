"""The flags by which `exec` takes a run's limits."""

from collections.abc import Callable, Sequence
from typing import Any

import click
from pydantic import ValidationError

from cli.limit_options import warn_of_zeros
from ledger.config import in_plain_words
from projections.limits import IGNORE_FIELDS, Limits, ToolLimits
from projections.zero import flattened

_RUN_FIELDS = [name for name in Limits.model_fields if name != "tools"]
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


def limit_flags(command: Callable[..., int]) -> Callable[..., int]:
    """Give a command one flag for each field of `Limits` and `ToolLimits`."""
    for name in reversed([*_RUN_FIELDS, *(f"tool_{name}" for name in ToolLimits.model_fields)]):
        metavar, _, text = _HELP.get(name, "VALUE").partition(" ")
        repeats = name not in _RUN_FIELDS or name in IGNORE_FIELDS
        click.option(_flag(name), metavar=metavar, help=text, multiple=repeats)(command)
    return command


def read_pairs(name: str, given: tuple[str, ...]) -> dict[str, str]:
    for pair in given:
        if not all(pair.partition("=")):
            raise click.UsageError(f"{_flag(name)} is {pair!r}; give NAME=VALUE")
    return dict(pair.split("=", 1) for pair in given)


def limits_from_flags(flags: dict[str, Any]) -> Limits:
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
            [(tool, text)] = read_pairs(f"tool_{name}", (pair,)).items()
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
