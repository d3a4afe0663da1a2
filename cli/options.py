"""What commands share: the ledger that --db names, --json, and the filters."""

import getpass
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import wraps
from typing import Any, Literal, TypeVar
from urllib.parse import unquote

import click
from pydantic import ValidationError

from cli.embedded import current_host
from cli.terminal import complain
from cli.time_options import format_time, period_end, period_start
from ledger.config import in_plain_words
from ledger.log.connect import IsBundle, open_store
from ledger.log.store import Store
from ledger.queries.selection import STATUSES, RunFilter
from projections.reasons import ENDINGS
from projections.values import Setting, suggest

S = TypeVar("S", bound=Setting)

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print JSON, with exact integers."
)


def somebody(context: click.Context, option: click.Parameter, name: str | None) -> str:
    try:
        name = getpass.getuser() if name is None else name
    except (KeyError, OSError):
        raise click.UsageError("this account has no login name; give --by NAME") from None
    if not name.strip():
        raise click.UsageError("--by is empty; give the name of whoever is doing this")
    return name


by_option = click.option(
    "--by",
    metavar="NAME",
    callback=somebody,
    help="Who does this. It stays in the log, unverified. Default: your login name.",
)


note_option = click.option("--note", metavar="TEXT", help="Why. It stays in the log for good.")
content_note_option = click.option(
    "--note", metavar="TEXT", help="Why. It is kept as content, beside the log."
)


def note_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give `hold` or `erase` --note and its older name --reason, for `chosen_note` to settle."""
    note = click.option(
        "--note", metavar="TEXT", help="Why. It stays in the log, less the user's id."
    )
    older_name = click.option(
        "--reason", "older_note", metavar="TEXT", help="The older name of --note. It is no filter."
    )
    return note(older_name(command))


def chosen_note(note: str | None, older_note: str | None, filter_to_suggest: str) -> str | None:
    """The note to record. Elsewhere --reason is a filter, so a reason code draws a warning."""
    if older_note is None:
        return note
    advice = ""
    if (code := older_note.strip()) in ENDINGS:
        advice = f"; to select the runs that ended for {code}, use: {filter_to_suggest} {code}"
    if note is not None:
        raise click.UsageError(f"here --reason is the older name of --note, so give one{advice}")
    if advice:
        complain(f"warning: here --reason is a note, and filters nothing{advice}")
    return older_note


def from_flags(kind: type[S], **flags: str | None) -> S:
    """Build a setting from the flags that were given. A mistake names its flag, not the field."""
    spelt = {name: "NAME" if name == "name" else "--" + name.replace("_", "-") for name in flags}
    try:
        return kind(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        raise click.UsageError(first_mistake(error, spelt)) from None


def first_mistake(error: ValidationError, spelt: Mapping[str, str]) -> str:
    """In plain words, with each field named as the person knows it."""
    said = in_plain_words(mistake := error.errors()[0])
    if mistake["loc"]:
        return f"{spelt[str(mistake['loc'][0])]}: {said}"
    return re.sub(r"\w+", lambda word: spelt.get(word[0], word[0]), said)


def given_db() -> str | None:
    db: str | None = click.get_current_context().find_root().params["db"]
    return db


def open_ledger(mode: Literal["read", "write", "create"]) -> Store:
    """Open the ledger until the command ends."""
    if host := current_host():
        assert mode == "read", "only commands that read are embedded"
        return host.store
    try:
        store = open_store(given_db(), mode)
    except IsBundle as found:
        if mode != "read":
            raise
        from ledger.evidence.open_bundle import open_bundle
        from ledger.evidence.scope import reading_notice

        store, check = open_bundle(found.path)
        complain(reading_notice(check))
    return click.get_current_context().with_resource(closing(store))


def command_line(words: str) -> str:
    """A command to suggest, on the same ledger. A URL that may hold a password is left out."""
    db = given_db()
    if db is None:
        return f"haltledger {words}"
    secret = re.search(r"://.*(:.*@|password)", unquote(db), re.DOTALL)
    return f"haltledger --db {'YOUR_URL' if secret else shlex.quote(db)} {words}"


def _among(known: Iterable[str]) -> Callable[..., tuple[str, ...]]:
    def check(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
        if option.name == "reason" and "imported" in context.params["status"]:
            return given  # an imported run keeps its source's own word
        for value in given:
            if value not in known:
                # A table shortens limit_cost to "cost", which is too short to be a near miss.
                within = [name for name in known if value in name]
                advice = suggest(within[0] if len(within) == 1 else value, known)
                if option.name == "reason":
                    advice += " (for an imported run's own reason, add --status imported)"
                raise click.BadParameter(f"{value!r} is no {option.name}; {advice}")
        return given

    return check


def tag_filter(text: str) -> tuple[str, str | None]:
    key, equals, value = text.partition("=")
    return key, value if equals else None


def _tags(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    return tuple(map(tag_filter, given))


def _repeatable(flag: str, metavar: str, text: str, callback: Any = None) -> Any:
    first = flag == "--status"  # the check of --reason looks at it
    return click.option(
        flag, metavar=metavar, help=text, multiple=True, callback=callback, is_eager=first
    )


_MODEL_FILTER = _repeatable("--model", "MODEL", "Asked for this model, or was answered by it.")
_TOOL_FILTER = _repeatable("--tool", "NAME", "Called this tool.")
_FILTERS = (
    click.option(
        "--since",
        metavar="WHEN",
        callback=period_start,
        help="Started at or after this: an age (2h, 3mo), a date, a period (yesterday, 2026-W35, "
        "2026-08, 2026-Q3) or a timestamp. In UTC, or in --timezone ZONE.",
    ),
    click.option(
        "--until",
        metavar="WHEN",
        callback=period_end,
        help="Started before this. A date or a period is included whole.",
    ),
    _repeatable("--status", "STATUS", f"One of {', '.join(STATUSES)}.", _among(STATUSES)),
    _repeatable("--reason", "REASON", "Ended for this, such as limit_cost.", _among(ENDINGS)),
    _repeatable("--name", "NAME", "With exactly this name."),
    _repeatable("--user", "ID", "Of this user."),
    _repeatable("--route", "ROUTE", "On this route."),
    _MODEL_FILTER,
    _repeatable("--tag", "KEY[=VALUE]", "With this tag.", _tags),
    _TOOL_FILTER,
)


def filters(command: Callable[..., Any], *, by_model: bool = True) -> Callable[..., Any]:
    """Give a command the shared filters, as its one argument `selection`.

    Without `by_model`, --model and --tool are the command's own.
    """
    fields = [name for name in RunFilter._fields if by_model or name not in ("model", "tool")]

    @wraps(command)
    def with_selection(**given: Any) -> Any:
        selection = RunFilter(**{name: given.pop(name) for name in fields})
        if selection.since and selection.until and selection.since >= selection.until:
            raise click.UsageError(
                "--since is not before --until, so no run can match: the period would begin at "
                f"{format_time(selection.since)} and end at {format_time(selection.until)}; "
                "swap them"
            )
        return command(selection=selection, **given)

    for option in reversed(_FILTERS):
        if by_model or option not in (_MODEL_FILTER, _TOOL_FILTER):
            option(with_selection)
    return with_selection
