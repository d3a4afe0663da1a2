"""The JSON of commands. Each address runs the command itself, so the two cannot disagree."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TextIO

import click
from aiohttp import web

from cli.console.jobs import CHECK_EVERY, WORK_SECONDS
from cli.console.json_commands import (
    JSON_COMMANDS,
    JsonCommand,
    command_of,
    command_words,
    given_values,
)
from cli.console.routes import Route
from cli.console.tokens import has_lost_token
from cli.console.unnamed_file import file_response, room_on_disk, unnamed_file
from cli.console.visit import Problem, Visit
from cli.embedded import HostProgram, embedded_in
from cli.terminal import to_json
from cli.time_options import shown_in, zone_named
from ledger.errors import NoSuchRun
from ledger.queries.progress import Advance
from ledger.queries.run_ids import resolve_run

# Proxies refuse long headers, and there can be a warning for each damaged run.
_MAX_WARNINGS_CHARS = 2_000
MAX_ANSWER_BYTES = 256 * 2**20


def answer(served: JsonCommand, visit: Visit) -> web.Response:
    if served.is_long:  # other long work need not rest for this
        visit.jobs.stop_giving_way()
    with unnamed_file() as file, room_on_disk():
        headers = _run(
            served, visit, HostProgram(visit.store, partial(_paced, visit), _capped(file))
        )
        _check_token(visit)
        return file_response(file, headers)


def _run(served: JsonCommand, visit: Visit, host: HostProgram) -> dict[str, str]:
    """Run the command, and return the headers for what it printed."""
    words, command = command_words(served, visit), command_of(served)
    try:
        zones = [zone_named(name) for name in given_values(visit, "timezone", may_repeat=False)]
        for name in visit.path_values.values():
            resolve_run(visit.store, name)  # `events` would also give streams that are no runs
        with (
            shown_in(zones[0] if zones else visit.zone),
            embedded_in(host),
            command.make_context(
                command.name, words, click.get_current_context(), help_option_names=[]
            ) as context,
        ):
            exit_code = command.invoke(context) or 0
    except click.UsageError as error:
        raise Problem(400, error.format_message()) from None
    except NoSuchRun as error:
        raise Problem(404, str(error)) from None
    headers = {"Haltledger-Exit-Code": str(exit_code)}
    if host.warnings:
        headers["Haltledger-Warnings"] = _as_header(host.warnings)
    kind = "application/x-ndjson" if served.words == "events" else "application/json"
    return headers | {"Content-Type": f"{kind}; charset=utf-8"}


def _capped(file: TextIO) -> Callable[[str], None]:
    written_bytes = 0

    def print_json(text: str) -> None:
        nonlocal written_bytes
        written_bytes += len(text) + 1  # it is ASCII
        if written_bytes > MAX_ANSWER_BYTES:
            raise Problem(
                400,
                f"the answer is over {MAX_ANSWER_BYTES // 2**20} MiB; "
                "ask for fewer runs, or use the command",
            )
        print(text, file=file)

    return print_json


def _check_token(visit: Visit) -> None:
    if has_lost_token(visit.person, visit.context):
        raise Problem(401, "this token has expired or was revoked meanwhile; ask for a new one")


@contextmanager
def _paced(visit: Visit, total: Callable[[], int | None]) -> Iterator[Advance]:
    """Long work gives way to pages, and stops once nobody waits for it, or may have it."""
    rested_at = checked_at = time.monotonic()

    def advance(done: int) -> None:
        nonlocal rested_at, checked_at
        if time.monotonic() - rested_at > WORK_SECONDS:
            if visit.has_left():
                raise Problem(503, "the console or the connection is closing; ask again")
            if rested_at - checked_at > CHECK_EVERY.total_seconds():
                checked_at = rested_at
                _check_token(visit)
            visit.jobs.wait_for_pages()
            rested_at = time.monotonic()

    yield advance


def _as_header(warnings: list[str]) -> str:
    kept: list[str] = []
    for warning in warnings:
        if len(to_json([*kept, warning])) > _MAX_WARNINGS_CHARS:
            return to_json([*kept, f"and {len(warnings) - len(kept):,} more"])
        kept.append(warning)
    return to_json(kept)


ROUTES = [
    Route(
        "GET",
        served.path,
        served.needs,
        partial(answer, served),
        workers="long_json" if served.is_long else "json",
    )
    for served in JSON_COMMANDS
]
