"""Tell what a framework hands a tool from the arguments that the model gave."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, get_args

from ledger.frameworks.classes import package_of

_FRAMEWORKS = ("agents", "google", "langchain", "langchain_core", "langgraph", "pydantic_ai")
# What they hand a tool beside the model's arguments. It differs on every call, which would hide a
# loop, and it can hold credentials.
_CONTEXT_CLASSES = {
    "BaseCallbackManager",
    "BaseRunManager",
    "InjectedToolArg",
    "ReadonlyContext",
    "RunContext",
    "RunContextWrapper",
    "RunnableConfig",
    "ToolRuntime",
}


def is_context(value: object) -> bool:
    """Whether a tool's argument, or its type, is a framework's context and not the model's."""
    kind = value if isinstance(value, type) else type(value)
    return any(
        base.__name__ in _CONTEXT_CLASSES and package_of(base) in _FRAMEWORKS
        for base in kind.__mro__
    )


def injected_parameters(function: Callable[..., Any]) -> set[str]:
    """LangChain also injects plain dicts and strings, which only an annotation gives away."""
    namespace, injected = getattr(inspect.unwrap(function), "__globals__", {}), set()
    for name, parameter in inspect.signature(function).parameters.items():
        # One by one, so that a name imported only for type checkers does not hide the others.
        with suppress(Exception):
            hint = parameter.annotation
            if _marks_context(eval(hint, namespace) if isinstance(hint, str) else hint):
                injected.add(name)
    return injected


def _marks_context(hint: object) -> bool:
    return is_context(hint) or any(map(_marks_context, get_args(hint)))
