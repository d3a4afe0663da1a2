"""The command that `exec` or `replay` is to run behind the proxy."""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

import click

from ledger.errors import LedgerError
from projections.durations import parse_duration

if TYPE_CHECKING:
    from ledger.proxy.child import Command

GRACE = "5s"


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
