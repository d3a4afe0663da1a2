"""A tool's arguments as a page shows them, and as fields that give them back unchanged."""

import json
from decimal import Decimal
from typing import Any, NamedTuple

from multidict import MultiDict

from cli.terminal import to_json
from cli.views.approvals import bare_name


class ShownArgument(NamedTuple):
    name: str | None
    exact: str  # JSON in ASCII, where no character can hide or pass for another
    legible: list[str]  # its lines as people write them, where that looks different


class ArgumentField(NamedTuple):
    label: str
    kind: str  # "text" stands for itself, and "json" is parsed
    text: str


def shown_arguments(value: Any) -> list[ShownArgument]:
    if not (isinstance(value, dict) and value):
        return [_shown(None, value)]
    return [_shown(bare_name(name), item) for name, item in value.items()]


def _shown(name: str | None, value: Any) -> ShownArgument:
    exact = to_json(value, indent=2)
    if isinstance(value, str):
        legible = value if "\n" in value or not value.isascii() else exact
    else:
        legible = json.dumps(value, ensure_ascii=False, indent=2)
    return ShownArgument(name, exact, [] if legible == exact else legible.split("\n"))


def fields_for(arguments: dict[str, Any], *, all_as_json: bool) -> list[ArgumentField]:
    """Text is edited as it is, unless a browser would hide or change some of it."""
    return [
        ArgumentField(bare_name(name), "text", value)
        if isinstance(value, str) and value.replace("\n", "").isprintable() and not all_as_json
        else ArgumentField(bare_name(name), "json", to_json(value, indent=2))
        for name, value in arguments.items()
    ]


def fields_sent(form: MultiDict[str]) -> list[ArgumentField]:
    columns = (form.getall(name, []) for name in ("label", "kind", "text"))
    # A browser sends each line break as two characters.
    return [
        ArgumentField(label, kind, text.replace("\r\n", "\n"))
        for label, kind, text in zip(*columns, strict=False)
    ]


def arguments_in(fields: list[ArgumentField]) -> dict[str, Any]:
    """Raises ValueError for a field that is no JSON."""
    arguments = {}
    for label, kind, text in fields:
        name = exact_json(label, "a name") if label.startswith('"') else label
        arguments[name] = text if kind == "text" else exact_json(text, label)
    return arguments


def exact_json(text: str, name: str) -> Any:
    """Parse it, and refuse what would be read as something other than it says."""
    try:
        return json.loads(text, parse_float=_exact_float, object_pairs_hook=_distinct)
    except json.JSONDecodeError as error:
        advice = 'write a number as 12.5, and text in "straight quotes"'
        raise ValueError(f"the value of {name} is no JSON ({error}); {advice}") from None
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"the value of {name} cannot be used: {error}") from None


def _exact_float(text: str) -> float:
    if Decimal(repr(number := float(text))) != Decimal(text):
        raise ValueError(f"{text} would run as {number}; give fewer digits")
    return number


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(named := dict(pairs)) < len(pairs):
        raise ValueError("an object in it has the same name twice; remove one")
    return named
