"""The entry point: find a command, run it, and turn whatever goes wrong into one message."""

import atexit
import gc
import io
import os
import pkgutil
import re
import sys
from collections.abc import Sequence
from importlib import import_module

import click

from cli import commands
from cli.terminal import EXIT_ERROR, complain
from cli.time_options import accept_timezone, timezone_option

# Collecting garbage on the way out would be a fifth of a short command's time.
atexit.register(gc.freeze)

# How --help groups the commands. Every command belongs to exactly one section.
SECTIONS = {
    "Get runs into the ledger": ("demo", "exec", "import"),
    "Look at one run": ("show", "why", "events", "diff", "replay"),
    "Look at many runs": ("runs", "search", "top", "cost", "stats", "tools", "compare", "sql"),
    "Choose and set limits": ("limits", "prices", "whatif", "advise", "budget", "breaker"),
    "Act on runs": ("approvals", "approve", "reject", "finish", "cancel", "recover", "reprice"),
    "Change what a run may do": ("amend", "reopen"),
    "Prove what happened": ("audit", "reconcile", "keygen", "seal", "verify", "export", "report"),
    "Review, keep and erase": ("review", "hold", "disclose", "erase"),
    "Use a browser, and get alerts": ("serve", "token", "reads", "webhooks"),
    "Maintain the ledger": ("copy", "migrate", "rebuild"),
}


class _LazyGroup(click.Group):
    """Each module of `cli.commands` holds one `command`, and is imported only when needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in (names := self.list_commands(ctx)):
            from projections.values import suggest

            ctx.fail(f"there is no command {cmd_name!r}; {suggest(cmd_name, names)}")
        command: click.Command = import_module(f"{commands.__name__}.{cmd_name}").command
        accept_timezone(command)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        names = self.list_commands(ctx)
        name_chars = max(map(len, names))
        help_chars = formatter.width - name_chars - 6  # less the indent and the gaps
        for title, members in SECTIONS.items():
            rows = [
                (name.ljust(name_chars), self.get_command(ctx, name).get_short_help_str(help_chars))
                for name in members
                if name in names
            ]
            with formatter.section(title):
                formatter.write_dl(rows)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--db",
    metavar="PATH_OR_URL",
    help="An SQLite file or a postgresql:// URL. "
    "Default: $HALTLEDGER_DB, then db in haltledger.toml, then haltledger.db.",
)
@timezone_option()
@click.version_option(package_name="haltledger", message="%(prog)s %(version)s")
def haltledger(db: str | None) -> None:
    """See what your agents did, and prove from the log why they stopped.

    A RUN is an id, a unique prefix of one, or "last". New here? Try: haltledger demo
    """
    if db == "":  # most often an unset shell variable, which must not mean another ledger
        raise click.UsageError("--db is empty; give a file's path or a postgresql:// URL")


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit code: 0 is fine, 1 is a finding, 2 is an error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = _run(list(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        complain("interrupted")
    except OSError as error:
        # Otherwise Python flushes once more on its way out, and prints that failure too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            complain(str(error))
    return EXIT_ERROR


def _run(arguments: list[str]) -> int:
    from ledger.errors import LedgerError

    # Not click's own `main`, which exits 1 on a closed pipe. Here that would mean a finding.
    try:
        with haltledger.make_context("haltledger", arguments) as context:
            return haltledger.invoke(context) or 0
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        print(error.format_message())
        return 0
    except click.UsageError as error:
        complain(_usage_message(error))
    except LedgerError as error:
        complain(str(error))
    return EXIT_ERROR


def _usage_message(error: click.UsageError) -> str:
    if isinstance(error, click.NoSuchOption) and error.option_name == "--db":
        return "--db goes before the command: haltledger --db PATH_OR_URL COMMAND"
    # A URL in the wrong place is quoted back, and may hold a password.
    message = re.sub(r"(?<=postgres)(ql)?://[^\s']*", "ql://...", error.format_message())
    path = error.ctx.command_path if error.ctx else "haltledger"
    return f"{message} (see: {path} --help)"
