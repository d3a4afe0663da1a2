"""Read `--set FIELD=VALUE` into the limits to try, or to give a run, and `--budget` likewise."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import click
from pydantic import ValidationError

from cli.terminal import complain
from ledger.config import in_plain_words
from projections.limits import IGNORE_FIELDS, Limits
from projections.shared.settings import Budget
from projections.values import suggest
from projections.zero import zero_warnings

MOST_VALUES = 50
_RUN_FIELDS = [name for name in Limits.model_fields if name not in ("tools", *IGNORE_FIELDS)]
_BUDGET_FIELDS = ("max_cost", "max_runs", "window", "period", "timezone", "per", "require_key")
_TOOL_FIELDS = ("max_calls", "loop_threshold")


class Changes(NamedTuple):
    fixed: dict[str, str]  # as they were typed
    swept: str | None
    values: list[str]  # of the swept field
    limits: list[Limits]  # one for each value, or just one
    rules: int | None = None


def read_changes(
    settings: Sequence[str], rules: int | None = None, warn: Callable[[str], object] = complain
) -> Changes:
    if not settings and rules is None:
        raise click.UsageError("give a limit to try, such as --set max_steps=20")
    given: dict[str, str] = {}
    for setting in settings:
        _refuse_ignore_field(setting)
        field, value = _field_and_value(setting)
        if field in given:
            both = f"{field}={given[field]},{value}"
            raise click.UsageError(f"{field} is set twice; to compare the values: --set {both}")
        given[field] = value
    each_value = ((field, one) for field, text in given.items() for one in text.split(","))
    for warning in zero_warnings(each_value):
        warn(warning)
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
        field, value = _field_and_value(setting)
        if field in given:
            raise click.UsageError(f"{field} is set twice; give it one value")
        given[field] = value
    warn_of_zeros(given.items())
    return _limits(given) if given else None


def warn_of_zeros(settings: Iterable[tuple[str, object]]) -> None:
    for warning in zero_warnings(settings):
        complain(warning)


def _field_and_value(setting: str) -> tuple[str, str]:
    field, equals, value = (part.strip() for part in setting.rpartition("="))
    if not (field and equals and value):
        raise click.UsageError(f"--set {setting}: give FIELD=VALUE, such as max_steps=20")
    return field, value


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
        return Limits.model_validate(fields)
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


def read_budget(descriptions: Sequence[str]) -> Budget:
    """The budget that `--budget FIELD=VALUE,...` describes."""
    given: dict[str, str] = {}
    for setting in ",".join(descriptions).split(","):
        field, _, value = (part.strip() for part in setting.partition("="))
        field = field.replace("-", "_")
        if field not in _BUDGET_FIELDS:
            raise click.UsageError(f"--budget has no {field!r}; {suggest(field, _BUDGET_FIELDS)}")
        if not value or field in given:
            raise click.UsageError(f"--budget: give {field} one value, as {field}=VALUE")
        given[field] = value
    try:
        return Budget("whatif", **given)
    except ValidationError as error:
        mistake = error.errors()[0]
    place = " ".join(["--budget", *map(str, mistake["loc"][:1])])
    raise click.UsageError(f"{place}: {in_plain_words(mistake)}")


def read_output_cap(settings: Sequence[str], rules: int | None) -> int | None:
    """The one limit of a run's own that can be tried together with a budget."""
    limits = read_amendment(settings) or Limits()
    if rules is not None or (settings and not limits.max_output_tokens_per_call) or settings[1:]:
        raise click.UsageError(
            "--budget goes only with --set max_output_tokens_per_call=N; try the rest on its own"
        )
    return limits.max_output_tokens_per_call
