"""Wrap LangChain's models, and take the changing ids out of its messages."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from ledger.frameworks.classes import derives_from

Model = TypeVar("Model")

# LangChain's models that send all their requests, plain or async, by the SDK client in `client`.
_MODELS_WITH_ONE_CLIENT = ("ChatBedrock", "ChatBedrockConverse", "ChatGoogleGenerativeAI")


def without_message_ids(result: Any) -> Any:
    """A LangChain tool may return messages, whose ever new ids would hide a loop."""
    if derives_from(result, "langgraph") and isinstance(getattr(result, "update", None), dict):
        update = {
            key: list(map(_without_ids, value)) if isinstance(value, list) else _without_ids(value)
            for key, value in result.update.items()
        }
        return dataclasses.replace(result, update=update)
    return _without_ids(result)


def is_langchain(value: object) -> bool:
    return derives_from(value, "langchain_core")


def wrap_langchain(original: Model, wrap: Callable[[Any], Any]) -> Model:
    """Copy a model with each of its SDK clients wrapped. One left out would go unguarded."""
    model: Any = original
    if derives_from(model, "langchain_anthropic"):
        # It makes its clients on first use, and takes no HTTP client beside ones that it is given.
        sync, concurrent = wrap(model._client), wrap(model._async_client)
        fields = {"client": sync, "_client": sync, "http_client": None}
        fields |= {"async_client": concurrent, "_async_client": concurrent}
        fields |= {"http_async_client": None}
        # With clients of its user's, it would by default stop checking that a stream was whole.
        fields |= {"require_finish_signal": model._requires_finish_signal()}
    elif derives_from(model, "langchain_openai"):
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
