"""One try at sending one message.

A failure is told in our own words: a library's can quote the address, and a reply anything.
"""

import asyncio
import json
import os
import time
from typing import NamedTuple

import aiohttp

from ledger.webhooks.alert import Alert
from ledger.webhooks.endpoint import Endpoint
from ledger.webhooks.slack import slack_body

TIMEOUT_SECONDS = 15
_BUSY_STATUSES = (429, 502, 503, 504)


class Failure(NamedTuple):
    cause: str
    is_busy: bool = False  # the endpoint is away or overloaded, whatever the message
    retry_after_seconds: int = 0


def new_session() -> aiohttp.ClientSession:
    """It takes a proxy from the environment, and keeps no cookies."""
    return aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar(), trust_env=True)


async def send(session: aiohttp.ClientSession, endpoint: Endpoint, alert: Alert) -> Failure | None:
    """Only a 2xx status is a delivery. The reply's body is not read."""
    is_slack = endpoint.settings.format == "slack"
    body = json.dumps(slack_body(alert) if is_slack else alert.as_json()).encode()
    headers = endpoint.headers(alert.id, int(time.time()), body)
    try:
        async with (
            asyncio.timeout(TIMEOUT_SECONDS),
            session.post(endpoint.url, data=body, headers=headers, allow_redirects=False) as reply,
        ):
            return _refusal(reply)
    except TimeoutError:
        return Failure(f"no answer came within {TIMEOUT_SECONDS} s", is_busy=True)
    except (aiohttp.ClientError, OSError, ValueError) as error:
        return Failure(_cause(error), is_busy=True)


def send_now(endpoint: Endpoint, alert: Alert) -> Failure | None:
    """For a caller with no event loop."""

    async def send_once() -> Failure | None:
        async with new_session() as session:
            return await send(session, endpoint, alert)

    return asyncio.run(send_once())


def _refusal(reply: aiohttp.ClientResponse) -> Failure | None:
    if 200 <= reply.status < 300:
        return None
    if 300 <= reply.status < 400:
        return Failure(f"it answered {reply.status}, and a redirect is never followed")
    wait = reply.headers.get("retry-after", "")
    seconds = int(wait[:9]) if wait.isdecimal() else 0
    return Failure(f"it answered {reply.status}", reply.status in _BUSY_STATUSES, seconds)


def _cause(error: Exception) -> str:
    match error:
        case aiohttp.ClientSSLError():
            return "TLS failed; check its certificate, and that it speaks https"
        case aiohttp.ClientConnectorDNSError():
            return "its host name was not found"
        case aiohttp.ClientConnectorError(errno=int(number)):
            return f"cannot connect: {os.strerror(number)}"
    return f"the request failed with {type(error).__name__}"
