"""The little that has to be known about agent frameworks. None of them is imported here."""

import copy
import dataclasses
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, get_args

Model = TypeVar("Model")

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
# LangChain's models that send all their requests, plain or async, by the SDK client in `client`.
_MODELS_WITH_ONE_CLIENT = ("ChatBedrock", "ChatBedrockConverse", "ChatGoogleGenerativeAI")


def is_context(value: object) -> bool:
    """Whether a tool's argument, or its type, is a framework's context and not the model's."""
    kind = value if isinstance(value, type) else type(value)
    return any(
        base.__name__ in _CONTEXT_CLASSES and _package(base) in _FRAMEWORKS for base in kind.__mro__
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


def without_message_ids(result: Any) -> Any:
    """A LangChain tool may return messages, whose ever new ids would hide a loop."""
    if _derives_from(result, "langgraph") and isinstance(getattr(result, "update", None), dict):
        update = {
            key: list(map(_without_ids, value)) if isinstance(value, list) else _without_ids(value)
            for key, value in result.update.items()
        }
        return dataclasses.replace(result, update=update)
    return _without_ids(result)


def is_disconnect(error: object) -> bool:
    """Starlette throws this into a request's dependencies when its client hangs up."""
    return type(error).__name__ == "ClientDisconnect" and _derives_from(error, "starlette")


def is_langchain(value: object) -> bool:
    return _derives_from(value, "langchain_core")


def wrap_langchain(original: Model, wrap: Callable[[Any], Any]) -> Model:
    """Copy a model with each of its SDK clients wrapped. One left out would go unguarded."""
    model: Any = original
    if _derives_from(model, "langchain_anthropic"):
        # It makes its clients on first use, and takes no HTTP client beside ones that it is given.
        sync, concurrent = wrap(model._client), wrap(model._async_client)
        fields = {"client": sync, "_client": sync, "http_client": None}
        fields |= {"async_client": concurrent, "_async_client": concurrent}
        fields |= {"http_async_client": None}
        # With clients of its user's, it would by default stop checking that a stream was whole.
        fields |= {"require_finish_signal": model._requires_finish_signal()}
    elif _derives_from(model, "langchain_openai"):
        fields = {
            name: wrap(client)
            for name in ("root_client", "root_async_client")
            if (client := getattr(model, name, None)) is not None
        } | {
            name: type(resource)(wrap(resource._client))
            for name in ("client", "async_client")
            if (resource := getattr(model, name)) is not None
        }
    elif any(kind.__name__ in _MODELS_WITH_ONE_CLIENT for kind in type(model).__mro__):
        fields = {"client": wrap(model.client)}
    else:
        raise TypeError(
            f"cannot wrap a {type(model).__name__}; give a model of langchain-openai or "
            f"langchain-anthropic, or one of {', '.join(_MODELS_WITH_ONE_CLIENT)}, "
            "before bind_tools, with_retry or the like is called on it"
        )
    wrapped = copy.copy(original)
    vars(wrapped).update(fields)
    return wrapped


def _without_ids(value: Any) -> Any:
    if is_langchain(value) and hasattr(value, "tool_call_id") and hasattr(value, "model_dump"):
        return value.model_dump(exclude={"id", "tool_call_id"}, warnings=False)
    return value


def _marks_context(hint: object) -> bool:
    return is_context(hint) or any(map(_marks_context, get_args(hint)))


def _derives_from(value: object, package: str) -> bool:
    return any(_package(kind) == package for kind in type(value).__mro__)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
