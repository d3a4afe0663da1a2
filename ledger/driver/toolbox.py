"""A driver's tools: their schemas, and the check of a call's arguments."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ledger.driver.decisions import Call
from ledger.log.json_value import JsonValue, to_json
from ledger.providers.provider import ToolSchema
from ledger.tools.arguments import BadArguments, Parameters, ValidArguments
from ledger.tools.spec import ToolSpec, as_declared
from projections.values import suggest


class InvalidDecision(Exception):
    """The agent is shown this message, so that it can correct itself."""


class CheckedCall(NamedTuple):
    """A call whose arguments fit its tool, ready to run."""

    spec: ToolSpec
    arguments: JsonValue  # exactly what will run: validated, with defaults, keys sorted
    run: Callable[[], Any]
    schema: Mapping[str, Any]


class Toolbox:
    """The tools that an agent may call, by name."""

    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self._tools: dict[str, tuple[ToolSpec, Parameters]] = {}
        schemas = []
        for function in functions:
            spec = as_declared(function)
            if spec.name in self._tools:
                raise ValueError(f"two tools are named {spec.name}; rename one with @tool(name=)")
            parameters = Parameters(spec.name, spec.function)
            self._tools[spec.name] = (spec, parameters)
            description = inspect.getdoc(spec.function) or ""
            schemas.append(ToolSchema(spec.name, description, parameters.schema))
        self.schemas = tuple(schemas)

    def checks_alone(self, tool: str) -> bool:
        """Whether the tool has no code of its own that validates a call or rules on approval."""
        if tool not in self._tools:
            return True
        spec, parameters = self._tools[tool]
        return not (callable(spec.needs_approval) or parameters.runs_code)

    def check(self, call: Call) -> CheckedCall:
        """Find a call's tool and validate its arguments, or raise `InvalidDecision`."""
        return self._checked(call.tool, to_json(call.arguments), Parameters.check)

    def check_as_approved(self, call: Call, approved: Any) -> CheckedCall:
        """A default can be new on each check, as a random key is. The approved one stands."""
        checked = self.check(call)
        if approved is not None and self.check(call).arguments != checked.arguments:
            with suppress(InvalidDecision):
                again = self.check(Call(call.tool, approved))
                return again if again.arguments.value() == approved else checked
        return checked

    def check_as_edited(self, tool: str, edited: JsonValue) -> CheckedCall:
        """The call with the arguments that an approver put in place of the agent's."""
        return self._checked(tool, edited, Parameters.check_approved)

    def _checked(
        self,
        tool: str,
        arguments: JsonValue,
        check: Callable[[Parameters, JsonValue], ValidArguments],
    ) -> CheckedCall:
        if tool not in self._tools:
            advice = suggest(tool, self._tools) if self._tools else "there are no tools"
            raise InvalidDecision(f"there is no tool {tool!r}; {advice}")
        spec, parameters = self._tools[tool]
        try:
            shown, given = check(parameters, arguments)
        except BadArguments as error:
            raise InvalidDecision(str(error)) from None
        return CheckedCall(spec, shown, partial(spec.function, **given), parameters.schema)
