"""Check a tool's arguments against its signature, and lay them out for a person to approve."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields as fields_of
from dataclasses import is_dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, get_type_hints

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    RootModel,
    Secret,
    SecretBytes,
    SecretStr,
    ValidationError,
    create_model,
)
from pydantic.errors import PydanticUserError
from pydantic_core import to_jsonable_python

from ledger.log.json_value import JsonValue, error_text, to_json


class BadArguments(ValueError):
    """Arguments that do not fit their tool."""


class ValidArguments(NamedTuple):
    shown: JsonValue  # exactly what will run: validated, with defaults, keys sorted
    by_name: dict[str, Any]  # as the function takes them


class Parameters:
    """The parameters of one tool that a model fills."""

    def __init__(self, name: str, function: Callable[..., Any], omit: Collection[str] = ()) -> None:
        self._name = name
        try:
            self._model = _arguments_model(name, function, omit)
            self.schema = self._model.model_json_schema()
        except (NameError, PydanticUserError) as error:
            raise TypeError(
                f"the tool {name} has a parameter that JSON cannot fill "
                f"({str(error).splitlines()[0]}); annotate each with a type that pydantic knows"
            ) from None

    @cached_property
    def runs_code(self) -> bool:
        """Whether a check may call a function, such as a validator or a default's factory."""
        return _holds_code(self._model.__pydantic_core_schema__)

    def check(self, arguments: JsonValue) -> ValidArguments:
        try:
            valid = self._model.model_validate_json(arguments.data)
        except ValidationError as error:
            faults = (
                f"{'.'.join(map(str, e['loc'])) or 'arguments'}: {e['msg']}" for e in error.errors()
            )
            raise self._bad("; ".join(faults)) from None
        except Exception as error:  # pydantic passes on what a validator raises, but ValueError
            raise self._bad(error_text(error)) from None
        fields = self._model.model_fields.items()
        given = {field.alias or key: getattr(valid, key) for key, field in fields}
        given |= valid.model_extra or {}
        return ValidArguments(to_json(laid_bare(given), sort_keys=True), given)

    def check_approved(self, approved: JsonValue) -> ValidArguments:
        """As `check`, but no default or validator may change what a person approved."""
        valid = self.check(approved)
        if not _says_the_same(approved.value(), valid.shown.value()):
            raise self._bad(f"they would run as {valid.shown.data.decode()}, not as approved")
        return valid._replace(shown=approved)

    def _bad(self, why: str) -> BadArguments:
        return BadArguments(f"bad arguments for {self._name}: {why}")


def _holds_code(part: object) -> bool:
    if isinstance(part, list | tuple):
        return any(map(_holds_code, part))
    if not isinstance(part, dict):
        return callable(part)
    if not isinstance(part.get("type"), str):  # fields by name, and no schema
        return any(map(_holds_code, part.values()))
    if part.get("post_init") or part.get("custom_init"):
        return True
    return any(_holds_code(inner) for key, inner in part.items() if key not in ("cls", "metadata"))


def _says_the_same(approved: Any, valid: Any) -> bool:
    if isinstance(approved, dict) and isinstance(valid, dict):
        same_keys = approved.keys() == valid.keys()
        return same_keys and all(_says_the_same(approved[key], valid[key]) for key in valid)
    if isinstance(approved, list) and isinstance(valid, list):
        return len(approved) == len(valid) and all(map(_says_the_same, approved, valid))
    return bool(approved == valid) or str(approved) == valid  # a Decimal is shown as text


def laid_bare(value: Any) -> Any:
    """Every field that the tool gets, also those that its model would leave out of a dump."""
    if isinstance(value, RootModel):
        return laid_bare(value.root)
    if isinstance(value, BaseModel):
        fields = type(value).model_fields.items()
        own = {field.alias or name: getattr(value, name) for name, field in fields}
        return laid_bare(own | (value.model_extra or {}))
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: laid_bare(getattr(value, field.name)) for field in fields_of(value)}
    if isinstance(value, Secret | SecretStr | SecretBytes):
        return laid_bare(value.get_secret_value())
    if isinstance(value, Mapping):
        return {key: laid_bare(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [laid_bare(inner) for inner in value]
    if isinstance(value, set | frozenset):
        return sorted(map(laid_bare, value), key=repr)
    return to_jsonable_python(value, fallback=repr)


def _arguments_model(
    tool: str, function: Callable[..., Any], omit: Collection[str]
) -> type[BaseModel]:
    every = inspect.signature(function).parameters
    parameters = {name: each for name, each in every.items() if name not in omit}
    # Not the function's own hints, as those left out may name types that are not imported.
    annotated = SimpleNamespace(
        __annotations__={
            n: p.annotation for n, p in parameters.items() if p.annotation is not p.empty
        }
    )
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    hints = get_type_hints(annotated, namespace, include_extras=True)
    fields: dict[str, Any] = {}
    takes_more = False
    for name, parameter in parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            takes_more = True
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise TypeError(f"the tool {tool} must take {name} by name, as a model gives it")
        else:
            default = ... if parameter.default is parameter.empty else parameter.default
            # An alias, because a parameter may share its name with an attribute of every model.
            hint = Annotated[hints.get(name, Any), Field(alias=name)]  # type: ignore[valid-type]
            fields[f"argument_{len(fields)}"] = (hint, default)
    config = ConfigDict(extra="allow" if takes_more else "forbid", allow_inf_nan=False)
    return create_model(tool, __config__=config, **fields)
