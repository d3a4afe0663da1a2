"""Refuse the requests that another web site can make a browser send."""

import re
from collections.abc import Collection

from aiohttp import web

from cli.console.visit import Problem

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


def host_name(authority: str) -> str:
    """The name in HOST or HOST:PORT. It is empty if the text is neither."""
    match = re.fullmatch(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?", authority.lower())
    return (match[1] or match[2]) if match else ""


def check_host(request: web.Request, allowed: Collection[str]) -> None:
    """Another site's name can be made to point here, and its script could then read the pages."""
    own_address = request.get_extra_info("sockname", ())[:1]
    name = host_name(request.headers.get("Host", ""))
    if not name or name not in (*_LOOPBACK_NAMES, *own_address, *allowed):
        raise Problem(
            400, "the console does not answer to this host name; give it to serve as --allow-host"
        )


def check_same_site(request: web.Request, allowed: Collection[str]) -> None:
    """Browsers say where a request began. A client that does not is no browser."""
    if (site := request.headers.get("Sec-Fetch-Site")) not in (None, "same-origin", "none"):
        raise _from_elsewhere()
    if site is None and (origin := request.headers.get("Origin")) is not None:
        authority = origin.partition("://")[2]
        # A proxy may have rewritten Host, and then the origin is a name that was allowed.
        if authority != request.headers.get("Host") and authority not in allowed:
            raise _from_elsewhere()


def _from_elsewhere() -> Problem:
    return Problem(
        403, "this came from another site, so nothing was changed; use the console's page"
    )
