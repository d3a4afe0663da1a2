"""Copy a boto3 `bedrock-runtime` client so that its requests go through the gate.

botocore has its own HTTP types. Each attempt is put into httpx's for the gate's transport, and is
then signed and sent by the client's own signer and connections.
"""

import copy
import io
import json
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from types import SimpleNamespace
from typing import Any

import httpx2
import urllib3
from botocore import exceptions
from botocore.awsrequest import AWSResponse
from botocore.client import BaseClient
from botocore.endpoint import Endpoint

from ledger.context import LedgerContext
from ledger.errors import Halted, LedgerError
from ledger.gate.run import Run
from ledger.http.bodies import parse_body
from ledger.http.guard import Guard
from ledger.http.retries import RETRIES_EXTENSION, Retries, backoff_ms
from ledger.http.transport import GuardedTransport

_SERVICE = "bedrock-runtime"
_USUAL_ATTEMPTS = {"legacy": 5, "standard": 3, "adaptive": 3}  # by retry mode
_RETRIED_STATUSES = (429, 500, 502, 503, 504)
_OUR_HEADERS = ("x-should-retry", "retry-after-ms")


class CertificateError(exceptions.SSLError):  # type: ignore[misc]
    """The server was not trusted, so nothing was sent."""


# httpx's messages, with the errors that a boto3 program expects.
_HTTP = SimpleNamespace(
    **vars(httpx2)
    | vars(exceptions)
    | {
        "ConnectError": exceptions.EndpointConnectionError,
        "ConnectTimeout": exceptions.ConnectTimeoutError,
        "UnsupportedProtocol": CertificateError,
        "ProxyError": exceptions.ProxyConnectionError,
        "ReadTimeout": lambda why: exceptions.ReadTimeoutError(endpoint_url=why),
        "ProtocolError": urllib3.exceptions.ProtocolError,
        "RemoteProtocolError": urllib3.exceptions.ProtocolError,
    }
)


def wrap_boto(
    client: Any, open_context: Callable[[], LedgerContext], run: Run | None, provider: str | None
) -> Any:
    """Copy a boto3 client, bound to `run` or else to the run that its caller is in."""
    if not isinstance(client, BaseClient) or client.meta.service_model.service_name != _SERVICE:
        raise TypeError(
            f'cannot wrap a {type(client).__name__}; give boto3.client("{_SERVICE}"), '
            "or guard the calls with run.model_call"
        )
    endpoint = client._endpoint
    if isinstance(endpoint, _GuardedEndpoint):  # wrapping twice must not count twice
        endpoint, provider = endpoint.original, provider or endpoint.guard.provider_at("")
    guard = Guard(_HTTP, run, provider_at=lambda _origin: provider, open_context=open_context)
    settings = client.meta.config.retries
    attempts = settings.get("total_max_attempts") or _USUAL_ATTEMPTS[settings["mode"]]
    wrapped = object.__new__(type(client))
    vars(wrapped).update(vars(client), _endpoint=_GuardedEndpoint(endpoint, guard, attempts - 1))
    return wrapped


class _GuardedEndpoint:
    """Stands in for the part of a client that sends a call's attempts."""

    def __init__(self, original: Endpoint, guard: Guard, max_retries: int) -> None:
        self.original, self.guard, self.max_retries = original, guard, max_retries

    def make_request(self, operation: Any, request_dict: dict[str, Any]) -> Any:
        call, endpoint = _Call(self, operation, request_dict), copy.copy(self.original)
        endpoint.http_session, endpoint._needs_retry = call, call.wait_to_retry
        return endpoint.make_request(operation, request_dict)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


class _Call:
    """One call of the client. botocore hands it each attempt, and asks it about each retry."""

    def __init__(self, through: _GuardedEndpoint, operation: Any, request_dict: Any) -> None:
        self._endpoint, self._guard = through.original, through.guard
        self._operation, self._request_dict = operation, request_dict
        self._max_retries, self._retries = through.max_retries, 0
        self._scheduled_waits_ms: list[int] = []

    def send(self, prepared: Any) -> AWSResponse:
        """Put one attempt through the gate."""
        body = prepared.body.read() if hasattr(prepared.body, "read") else prepared.body
        request = httpx2.Request(
            prepared.method, prepared.url, headers=list(prepared.headers.items()), content=body
        )
        request.headers.setdefault("content-type", "application/json")  # as Bedrock assumes
        request.extensions[RETRIES_EXTENSION] = Retries(
            self._retries,
            self._max_retries,
            backoff_ms(self._retries),
            on_retry=self._scheduled_waits_ms.append,
        )
        prepared.body = request.read()
        upstream = SimpleNamespace(handle_request=partial(self._send_upstream, prepared))
        response = GuardedTransport(upstream, self._guard).handle_request(request)
        headers = {k: v for k, v in response.headers.items() if k not in _OUR_HEADERS}
        if response.is_success and self._operation.has_event_stream_output:
            raw: Any = SimpleNamespace(stream=response.iter_bytes, close=response.close)
        else:
            content = response.read()
            headers["content-length"] = str(len(content))
            raw = urllib3.HTTPResponse(io.BytesIO(content), preload_content=False)
        return AWSResponse(prepared.url, response.status_code, headers, raw)

    def wait_to_retry(
        self, attempts: int, operation: Any, request_dict: Any, response: Any, error: Any
    ) -> bool:
        """Whether to try again. A retry that the rules scheduled waits as long as they said."""
        if isinstance(error, Halted | LedgerError):
            return False
        wanted = []
        if self._guard.playback() is None:
            answers = self._endpoint._event_emitter.emit(
                f"needs-retry.{_SERVICE}.{operation.name}",
                response=response,
                endpoint=self._endpoint,
                operation=operation,
                attempts=attempts,
                caught_exception=error,
                request_dict=request_dict,
            )
            wanted = [wait for _, wait in answers if wait is not None][:1]
            if not wanted or wanted[0] is False:
                return False
        elif not self._scheduled_waits_ms:
            return False
        time.sleep(
            self._scheduled_waits_ms.pop() / 1_000 if self._scheduled_waits_ms else wanted[0]
        )
        self._retries = attempts
        return True

    def _send_upstream(self, prepared: Any, request: httpx2.Request) -> httpx2.Response:
        if (content := request.read()) != prepared.body:
            changed = self._request_dict | {"body": content}
            signed = self._endpoint.create_request(changed, self._operation)
            signed.headers = type(signed.headers)({**prepared.headers, **signed.headers})
            prepared = signed
        # Any other body is read at once, so that botocore names and retries a failure in it.
        prepared.stream_output = self._operation.has_event_stream_output
        try:
            answer = self._endpoint.http_session.send(prepared)
        except exceptions.SSLError as error:
            if isinstance(error.kwargs["error"].args[0], ssl.SSLCertVerificationError):
                error.__class__ = CertificateError
            raise
        status = answer.status_code
        headers = httpx2.Headers(dict(answer.headers), encoding="latin-1")
        if status < 300 and prepared.stream_output:
            return httpx2.Response(status, headers=headers, stream=_Events(answer.raw))
        if status < 300:
            return httpx2.Response(status, headers=headers, content=answer.content)
        if status not in _RETRIED_STATUSES:
            headers["x-should-retry"] = "false"
        return httpx2.Response(status, headers=headers, content=_named_error(answer))


class _Events(httpx2.SyncByteStream):
    def __init__(self, raw: urllib3.HTTPResponse) -> None:
        self._raw = raw

    def __iter__(self) -> Iterator[bytes]:
        with closing(self):
            yield from self._raw.stream(decode_content=False)

    def close(self) -> None:
        self._raw.close()
        self._raw.release_conn()


def _named_error(answer: AWSResponse) -> bytes:
    """An error's body with its name in it. The log keeps no headers, and a replay needs it."""
    content: bytes = answer.content
    name, said = answer.headers.get("x-amzn-errortype"), parse_body(content)
    if not name or not isinstance(said, dict):
        return content
    return json.dumps(said | {"__type": name.partition(":")[0]}).encode()
