"""haltledger.toml: the database, default limits, routes, prices, halt messages and webhooks."""

import os
import re
import tomllib
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, Field, StringConstraints, ValidationError

from ledger.errors import LedgerError
from ledger.webhook_settings import ConsoleUrl, Webhook, WebhookName
from projections.limits import Limits
from projections.money import Dollars, Price
from projections.reasons import ENDINGS
from projections.values import Setting, suggest
from projections.zero import flattened, warn_once, zero_warnings

DEFAULT_NAME = "haltledger.toml"
MAX_BYTES = 2**20
_MISTAKES_SHOWN, _MISTAKE_CHARS = 5, 500

_TOO_DEEP = "it nests too deeply; no setting goes beyond five levels"
# tomllib needs time and memory in the square of a dotted key's length, so it never sees a long one.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")
_PLAIN_WORDS = {
    "missing": "it is missing, and required",
    "model_type": "give a table, with one [header] and its keys below",
    "dict_type": "give a table, with one [header] and its keys below",
    "tuple_type": 'give a list, such as ["pid"]',
    "string_type": "give text, in quotes",
    "string_too_short": "it is empty; give some text",
}

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2_000)]


def known_reasons(messages: Mapping[str, str]) -> Mapping[str, str]:
    for reason in messages:
        if reason not in ENDINGS:
            raise ValueError(f"{reason!r} is no reason; {suggest(reason, ENDINGS)}")
    return messages


def _literal_location(db: str | None) -> str | None:
    """Either mistake would otherwise make a new, empty ledger under an odd name."""
    if db is not None and db.startswith("$"):
        raise ValueError("variables are not expanded here; set HALTLEDGER_DB instead")
    if db is not None and re.search(r"[\0-\x1f]", db):
        raise ValueError("it holds a control character; put a path with \\ in single quotes")
    return db


class Route(Limits):
    """Limits for one kind of work, and the reason for them, which each run keeps in the log."""

    why: Text


class Layer(NamedTuple):
    source: str
    limits: Limits


class Config(Setting):
    db: Annotated[Text | None, AfterValidator(_literal_location)] = Field(None, repr=False)
    limits: Limits = Limits.model_construct()
    routes: Mapping[str, Route] = {}
    prices: Mapping[str, Price] = {}
    tool_prices: Mapping[str, Dollars] = {}
    messages: Annotated[Mapping[str, Text], AfterValidator(known_reasons)] = {}
    console_url: ConsoleUrl | None = None
    webhooks: Mapping[WebhookName, Webhook] = {}

    def route_for(self, name: str, route: str | None) -> str | None:
        """A run takes the route of its own name unless it names another."""
        if route is None:
            return name if name in self.routes else None
        # Without any routes defined, a route is only a label for budgets and filters.
        if self.routes and route not in self.routes:
            raise LedgerError(f"there is no route {route!r}; {suggest(route, self.routes)}")
        return route

    def layers(self, route: str | None) -> list[Layer]:
        """Each overrides those before it."""
        layers = [Layer("[limits]", self.limits)]
        if route is not None and route in self.routes:
            layers.append(Layer(f"[routes.{route}]", self.routes[route]))
        return layers


def merged(layers: list[Layer]) -> tuple[Limits, dict[str, str]]:
    """The limits that apply, and the source of each one that is not the built-in default."""
    fields: dict[str, Any] = {}
    tools: dict[str, dict[str, Any]] = {}
    sources: dict[str, str] = {}
    for source, limits in layers:
        for name in limits.model_fields_set - {"tools", "why"}:
            fields[name], sources[name] = getattr(limits, name), source
        for tool, own in limits.tools.items():
            for name in own.model_fields_set:
                tools.setdefault(tool, {})[name] = getattr(own, name)
                sources[f"tools.{tool}.{name}"] = source
    return Limits(**fields, tools=tools), sources


def find_config() -> Path | None:
    """The file that HALTLEDGER_CONFIG names, or else the one in the working directory."""
    if named := os.environ.get("HALTLEDGER_CONFIG"):
        return Path(os.path.expanduser(named))
    return Path(DEFAULT_NAME) if os.path.lexists(DEFAULT_NAME) else None


def load_config() -> Config:
    path = find_config()
    if path is None:
        return Config.model_construct()
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise LedgerError(f"{path} is over 1 MiB; check that it is the right file")
        text = data.decode("utf-8-sig")
        if _LONG_KEY.search(text):
            raise LedgerError(f"cannot use {path}: {_TOO_DEEP}")
        given = tomllib.loads(text, parse_float=_as_written)
        config = Config.model_validate(given)
    except OSError as error:
        problem = f"{error.strerror}; check its path and its permissions"
    except UnicodeDecodeError:
        problem = "it is not UTF-8 text, as TOML must be; save it as UTF-8"
    except RecursionError:
        problem = _TOO_DEEP
    except ArithmeticError:
        problem = "a number's exponent is out of range; write the number out"
    except ValidationError as error:
        problem = "; and ".join(map(_mistake, error.errors()[:_MISTAKES_SHOWN]))
        if (more := error.error_count() - _MISTAKES_SHOWN) > 0:
            problem += f"; and {more:,} more"
    except ValueError as error:
        problem = f"it is not valid TOML: {error}"
    else:
        _warn_of_zeros(path, text, given)
        return config.model_copy(update={"db": _beside(path, config.db)})
    # Raised out here, because pydantic's own error quotes the file, and with it any password.
    raise LedgerError(f"cannot use {path}: {problem}")


def _warn_of_zeros(path: Path, text: str, given: dict[str, Any]) -> None:
    for limits in given.get("limits", {}), *given.get("routes", {}).values():
        for name, value in flattened(limits):
            for warning in zero_warnings([(name, value)]):
                key = name.rpartition(".")[2]
                found = re.search(rf"{key}\W{{1,80}}0(\.0+)?(?![\d.])", text)
                line = text.count("\n", 0, found.start() if found else 0) + 1
                warn_once(warning, str(path.absolute()), line)


def in_plain_words(error: Any) -> str:
    """One of pydantic's errors, for somebody who is not writing Python."""
    said: str = _PLAIN_WORDS.get(error["type"], error["msg"])
    return re.sub(r"^Value error, |a timedelta, | or None(?= for off)", "", said)


def _as_written(text: str) -> float | Decimal:
    """A float is read as it prints, so it will do unless it has lost digits."""
    number, exact = float(text), Decimal(text)
    return number if Decimal(repr(number)) == exact else exact


def _mistake(error: Any) -> str:
    said, place = in_plain_words(error), [str(part) for part in error["loc"]]
    if unknown := re.match(r"unknown field '([\w-]+)'; (?=choose from)", said):
        name = unknown[1]
        if name in ("db", "console_url"):
            said = f"{name} belongs at the top of the file, above the first [header]"
        elif name in Limits.model_fields and not place:
            said = f"{name} belongs under [limits]"
        elif len(place) == 2 and isinstance(error["input"][name], dict):
            said = f'{unknown[0]}a name with a dot needs quotes: [{place[0]}."{place[1]}.{name}"]'
    line = f"{'.'.join(place) or 'at the top'}: {said}"
    if len(line) > _MISTAKE_CHARS:  # the key is at its start, and the advice at its end
        line = f"{line[: _MISTAKE_CHARS // 2]}...{line[-_MISTAKE_CHARS // 2 :]}"
    return line


def _beside(path: Path, db: str | None) -> str | None:
    """A relative path starts at the file, so that it means one ledger from any directory."""
    # What is no path stays as it is, so that opening it can take it or refuse it unquoted.
    if db is None or re.search(r":/|\bpassword\s*=|^:memory:$", db):
        return db
    return str(path.parent / os.path.expanduser(db))
