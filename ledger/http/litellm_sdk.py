"""Put all of LiteLLM's requests to providers through the gate, for the whole process.

LiteLLM has no client to copy. Its routes make HTTP clients of their own, in many ways, so a request
is known by the code that sends it: httpx is given the gate whenever a route is its caller.
"""

import asyncio
import importlib
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import copy_context
from functools import cache, wraps
from inspect import iscoroutinefunction
from types import FrameType
from typing import Any, NoReturn

from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.http.async_transport import AsyncGuardedTransport
from ledger.http.escape import escape_with, with_escape
from ledger.http.guard import Guard
from ledger.http.litellm_signatures import keep_signers, signer_for
from ledger.http.sdk_versions import check_version
from ledger.http.transport import GuardedTransport
from ledger.providers.registry import format_for

# Its parts that post to no model, or call the user's code. Any other part is guarded.
_NOT_ROUTES = re.compile(
    r"litellm\.(budget_manager|caching|guardrails|harness|integrations|(experimental_)?mcp_client"
    r"|proxy|proxy_auth|secret_managers|telemetry|tool_loop|utils"
    r"|litellm_core_utils\.(asyncify|litellm_logging|logging_worker|oauth_token_exchange))\b"
)
# Routes and loggers both send through these.
_SHARED = ("litellm.llms.custom_httpx.http_handler", "litellm.litellm_core_utils.logging_utils")
_GATE = (GuardedTransport.__module__, AsyncGuardedTransport.__module__)
_SIGN_IN_PATH = re.compile(r"/(token|access_token|api-token|oauth|authorize|device/code)/?$")

# Each also has an async form, with an "a" before its name.
_CALLS = (
    "completion",
    "embedding",
    "image_edit",
    "image_generation",
    "image_variation",
    "ocr",
    "rerank",
    "responses",
    "speech",
    "text_completion",
    "transcription",
)
_CALL_NAMES = (*_CALLS, *(f"a{name}" for name in _CALLS), "anthropic_messages")

# What sends without httpx: below `litellm.llms`, the module, the function in it, and its name.
_NOT_BY_HTTPX = (
    ("custom_httpx.aiohttp_handler", "BaseLLMAIOHTTPHandler.completion", "aiohttp_openai/"),
    ("custom_httpx.aiohttp_handler", "BaseLLMAIOHTTPHandler.image_variations", "image variations"),
    ("custom_httpx.llm_http_handler", "BaseLLMHTTPHandler.async_realtime", "WebSockets"),
    ("custom_httpx.llm_http_handler", "BaseLLMHTTPHandler.async_responses_websocket", "WebSockets"),
    ("openai.realtime.handler", "OpenAIRealtime.async_realtime", "WebSockets"),
    ("azure.realtime.handler", "AzureOpenAIRealtime.async_realtime", "WebSockets"),
    ("bedrock.realtime.handler", "BedrockRealtime.async_realtime", "WebSockets"),
    ("sagemaker.completion.handler", "SagemakerLLM.embedding", "SageMaker embeddings"),
    ("vertex_ai.vertex_ai_non_gemini", "completion", "Vertex AI's PaLM and private endpoints"),
    (
        "nvidia_riva.audio_transcription.handler",
        "NvidiaRivaAudioTranscription.audio_transcriptions",
        "nvidia_riva/",
    ),
)

_lock = threading.Lock()
_open_context: Callable[[], LedgerContext | None]  # of the ledger that wrapped it last


def wrap_litellm(
    litellm: Any, open_context: Callable[[], LedgerContext], run: object, provider: str | None
) -> None:
    """Guard LiteLLM from now on. Doing so again counts nothing twice."""
    global _open_context
    if run is not None or provider is not None:
        raise TypeError("LiteLLM is guarded for the whole process; leave out run and provider")
    check_version("litellm")
    with _lock:
        _open_context = open_context
        _install(litellm)


@cache
def _install(litellm: Any) -> None:
    for http in map(importlib.import_module, ("httpx", "httpx2")):
        _guard_routes(http, http.Client, GuardedTransport)
        _guard_routes(http, http.AsyncClient, AsyncGuardedTransport)
    keep_signers()
    _avoid_native_routes(importlib.import_module("litellm.rust_bridge.runtime"))
    _keep_run_in_thread(importlib.import_module("litellm.litellm_core_utils.asyncify"))
    for module, path, name in _NOT_BY_HTTPX:
        _refuse(module, path, name)
    for name in _CALL_NAMES:
        if method := getattr(litellm.Router, name, None):
            setattr(litellm.Router, name, _raising_halts(method))
        if function := getattr(litellm, name, None):
            _replace_everywhere(name, function, _raising_halts(function))


def _guard_routes(http: Any, client_type: Any, guarded_type: type) -> None:
    choose = client_type._transport_for_url

    def choose_guarded(client: Any, url: Any) -> Any:
        transport = choose(client, url)
        if isinstance(transport, guarded_type) or not _is_for_provider(url.path):
            return transport
        return _PerRequest(http, guarded_type, transport)

    client_type._transport_for_url = choose_guarded


class _PerRequest:
    """A transport whose guard is made for each request, since each has its own signer."""

    def __init__(self, http: Any, guarded_type: type, inner: Any) -> None:
        self._http, self._guarded_type, self._inner = http, guarded_type, inner

    def handle_request(self, request: Any) -> Any:
        return self._guarded(request).handle_request(request)

    async def handle_async_request(self, request: Any) -> Any:
        return await self._guarded(request).handle_async_request(request)

    def _guarded(self, request: Any) -> Any:
        guard = Guard(self._http, open_context=_open_context, signer=signer_for(request))
        return self._guarded_type(self._inner, guard)


def _is_for_provider(path: str) -> bool:
    """Whether LiteLLM sends this request to a model, and not to a logger, cache or sign-in."""
    senders = list(_litellm_callers(sys._getframe()))
    if not senders:
        return False
    if format_for(path) is not None:
        return True
    nearest = next((module for module in senders if module not in _SHARED), "")
    return not (_NOT_ROUTES.match(nearest) or _SIGN_IN_PATH.search(path))


def _litellm_callers(frame: FrameType | None) -> Iterator[str]:
    """LiteLLM's modules on the stack, nearest first, unless the gate has been passed since."""
    while frame is not None and (module := frame.f_globals.get("__name__", "")) not in _GATE:
        if module.startswith("litellm."):
            yield module
        frame = frame.f_back


def _avoid_native_routes(runtime: Any) -> None:
    """Some routes are written in Rust, and send from there. Most have a twin in Python."""

    def in_python(context: Any, *, python: Any, rules: Any = None, **_: Any) -> Any:
        if runtime.decision(context, rules) is runtime.Decision.RUST_REQUIRED:
            _raise_unseen(f"{context.route.value} at {context.provider}")
        return python()

    runtime.run = runtime.arun = in_python


def _keep_run_in_thread(asyncify: Any) -> None:
    """Inside an event loop, a blocking call with fallbacks moves to a thread of LiteLLM's."""
    run_blocking = asyncify.run_async_function

    def run_in_context(async_function: Any, *arguments: Any, **keywords: Any) -> Any:
        context = copy_context()

        async def as_task() -> Any:
            return await asyncio.create_task(
                async_function(*arguments, **keywords), context=context
            )

        return run_blocking(as_task)

    _replace_everywhere("run_async_function", run_blocking, run_in_context)


def _refuse(module: str, path: str, name: str) -> None:
    with suppress(ImportError):  # this release has no such route, or cannot use it
        holder: Any = importlib.import_module(f"litellm.llms.{module}")
        class_name, _, function = path.rpartition(".")
        holder = getattr(holder, class_name) if class_name else holder
        setattr(holder, function, lambda *_, **__: _raise_unseen(name))


def _raise_unseen(route: str) -> NoReturn:
    error = LedgerError(
        f"LiteLLM's route for {route} sends where nothing can be counted; "
        "use another route, or the provider's own SDK inside run.model_call"
    )
    escape_with(error)
    raise error


def _raising_halts(function: Callable[..., Any]) -> Callable[..., Any]:
    """LiteLLM would rename a halt, retry it, and fall back to other models."""
    call = with_escape(function)

    @wraps(function)
    def blocking(*arguments: Any, **keywords: Any) -> Any:
        return _with_halts_in_stream(call(*arguments, **keywords))

    @wraps(function)
    async def awaited(*arguments: Any, **keywords: Any) -> Any:
        return _with_halts_in_stream(await call(*arguments, **keywords))

    return awaited if iscoroutinefunction(call) else blocking


def _with_halts_in_stream(result: Any) -> Any:
    """A stream can halt as it is read, and some send their request only then."""
    kind = type(result)
    if kind.__module__.startswith("litellm.") and "_raises_halts" not in vars(kind):
        for name in ("__next__", "__anext__"):
            if method := getattr(kind, name, None):
                setattr(kind, name, with_escape(method))
                kind._raises_halts = True
    return result


def _replace_everywhere(name: str, old: object, new: object) -> None:
    """Programs and frameworks have often run `from litellm import completion` already."""
    for module in list(sys.modules.values()):
        if (names := getattr(module, "__dict__", {})).get(name) is old:
            names[name] = new
