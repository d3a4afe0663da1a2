"""The loopback server. It turns a program's request into one of ours, and relays the response.

`send` does the rest: through the gate to a provider, or from a recording.
"""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx2
from aiohttp import web

from ledger.errors import Halted
from ledger.http.json_array import as_last_element
from ledger.providers.registry import PROVIDERS, format_for
from ledger.proxy.aws import Aws
from ledger.proxy.errors import Refusal, refusal_for
from ledger.proxy.listener import Listener
from ledger.proxy.routes import provider_of
from ledger.proxy.upstreams import Upstream

MAX_BODY_BYTES = 64 * 2**20

Send = Callable[[httpx2.Request], Awaitable[httpx2.Response]]
Warn = Callable[[str], None]

# These describe one connection, or an encoding that is undone on the way.
_NOT_PASSED = {
    *("connection", "keep-alive", "proxy-connection", "proxy-authenticate", "proxy-authorization"),
    *("te", "trailer", "transfer-encoding", "upgrade", "expect", "host", "alt-svc"),
    *("content-length", "content-encoding", "accept-encoding"),
}
_DECODED = ("identity", "gzip", "deflate", "br", "zstd")  # by the server, as it reads
_LONGEST_HEADER_BYTES = 2**16
_READ_AHEAD_BYTES = 2**20  # with less, reading a long conversation pauses again and again


class Proxy:
    """Serves each provider below a secret path on the loopback interface."""

    def __init__(
        self,
        upstreams: Mapping[str, Upstream],
        send: Send,
        warn: Warn,
        listener: Listener,
        *,
        is_recorded: bool = False,  # in a replay, which sends nothing to an upstream
    ) -> None:
        self._upstreams, self._send, self._warn = upstreams, send, warn
        self._listener, self._is_recorded = listener, is_recorded
        self._aws = Aws(warn)
        self._handlers: set[asyncio.Task[Any]] = set()

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[str]:
        """Yield the address. On leaving, every call in flight has been cut off and recorded."""
        # aiohttp answers malformed HTTP itself. Its traceback would land in the program's output.
        silent = logging.Logger("haltledger.proxy", logging.ERROR)
        silent.addFilter(self._note_malformed)
        server = web.Server(
            self._handle,
            handler_cancellation=True,
            access_log=None,
            logger=silent,
            max_field_size=_LONGEST_HEADER_BYTES,
            read_bufsize=_READ_AHEAD_BYTES,
        )
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.SockSite(runner, self._listener.socket).start()
            yield self._listener.url
        finally:
            await runner.cleanup()
            for handler in self._handlers:
                handler.cancel()
            await asyncio.gather(*self._handlers, return_exceptions=True)

    def _note_malformed(self, record: logging.LogRecord) -> bool:
        if record.exc_info and "PRI" in str(record.exc_info[1]):  # how HTTP/2 begins
            self._warn(
                "a client spoke HTTP/2, which the proxy does not; "
                "give Amazon's JavaScript SDK `requestHandler: new NodeHttpHandler()`"
            )
        return False

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if (handler := asyncio.current_task()) is not None:
            self._handlers.add(handler)
            handler.add_done_callback(self._handlers.discard)
        secret, _, rest = request.raw_path.removeprefix("/").partition("/")
        route, _, target = rest.partition("/")
        is_ours = secret.isascii() and secrets.compare_digest(secret, self._listener.secret)
        if not is_ours or route not in self._upstreams:
            return web.Response(status=404, text="haltledger: keep the path of the base URL\n")
        provider, upstream = provider_of(route), self._upstreams[route].for_request(request.headers)
        try:
            if provider == "bedrock" and not self._is_recorded:
                authorization = request.headers.get("authorization", "")
                upstream = await self._aws.locate(upstream, authorization, f"/{target}")
            outgoing = await _outgoing(request, provider, upstream, target)
            if not self._is_recorded:
                await self._aws.sign(outgoing)
            response = await self._send(outgoing)
            try:
                return await self._relay(request, response, provider, upstream)
            finally:
                await response.aclose()
        except Exception as error:
            refusal = self._refusal(error, upstream)
        return web.Response(
            status=refusal.status,
            body=refusal.body(PROVIDERS[provider]),
            content_type="application/json",
            headers={} if refusal.may_retry else {"x-should-retry": "false"},
        )

    async def _relay(
        self, request: web.BaseRequest, response: httpx2.Response, provider: str, upstream: Upstream
    ) -> web.StreamResponse:
        if response.has_redirect_location:
            # If the program followed it, its request would bypass the gate.
            message = (
                f"the provider at {upstream.origin} answered with a redirect, which is not "
                f"followed; set {upstream.variable} to the final address"
            )
            raise Refusal(502, "upstream_redirect", message)
        status, headers = response.status_code, _passed(response.headers.multi_items())
        if isinstance(response.stream, httpx2.ByteStream):
            whole = web.Response(status=status, headers=headers, body=await response.aread())
            with suppress(ConnectionError):  # sent now, and not after the request has been freed
                await whole.prepare(request)
                await whole.write_eof()
            return whole
        relayed = web.StreamResponse(status=status, headers=headers)
        with suppress(ConnectionError):  # the program has hung up
            await relayed.prepare(request)
            last_byte = b""  # that is no white space
            try:
                async for chunk in response.aiter_bytes():
                    await relayed.write(chunk)
                    last_byte = chunk.rstrip()[-1:] or last_byte
            except ConnectionError:
                raise
            except Exception as error:
                body = self._refusal(error, upstream).body(PROVIDERS[provider])
                last = PROVIDERS[provider].error_event(body, relayed.content_type)
                wire = format_for(request.path)
                if wire and wire.framing_of(relayed.content_type) == "array":
                    last = as_last_element(body, last_byte)
                if last is not None and not isinstance(error, httpx2.RequestError):
                    await relayed.write(last)
                elif request.transport is not None:
                    request.transport.close()  # a body that was cut must not look whole
        return relayed

    def _refusal(self, error: Exception, upstream: Upstream) -> Refusal:
        refusal = refusal_for(error, upstream, is_recorded=self._is_recorded)
        is_expected = refusal.code == "no_websockets" and upstream.tries_websocket
        if not (is_expected or isinstance(error, Halted)):  # the line at the end tells of a halt
            self._warn(str(refusal))
        return refusal


async def _outgoing(
    request: web.BaseRequest, provider: str, upstream: Upstream, target: str
) -> httpx2.Request:
    url = upstream.url_for(f"/{target}", provider)
    if url is None:
        message = f"a request's path could leave {upstream.variable}; send it without . or .. parts"
        raise Refusal(400, "bad_path", message)
    if not upstream.takes_key_in(request.headers):
        message = (
            f"a request's key is not from the file of {upstream.variable}, so we cannot tell "
            "which host it is for; export that variable with the address that you mean"
        )
        raise Refusal(400, "unknown_upstream", message)
    if "websocket" in request.headers.get("upgrade", "").lower():
        message = "a WebSocket is refused, because nothing on it could be counted; use HTTP"
        raise Refusal(426, "no_websockets", message)
    named = ((key.decode("latin-1"), value.decode("latin-1")) for key, value in request.raw_headers)
    headers = httpx2.Headers(_passed(named), encoding="latin-1")
    # Some servers read JSON under any type, as curl sends it. So must the gate.
    if "json" not in headers.get("content-type", "") and format_for(url.path):
        headers["content-type"] = "application/json"
    return httpx2.Request(request.method, url, headers=headers, content=await _body(request))


async def _body(request: web.BaseRequest) -> bytes:
    unreadable = Refusal(415, "bad_encoding", "cannot decode a request; send it plain or as gzip")
    if request.headers.get("content-encoding", "identity").lower() not in _DECODED:
        raise unreadable
    message = f"a request's body is over {MAX_BODY_BYTES // 2**20} MiB; send less at once"
    too_large, chunks, size_bytes = Refusal(413, "request_too_large", message), [], 0
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    try:
        async for chunk in request.content.iter_any():
            chunks.append(chunk)
            size_bytes += len(chunk)
            if size_bytes > MAX_BODY_BYTES:
                raise too_large
    except web.RequestPayloadError:
        raise unreadable from None
    return b"".join(chunks)


def _passed(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    pairs = list(headers)
    listed = ",".join(value for name, value in pairs if name.lower() == "connection")
    dropped = _NOT_PASSED | {name.strip().lower() for name in listed.split(",")}
    return [(name, value) for name, value in pairs if name.lower() not in dropped]
