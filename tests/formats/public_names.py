"""Describe what a program can name: the API, the objects that it hands out, and the commands.

It must run on every release. As a script it prints the description; released_names.json is what
it printed, in an empty folder, with commit 9e3426b on PYTHONPATH.
"""

import inspect
import json
from pathlib import Path

import click

import ledger
from cli.main import haltledger


def parameters(function):
    def default(value):
        is_plain = isinstance(value, str | int | float | tuple | None)
        return (
            "required" if value is inspect.Parameter.empty else repr(value) if is_plain else "set"
        )

    found = inspect.signature(function).parameters.values()
    return [f"{each.name} {each.kind.name} {default(each.default)}" for each in found]


def members(thing):
    """Each public attribute, with its parameters if it is a method."""
    kind, described = type(thing), {}
    protocols = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__await__", "__bool__")
    inherited = {
        name
        for base in kind.__mro__
        if base.__module__.partition(".")[0] not in ("ledger", "projections")
        for name in vars(base)
    }
    for name in sorted(set(dir(thing)) - inherited):
        if not name.startswith("_"):
            is_method = inspect.isfunction(inspect.getattr_static(thing, name, None))
            described[name] = parameters(getattr(thing, name)) if is_method else []
        elif name in protocols:
            described[name] = []
    return described


def objects():
    """One of each object that a program makes or is handed."""
    met = {
        "Limits": ledger.Limits(),
        "Budget": ledger.Budget("all", max_runs=1, window="1h"),
        "Breaker": ledger.Breaker(),
        "Price": ledger.Price(input=1, output=1),
        "Usage": ledger.Usage(input=1, output=1),
        "Call": ledger.Call("find"),
        "Complete": ledger.Complete(),
        "Fail": ledger.Fail(),
    }

    @ledger.tool(effect="read_only")
    def find() -> str:
        return "found"

    def agent(turn):
        met["turn"] = turn
        return ledger.Complete() if turn.steps else ledger.Call("find")

    def policy(proposal):
        met["proposal"] = proposal
        return "allow"

    with ledger.Ledger(Path("names.db")) as book:
        try:
            with book.run("r", ledger.Limits(max_steps=1)) as run:
                with run.step() as step:
                    with run.model_call("house", "hi") as model_call:
                        model_call.record("hello", met["Usage"])
                    with run.tool_call("find") as tool_call:
                        tool_call.record("found")
                with run.step():
                    pass
        except ledger.Halted as halt:
            met |= {"Halted": halt, "observation": halt.partial[0]}
        driver = ledger.Driver(book, agent, [find], policy=policy)
        outcome = driver.run("driven", "Find it")
        met |= {"Ledger": book, "Run": run, "model_call": model_call, "tool_call": tool_call}
        met |= {"Driver": driver, "outcome": outcome, "past step": met["turn"].steps[0]}
        replay = book.replay(outcome.run_id, lambda turn: ledger.Complete())
        met |= {"step": step, "Replay": replay, "divergence": replay.divergence}
    return met


def flags(command, path):
    """Each command's options, with how they are given, and its arguments in their order."""
    described = {path: {}}
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for each in command.params:
        names = [f"argument {arguments.index(each)}"] if each in arguments else each.opts
        for name in names:
            described[path][name] = {
                "is_required": each.required,
                "is_flag": getattr(each, "is_flag", False),
                "repeats": each.multiple or each.nargs == -1,
            }
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            described |= flags(command.get_command(context, name), f"{path} {name}")
    return described


def is_plain_error(thing):
    """Python gives no signature for an exception that has no constructor of its own."""
    is_error = isinstance(thing, type) and issubclass(thing, Exception)
    return is_error and not inspect.isfunction(thing.__init__)


def describe():
    met = objects()  # first, since a pydantic class has its signature only once it is used
    exported = {name: getattr(ledger, name) for name in sorted(ledger.__all__)}
    never_made = ("LedgerError", "StoreUnavailable", "Run")  # by a program
    return {
        "exported": {
            name: [] if name in never_made or is_plain_error(thing) else parameters(thing)
            for name, thing in exported.items()
        },
        "objects": {name: members(thing) for name, thing in met.items()},
        "commands": flags(haltledger, "haltledger"),
    }


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1, sort_keys=True))
