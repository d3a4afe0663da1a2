"""A driver's tools: their schemas, and the check of a call's arguments."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields as fields_of
from dataclasses import is_dataclass
from functools import partial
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

from ledger.driver.decisions import Call
from ledger.log.json_value import JsonValue, error_text, to_json
from ledger.providers.provider import ToolSchema
from ledger.tools import ToolSpec, as_declared
from projections.values import suggest


class InvalidDecision(Exception):
    """The agent is shown this message, so that it can correct itself."""


class CheckedCall(NamedTuple):
    """A call whose arguments fit its tool, ready to run."""

    spec: ToolSpec
    arguments: JsonValue  # exactly what will run: validated, with defaults, keys sorted
    run: Callable[[], Any]


class Toolbox:
    """The tools that an agent may call, by name."""

    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self._tools: dict[str, tuple[ToolSpec, type[BaseModel]]] = {}
        schemas = []
        for function in functions:
            spec = as_declared(function)
            if spec.name in self._tools:
                raise ValueError(f"two tools are named {spec.name}; rename one with @tool(name=)")
            try:
                model = _arguments_model(spec)
                parameters = model.model_json_schema()
            except (NameError, PydanticUserError) as error:
                raise TypeError(
                    f"the tool {spec.name} has a parameter that JSON cannot fill "
                    f"({str(error).splitlines()[0]}); annotate each with a type that pydantic knows"
                ) from None
            self._tools[spec.name] = (spec, model)
            schemas.append(ToolSchema(spec.name, inspect.getdoc(spec.function) or "", parameters))
        self.schemas = tuple(schemas)

    def check(self, call: Call) -> CheckedCall:
        """Find a call's tool and validate its arguments, or raise `InvalidDecision`."""
        if call.tool not in self._tools:
            advice = suggest(call.tool, self._tools) if self._tools else "there are no tools"
            raise InvalidDecision(f"there is no tool {call.tool!r}; {advice}")
        spec, model = self._tools[call.tool]
        try:
            valid = model.model_validate_json(to_json(call.arguments).data)
        except ValidationError as error:
            faults = (
                f"{'.'.join(map(str, e['loc'])) or 'arguments'}: {e['msg']}" for e in error.errors()
            )
            raise InvalidDecision(f"bad arguments for {call.tool}: {'; '.join(faults)}") from None
        except Exception as error:  # pydantic passes on what a validator raises, but ValueError
            raise InvalidDecision(f"bad arguments for {call.tool}: {error_text(error)}") from None
        given = {
            field.alias or key: getattr(valid, key) for key, field in model.model_fields.items()
        }
        given |= valid.model_extra or {}
        shown = to_json(_laid_bare(given), sort_keys=True)
        return CheckedCall(spec, shown, partial(spec.function, **given))

    def check_as_approved(self, call: Call, approved: Any) -> CheckedCall:
        """A default can be new on each check, as a random key is. The approved one stands."""
        checked = self.check(call)
        if approved is not None and self.check(call).arguments != checked.arguments:
            with suppress(InvalidDecision):
                again = self.check(Call(call.tool, approved))
                return again if again.arguments.value() == approved else checked
        return checked


def _laid_bare(value: Any) -> Any:
    """Every field that the tool gets, also those that its model would leave out of a dump."""
    if isinstance(value, RootModel):
        return _laid_bare(value.root)
    if isinstance(value, BaseModel):
        fields = type(value).model_fields.items()
        own = {field.alias or name: getattr(value, name) for name, field in fields}
        return _laid_bare(own | (value.model_extra or {}))
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: _laid_bare(getattr(value, field.name)) for field in fields_of(value)}
    if isinstance(value, Secret | SecretStr | SecretBytes):
        return _laid_bare(value.get_secret_value())
    if isinstance(value, Mapping):
        return {key: _laid_bare(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_laid_bare(inner) for inner in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_laid_bare, value), key=repr)
    return to_jsonable_python(value, fallback=repr)


def _arguments_model(spec: ToolSpec) -> type[BaseModel]:
    hints = get_type_hints(spec.function, include_extras=True)
    fields: dict[str, Any] = {}
    takes_more = False
    for name, parameter in inspect.signature(spec.function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            takes_more = True
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise TypeError(f"the tool {spec.name} must take {name} by name, as a model gives it")
        else:
            default = ... if parameter.default is parameter.empty else parameter.default
            # An alias, because a parameter may share its name with an attribute of every model.
            hint = Annotated[hints.get(name, Any), Field(alias=name)]  # type: ignore[valid-type]
            fields[f"argument_{len(fields)}"] = (hint, default)
    config = ConfigDict(extra="allow" if takes_more else "forbid", allow_inf_nan=False)
    return create_model(spec.name, __config__=config, **fields)
