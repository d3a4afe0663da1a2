"""Read `--set FIELD=VALUE` into the limits to try, or to give a run."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import click
from pydantic import ValidationError

from ledger.config import in_plain_words
from projections.limits import IGNORE_FIELDS, Limits
from projections.values import suggest

MOST_VALUES = 50
_RUN_FIELDS = [name for name in Limits.model_fields if name not in ("tools", *IGNORE_FIELDS)]
_TOOL_FIELDS = ("max_calls", "loop_threshold")


class Changes(NamedTuple):
    fixed: dict[str, str]  # as they were typed
    swept: str | None
    values: list[str]  # of the swept field
    limits: list[Limits]  # one for each value, or just one
    rules: int | None = None


def read_changes(settings: Sequence[str], rules: int | None = None) -> Changes:
    if not settings and rules is None:
        raise click.UsageError("give a limit to try, such as --set max_steps=20")
    given: dict[str, str] = {}
    for setting in settings:
        _refuse_ignore_field(setting)
        field, equals, value = (part.strip() for part in setting.rpartition("="))
        if not (field and equals and value):
            raise click.UsageError(f"--set {setting}: give FIELD=VALUE, such as max_steps=20")
        if field in given:
            both = f"{field}={given[field]},{value}"
            raise click.UsageError(f"{field} is set twice; to compare the values: --set {both}")
        given[field] = value
    swept = [field for field, value in given.items() if "," in value]
    if not swept:
        return Changes(given, None, [], [_limits(given)], rules)
    if len(swept) > 1:
        raise click.UsageError(f"{' and '.join(swept)} each have several values; sweep only one")
    field = swept[0]
    values = [value.strip() for value in given.pop(field).split(",")]
    if len(values) > MOST_VALUES:
        raise click.UsageError(f"--set {field}: give {MOST_VALUES} values at most")
    if any(re.match(r"0\d\d", value) for value in values):
        raise click.UsageError(f"--set {field}: a comma parts values; write 100,000 as 100000")
    return Changes(
        given, field, values, [_limits(given | {field: value}) for value in values], rules
    )


set_option = click.option(
    "--set",
    "settings",
    metavar="FIELD=VALUE",
    multiple=True,
    help="A limit to change, such as max_cost=8, tools.search.max_calls=5 or max_cost=off.",
)


def read_amendment(settings: Sequence[str]) -> Limits | None:
    """The limits to give one run, or None without any."""
    given: dict[str, str] = {}
    for setting in settings:
        field, equals, value = (part.strip() for part in setting.rpartition("="))
        if not (field and equals and value):
            raise click.UsageError(f"--set {setting}: give FIELD=VALUE, such as max_steps=20")
        if field in given:
            raise click.UsageError(f"{field} is set twice; give it one value")
        given[field] = value
    return _limits(given) if given else None


def _refuse_ignore_field(setting: str) -> None:
    name = setting.partition("=")[0].strip().rpartition(".")[2]
    if name in IGNORE_FIELDS:
        raise click.UsageError(
            f"{name} cannot be tried: it shapes a call's digest as it is recorded, and "
            "what-if sees only digests; set it in haltledger.toml for new runs and imports"
        )


def _limits(given: Mapping[str, str]) -> Limits:
    fields: dict[str, Any] = {}
    for field, text in given.items():
        value = None if text.lower() == "off" and field != "enforce" else text
        if field.partition(".")[0] == "tools":
            tool, name = _tool_field(field)
            fields.setdefault("tools", {}).setdefault(tool, {})[name] = value
        elif field in _RUN_FIELDS:
            fields[field] = value
        else:
            known = [*_RUN_FIELDS, *(f"tools.NAME.{name}" for name in _TOOL_FIELDS)]
            raise click.UsageError(f"--set: there is no limit {field!r}; {suggest(field, known)}")
    try:
        return Limits(**fields)
    except ValidationError as error:
        mistake = error.errors()[0]
    said = in_plain_words(mistake).replace("None is", "'off' is")
    raise click.UsageError(f"--set {'.'.join(map(str, mistake['loc']))}: {said}")


def _tool_field(field: str) -> tuple[str, str]:
    tool, _, name = field.removeprefix("tools.").rpartition(".")
    if not tool:
        raise click.UsageError(f"--set {field}: name the tool, as in tools.search.max_calls=5")
    if name not in _TOOL_FIELDS:
        raise click.UsageError(f"--set: a tool has no {name!r}; {suggest(name, _TOOL_FIELDS)}")
    return tool, name
