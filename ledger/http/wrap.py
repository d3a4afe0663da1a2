"""Copy an SDK client so that its requests go through the gate.

The copy shares the user's own transports, so proxies, TLS, timeouts and the connection pool stay as
they were set up. The original client is left unguarded.
"""

import copy
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import httpx2

from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.gate.run import Run
from ledger.http.async_transport import AsyncGuardedTransport
from ledger.http.escape import with_escape
from ledger.http.guard import NO_WEBSOCKETS, Guard
from ledger.http.sdk_versions import check_version
from ledger.http.signatures import signer_of
from ledger.http.transport import GuardedTransport
from ledger.providers.registry import PROVIDERS

Client = TypeVar("Client")


class _NoWebSockets(httpx2.URL):
    """WebSockets bypass the transport. Every way to open one reads this address first."""

    @property
    def _uri_reference(self) -> Any:  # type: ignore[override]
        raise LedgerError(NO_WEBSOCKETS)


def wrap_client(
    client: Client,
    open_context: Callable[[], LedgerContext],
    run: Run | None,
    provider: str | None = None,
) -> Client:
    """Copy an SDK's client, bound to `run` or else to the run that its caller is in."""
    given: Any = client
    if _package_among(given, "botocore") and not _package_among(given, "aiobotocore"):
        from ledger.http.boto import wrap_boto

        check_version("boto3")
        return cast(Client, wrap_boto(given, open_context, run, provider))
    if isinstance(given, getattr(sys.modules.get("google.genai"), "Client", ())):
        return _wrap_genai(client, open_context, run, provider)
    sdks = {provider.sdk.package: provider.sdk for provider in PROVIDERS.values() if provider.sdk}
    package, http_client = _package_among(given, *sdks), getattr(given, "_client", None)
    http_package = _package_among(http_client, "httpx2", "httpx")
    if package is None or http_package is None:
        *others, last = sdks
        raise TypeError(
            f"cannot wrap a {type(client).__name__}; give a client of the {', '.join(others)} or "
            f"{last} SDK, such as OpenAI(), a google.genai.Client or a boto3 client, "
            "or guard the calls with run.model_call"
        )
    check_version(package)
    sdk = sdks[package]
    # A client that is wrapped again keeps its provider.
    provider = provider or getattr(given, "_haltledger_provider", None)
    guard = Guard(
        sys.modules[http_package],
        run,
        Exception if sdk.base_error is None else getattr(sys.modules[package], sdk.base_error),
        getattr(given, "max_retries", 0),
        lambda _origin: provider,
        open_context,
        signer=signer_of(given, http_client),
    )
    guarded = guard_http_client(http_client, guard)
    if not sdk.has_copy:
        wrapped = copy.copy(given)
        wrapped._client = guarded
    else:
        copy_of = type(given).copy
        wrapped = copy_of(given, http_client=guarded)
        wrapped.request = with_escape(wrapped.request)
        # A copy can have other retries or another HTTP client, so it is wrapped afresh.
        wrapped.copy = wrapped.with_options = lambda **options: wrap_client(
            copy_of(wrapped, **options), open_context, run, provider
        )
    if sdk.websocket_url_attribute is not None:
        setattr(wrapped, sdk.websocket_url_attribute, object.__new__(_NoWebSockets))
    vars(wrapped)["_haltledger_provider"] = provider
    result: Client = wrapped
    return result


def _wrap_genai(
    client: Client, open_context: Callable[[], LedgerContext], run: Run | None, provider: str | None
) -> Client:
    check_version("google-genai")
    from ledger.http.google_genai import wrap_genai

    provider = provider or getattr(client, "_haltledger_provider", None)

    def guarded(http_client: Any) -> Any:
        http = sys.modules[_package_among(http_client, "httpx2") or "httpx"]
        guard = Guard(http, run, provider_at=lambda _origin: provider, open_context=open_context)
        return guard_http_client(http_client, guard)

    wrapped: Client = wrap_genai(client, guarded)
    vars(wrapped)["_haltledger_provider"] = provider
    return wrapped


def guard_http_client(original: Any, guard: Guard) -> Any:
    """Copy an httpx client, with the gate in front of each of its transports."""
    kind = GuardedTransport if isinstance(original, guard.http.Client) else AsyncGuardedTransport

    def guarded(transport: Any) -> Any:
        # Wrapping twice must not count twice.
        return kind(transport.inner if isinstance(transport, kind) else transport, guard)

    lender = getattr(original, "_lender", original)
    client_type: type = type(lender)
    twin: Any = object.__new__(_borrowing(client_type))
    vars(twin).update(vars(original), _lender=lender)
    twin._transport = guarded(original._transport)
    twin._mounts = {
        pattern: mount and guarded(mount) for pattern, mount in original._mounts.items()
    }
    return twin


@cache
def _borrowing(kind: type) -> type:
    """An SDK closes its HTTP client once that is collected. That stays the original's right."""
    return type(kind.__name__, (kind,), {"__del__": lambda self: None})


def _package_among(value: object, *packages: str) -> str | None:
    found = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((package for package in found if package in packages), None)
