"""Where requests may go, and the environment that sends a program's requests to us."""

import json
import os
import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote

import httpx2
from pydantic import BaseModel, ValidationError

from ledger.errors import LedgerError
from ledger.providers.registry import PROVIDERS

LOOPBACK = "127.0.0.1"
OUTER_VARIABLE = "HALTLEDGER_EXEC"

# Servers differ in what they take for a step up, so every spelling of one is refused.
_MAY_ESCAPE = re.compile(r"/\.\.?(/|;|$)|[\\%]")


class Outer(BaseModel):
    """What a command is told about the `exec` or `replay` that started it."""

    run_id: str | None = None  # None in a replay
    upstreams: dict[str, str] = {}  # by the proxy's address for each


class Upstream(NamedTuple):
    """A provider's real address, and the variable that names it."""

    variable: str
    base: httpx2.URL
    is_recorded: bool = False  # in a replay, which sends nothing there
    priced_as: str | None = None  # the provider whose prices apply there, if the user said

    @property
    def origin(self) -> str:
        """Fit to print: the rest of an address can hold a secret."""
        return f"{self.base.scheme}://{self.base.netloc.decode()}"

    def url_for(self, target: str) -> httpx2.URL | None:
        """The address of a path and query below the base, or None if it could leave the base."""
        path, _, query = target.partition("?")
        if _MAY_ESCAPE.search(unquote(path)):
            return None
        prefix = self.base.raw_path.decode().partition("?")[0].rstrip("/")
        query = "&".join(filter(None, (self.base.query.decode(), query)))
        try:
            return self.base.copy_with(path=prefix + path, query=query.encode() or None)
        except (httpx2.InvalidURL, UnicodeError):
            return None


def read_outer() -> Outer | None:
    """What the `exec` or `replay` that started this process told it, if one did."""
    given = os.environ.get(OUTER_VARIABLE)
    try:
        return Outer.model_validate_json(given) if given else None
    except ValidationError:
        raise LedgerError(f"{OUTER_VARIABLE} is for haltledger to set; unset it") from None


def read_upstreams(behind: Mapping[str, str]) -> dict[str, Upstream]:
    """Each provider's address. One that is a key of `behind` stands for its value."""
    upstreams = {}
    for name, provider in PROVIDERS.items():
        given = os.environ.get(provider.url_variable, "").strip()
        given = behind.get(given, given)
        endpoint = provider.url(LOOPBACK + given if given.startswith(":") else given)
        try:
            base = httpx2.URL(endpoint)
        except httpx2.InvalidURL:
            base = httpx2.URL()
        if base.scheme not in ("http", "https") or not base.host:
            raise LedgerError(
                f"{provider.url_variable} is no HTTP address; "
                f"unset it, or give one such as {provider.usual_url}"
            )
        upstreams[name] = Upstream(provider.url_variable, base)
    return upstreams


def priced_as(provider: str, upstreams: Mapping[str, Upstream]) -> dict[str, Upstream]:
    """Put each gateway under a provider's prices. A provider's usual address keeps its own."""
    gateways = {
        name: upstream._replace(priced_as=provider)
        for name, upstream in upstreams.items()
        if upstream.base.netloc != httpx2.URL(PROVIDERS[name].usual_url).netloc
    }
    if not gateways:
        variables = " or ".join(upstream.variable for upstream in upstreams.values())
        raise LedgerError(f"--provider is for a gateway; set {variables} to its address")
    return {**upstreams, **gateways}


def environment(
    proxy_url: str, upstreams: Mapping[str, Upstream], run_id: str | None
) -> dict[str, str]:
    """Ours, with each provider's variable pointing at the proxy."""
    given, behind = dict(os.environ), {}
    for provider, upstream in upstreams.items():
        given[upstream.variable] = f"{proxy_url}/{provider}"
        behind[given[upstream.variable]] = str(upstream.base)
    given[OUTER_VARIABLE] = json.dumps({"run_id": run_id, "upstreams": behind})
    # An HTTP_PROXY would get the program's keys, and could not reach our loopback.
    for name, twin in ("NO_PROXY", "no_proxy"), ("no_proxy", "NO_PROXY"):
        hosts = os.environ.get(name) or os.environ.get(twin)
        given[name] = hosts if hosts == "*" else ",".join(filter(None, (hosts, LOOPBACK)))
    return given
