"""Copy a client of Google's genai SDK so that its requests go through the gate.

Every part of that SDK sends through one inner client, so a whole new client is built on a guarded
copy of that. The copy sends by httpx even where the original would choose aiohttp.
"""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from math import ceil
from typing import Any, NoReturn

import tenacity
from google.genai import Client, _api_client, errors, types

from ledger.errors import LedgerError
from ledger.http.guard import NO_WEBSOCKETS
from ledger.http.retries import RETRIES_EXTENSION, Retries

_attempts: ContextVar["_Attempts | None"] = ContextVar("haltledger_genai_attempts", default=None)


def wrap_genai(client: Any, guarded: Callable[[Any], Any]) -> Any:
    """`guarded` copies an httpx client, with the gate in front of its transports."""
    # The original closes its connections once it is collected, so the copy keeps it alive.
    lender = getattr(client._api_client, "_lender", client)
    original = lender._api_client
    _refuse_other_transports(original)
    inner: Any = object.__new__(_mixed(_GuardedApiClient, original.__class__))
    vars(inner).update(vars(original), _lender=lender)
    inner._httpx_client = _copy_of(original._httpx_client, guarded, _state_retries)
    inner._async_httpx_client = _copy_of(original._async_httpx_client, guarded, _astate_retries)
    if (client_of_loop := _client_of_loop(original)) is not None:
        twin = inner._async_httpx_client
        twin._transport.inner, twin._mounts = _TransportOfLoop(client_of_loop), {}
        twin._per_loop = False  # or it would send by clients that are not guarded

    wrapped: Any = object.__new__(_mixed(_Borrower, lender.__class__))
    vars(wrapped).update(vars(lender), _get_api_client=lambda **_: inner)
    Client.__init__(wrapped)
    return wrapped


def _refuse_other_transports(original: Any) -> None:
    """Sending by httpx must not drop a proxy or a certificate that was set up for another."""
    options = original._http_options
    uses_certificate = any(
        getattr(original, f"_use_google_auth_{side}", bool)() for side in ("sync", "async")
    )
    is_for_aiohttp = original._use_aiohttp() and (
        getattr(options, "aiohttp_client", None) or "ssl" in (options.async_client_args or {})
    )
    if uses_certificate or is_for_aiohttp:
        raise TypeError(
            "cannot wrap a genai client that is set up for aiohttp or a default client "
            "certificate; give it HttpOptions(httpx_client=..., httpx_async_client=...)"
        )


def _copy_of(original: Any, guarded: Callable[[Any], Any], hook: Callable[[Any], Any]) -> Any:
    twin = guarded(original)
    twin.event_hooks = twin.event_hooks | {"request": [*twin.event_hooks["request"], hook]}
    return twin


def _client_of_loop(original: Any) -> Callable[[], Any] | None:
    """Connections belong to one event loop. Where the SDK keeps them by loop, so must the copy."""
    client, clients = original._async_httpx_client, dict[asyncio.AbstractEventLoop, Any]()

    def make_or_find() -> Any:  # for older releases, which do so only for aiohttp
        for closed in [loop for loop in list(clients) if loop.is_closed()]:
            clients.pop(closed, None)
        if (loop := asyncio.get_running_loop()) not in clients:
            clients[loop] = _mixed(_Borrower, client.__class__)(**original._async_httpx_client_args)
        return clients[loop]

    if getattr(client, "_per_loop", False):
        return lambda: client._client_for_running_loop()
    return make_or_find if original._use_aiohttp() else None


class _TransportOfLoop:
    """Sends by the transport of the running event loop's client."""

    def __init__(self, client_of_loop: Callable[[], Any]) -> None:
        self._client_of_loop = client_of_loop

    async def handle_async_request(self, request: Any) -> Any:
        transport = self._client_of_loop()._transport_for_url(request.url)
        return await transport.handle_async_request(request)


class _Borrower:
    """Being collected closes nothing. That stays the original's right."""

    def __del__(self) -> None:
        pass


class _GuardedApiClient(_Borrower):
    """Takes the place of the SDK's inner client. Its parent is that client's class."""

    _lender: Any
    _http_options: Any
    _request_once: Any
    _async_request_once: Any

    def _request(self, http_request: Any, http_options: Any = None, stream: bool = False) -> Any:
        with _Attempts(self._retry_options(http_options)) as attempts:
            return tenacity.Retrying(**attempts.policy)(self._request_once, http_request, stream)

    async def _async_request(
        self, http_request: Any, http_options: Any = None, stream: bool = False
    ) -> Any:
        with _Attempts(self._retry_options(http_options)) as attempts:
            retrying = tenacity.AsyncRetrying(**attempts.policy)
            return await retrying(self._async_request_once, http_request, stream)

    def _retry_options(self, of_request: Any) -> Any:
        own = types.HttpOptions.model_validate(of_request or {}).retry_options
        return own or self._http_options.retry_options

    def _use_aiohttp(self) -> bool:
        return False

    def _websocket_base_url(self, *_: object) -> NoReturn:
        raise LedgerError(NO_WEBSOCKETS)

    _websocket_ssl_ctx = property(_websocket_base_url)  # each way to open one reads one of the two

    def close(self) -> None:
        self._lender.close()

    async def aclose(self) -> None:
        await self._lender.aio.aclose()


class _Attempts:
    """One request's attempts. The SDK's options choose the retries, and the rules their waits."""

    def __init__(self, options: Any) -> None:
        self._sdk: dict[str, Any] = _api_client.retry_args(options)
        self._wait_ms: int | None = None
        self.retries = Retries(0, 0, 0)

    def __enter__(self) -> "_Attempts":
        self._token = _attempts.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _attempts.reset(self._token)

    @property
    def policy(self) -> dict[str, Any]:
        """The arguments for tenacity."""
        again = tenacity.retry_if_exception(self._is_retried)
        return self._sdk | {"before": self._begin, "retry": again, "wait": self._wait_seconds}

    def _begin(self, state: tenacity.RetryCallState) -> None:
        self._wait_ms = None
        self.retries = Retries(
            made=state.attempt_number - 1,
            allowed=self._sdk["stop"].max_attempt_number - 1,
            backoff_ms=ceil(self._sdk["wait"](state) * 1_000) if "wait" in self._sdk else 0,
            on_retry=self._schedule,
            is_wanted=self._is_wanted,
        )

    def _schedule(self, wait_ms: int) -> None:
        self._wait_ms = wait_ms

    def _is_wanted(self, cause: int | BaseException) -> bool:
        error = errors.APIError(cause, {}) if isinstance(cause, int) else cause
        return "retry" in self._sdk and bool(self._sdk["retry"].predicate(error))

    def _is_retried(self, error: BaseException) -> bool:
        is_scheduled = self._wait_ms is not None and isinstance(error, Exception)
        return is_scheduled or self._is_wanted(error)

    def _wait_seconds(self, _: tenacity.RetryCallState) -> float:
        return (self.retries.backoff_ms if self._wait_ms is None else self._wait_ms) / 1_000


def _state_retries(request: Any) -> None:
    if (attempts := _attempts.get()) is not None:
        request.extensions[RETRIES_EXTENSION] = attempts.retries


async def _astate_retries(request: Any) -> None:
    _state_retries(request)


@cache
def _mixed(ours: type, theirs: type) -> type:
    return type(theirs.__name__, (ours, theirs), {})
