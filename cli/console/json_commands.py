"""The commands whose JSON the console serves, and how an address becomes their arguments."""

from collections.abc import Iterator
from importlib import import_module
from typing import NamedTuple

import click

from cli.console.roles import Right
from cli.console.visit import Problem, Visit
from ledger.queries.selection import RunFilter
from projections.values import suggest

_FILTERS = RunFilter._fields


class JsonCommand(NamedTuple):
    """Only the flags that are listed can be given, so a new flag is not served by accident."""

    path: str
    words: str  # the command, and the flags that it is always given
    flags: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()  # from the query, after those in the path
    needs: Right = "view"
    is_long: bool = False  # it may read every run


JSON_COMMANDS = (
    JsonCommand("/api/runs", "runs", (*_FILTERS, "limit", "sort")),
    JsonCommand("/api/show/{run}", "show", ("call", "refused")),
    JsonCommand("/api/why/{run}", "why"),
    JsonCommand("/api/events/{run}", "events"),
    JsonCommand("/api/diff/{run}/{other_run}", "diff", needs="read_content"),
    JsonCommand("/api/search", "search", _FILTERS, ("text",), "read_content", is_long=True),
    JsonCommand("/api/top", "top", _FILTERS),
    JsonCommand("/api/cost", "cost", (*_FILTERS, "group-by", "by")),
    JsonCommand("/api/stats", "stats", _FILTERS, is_long=True),
    JsonCommand("/api/tools", "tools", _FILTERS, is_long=True),
    JsonCommand("/api/tools/{run}", "tools"),
    JsonCommand("/api/compare", "compare", _FILTERS, ("a", "b"), is_long=True),
    JsonCommand("/api/limits", "limits", ("at",), ("route",), is_long=True),
    JsonCommand("/api/prices", "prices", ("provider",), ("name",)),
    JsonCommand(
        "/api/whatif", "whatif", (*_FILTERS, "set", "budget", "rules"), ("run",), is_long=True
    ),
    JsonCommand("/api/advise", "advise", (*_FILTERS, "latency", "cost-multiple"), is_long=True),
    JsonCommand("/api/budgets", "budget list"),
    JsonCommand("/api/breaker", "breaker status"),
    JsonCommand("/api/approvals", "approvals", needs="approve"),
    JsonCommand("/api/approvals/{run}", "approvals", needs="approve"),
    JsonCommand("/api/audit", "audit", _FILTERS, ("run",), is_long=True),
    JsonCommand("/api/holds", "hold --list", ("matter",), ("run",), is_long=True),
)


def command_of(served: JsonCommand) -> click.Command:
    name, *rest = served.words.split()
    command: click.Command = import_module(f"cli.commands.{name}").command
    return command.commands[rest[0]] if isinstance(command, click.Group) else command


def command_words(served: JsonCommand, visit: Visit) -> list[str]:
    """What would follow the command's name in a terminal. No value can pass for a flag."""
    known = (*served.arguments, *served.flags, "timezone")
    for name in (*visit.query, *visit.empty_names):
        if name not in known:
            raise Problem(400, f"there is no parameter {name!r:.40} here; {suggest(name, known)}")
    for name in visit.empty_names:  # most often an unset variable, which must not mean every run
        raise Problem(400, f"{name} is empty; give it a value, or leave it out")
    parameters = command_of(served).params
    options = {flag: each for each in parameters for flag in each.opts}
    flags = [word for word in served.words.split() if word.startswith("--")]
    for name in served.flags:
        flags += _flag_words(name, options[f"--{name}"], visit)
    arguments = list(visit.path_values.values())
    declared = (each for each in parameters if isinstance(each, click.Argument))
    for name, argument in zip(served.arguments, declared, strict=False):
        if argument.required and name not in visit.query:
            raise Problem(400, f"{name} is missing; add {name}=... to the address")
        arguments += given_values(visit, name, may_repeat=argument.nargs != 1)
    return ["--json", *flags, "--", *arguments]


def given_values(visit: Visit, name: str, *, may_repeat: bool) -> list[str]:
    values = visit.query.getall(name, [])
    if len(values) > 1 and not may_repeat:
        raise Problem(400, f"{name} is given more than once; give it one value")
    return values


def _flag_words(name: str, option: click.Parameter, visit: Visit) -> Iterator[str]:
    for value in given_values(visit, name, may_repeat=option.multiple):
        if not (isinstance(option, click.Option) and option.is_flag):
            yield f"--{name}={value}"
        elif value == "true":
            yield f"--{name}"
        elif value != "false":
            raise Problem(400, f"{name} is {value!r:.40}; give true or false")
