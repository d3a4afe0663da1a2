"""Where requests may go, and the environment that sends a program's requests to us."""

import hashlib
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
NO_PROXY_VARIABLES = ("NO_PROXY", "no_proxy")
# LiteLLM, LangChain and older SDKs read these in place of a provider's own variable.
OTHER_VARIABLES = {
    "openai": ("OPENAI_API_BASE",),
    "anthropic": ("ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"),
    "ollama": ("OLLAMA_API_BASE",),
    "gemini": ("GEMINI_API_BASE",),
}
# Some clients expect the version in the base URL, and so leave it out of these paths.
_VERSIONED = {
    "anthropic": ("/v1", re.compile(r"/(messages|models|files|skills)(/|$)")),
    "gemini": ("/v1beta", re.compile(r"/(models|cachedContents)(/|$)")),
}
_KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")

# Servers differ in what they take for a step up, so every spelling of one is refused.
_MAY_ESCAPE = re.compile(r"/\.\.?(/|;|$)|[\\%]")


class Outer(BaseModel):
    """What a command is told about the `exec` or `replay` that started it."""

    run_id: str | None = None  # None in a replay
    upstreams: dict[str, str] = {}  # by the proxy's address for each
    replaced: dict[str, tuple[str, str | None]] = {}  # a variable's value: ours, and the user's
    # For the shims:
    url: str = ""
    folder: str = ""
    is_strict: bool = False
    url_by_key: dict[str, dict[str, str]] = {}  # for each provider; see `Upstream`
    agent_depth: int = 0  # how many agents have started one another

    def users_own(self, variables: Mapping[str, str]) -> dict[str, str]:
        """`variables`, without the changes that were made for the proxy."""
        undone = {
            name: theirs
            for name, (ours, theirs) in self.replaced.items()
            if variables.get(name) == ours
        }
        return {name: value for name, value in {**variables, **undone}.items() if value is not None}


class Upstream(NamedTuple):
    """A provider's real address, and the variable or setting that names it."""

    variable: str
    base: httpx2.URL
    chatgpt_url: str | None = None  # where a request goes that has a ChatGPT login for its key
    tries_websocket: bool = False  # its client does, and takes a refusal as the cue to use HTTP
    halt_status: int = 400  # one that its client does not retry
    key_digests: list[str] | None = None  # of the only keys that may go there
    url_by_key: dict[str, str] | None = None  # by their digests, keys that belong to a gateway

    @property
    def origin(self) -> str:
        """Fit to print: the rest of an address can hold a secret."""
        return f"{self.base.scheme}://{self.base.netloc.decode()}"

    def for_request(self, headers: Mapping[str, str]) -> "Upstream":
        if self.chatgpt_url and "chatgpt-account-id" in headers:
            return self._replace(base=httpx2.URL(self.chatgpt_url))
        for url in filter(None, map((self.url_by_key or {}).get, _key_digests(headers))):
            return self._replace(base=httpx2.URL(url))
        return self

    def takes_key_in(self, headers: Mapping[str, str]) -> bool:
        return self.key_digests is None or _key_digests(headers) <= set(self.key_digests)

    def url_for(self, target: str, provider: str = "") -> httpx2.URL | None:
        """The address of a path and query below the base, or None if it could leave the base."""
        known = PROVIDERS.get(provider)
        path, _, query = target.removeprefix(known.proxy_url_end if known else "").partition("?")
        if _MAY_ESCAPE.search(unquote(path)):
            return None
        prefix = self.base.raw_path.decode().partition("?")[0].rstrip("/")
        version, needs_version = _VERSIONED.get(provider, ("/v1", None))
        if prefix.endswith(version) and path.startswith(f"{version}/"):
            prefix = prefix.removesuffix(version)
        elif needs_version and needs_version.match(path) and not re.search(r"/v1\w*$", prefix):
            prefix += version
        query = "&".join(filter(None, (self.base.query.decode(), query)))
        host = self.base.host
        if known and str(self.base).rstrip("/") == known.usual_url:
            host = known.usual_host(path) or host
        try:
            return self.base.copy_with(host=host, path=prefix + path, query=query.encode() or None)
        except (httpx2.InvalidURL, UnicodeError):
            return None


def key_digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def _key_digests(headers: Mapping[str, str]) -> set[str]:
    keys = (headers.get(name, "").removeprefix("Bearer").strip() for name in _KEY_HEADERS)
    return {key_digest(key) for key in keys if key}


def read_outer() -> Outer | None:
    """What the `exec` or `replay` that started this process told it, if one did."""
    given = os.environ.get(OUTER_VARIABLE)
    try:
        return Outer.model_validate_json(given) if given else None
    except ValidationError:
        raise LedgerError(f"{OUTER_VARIABLE} is for haltledger to set; unset it") from None


def named_address(provider: str, variables: Mapping[str, str]) -> tuple[str, str]:
    """The first of a provider's variables that is set, and its value; or else its own, and ""."""
    names = (PROVIDERS[provider].url_variable, *OTHER_VARIABLES.get(provider, ()))
    pairs = [(name, variables.get(name, "").strip()) for name in names]
    return next((pair for pair in pairs if pair[1]), pairs[0])


def upstream_at(provider: str, address: object, source: str) -> Upstream:
    """The upstream at an address that the setting `source` gave. An empty one is the usual one."""
    given = str(address).strip()
    try:
        base = httpx2.URL(PROVIDERS[provider].url(LOOPBACK + given if given[:1] == ":" else given))
    except httpx2.InvalidURL:
        base = httpx2.URL()
    if base.scheme not in ("http", "https") or not base.host:
        raise LedgerError(
            f"{source} is no HTTP address; "
            f"unset it, or give one such as {PROVIDERS[provider].usual_url}"
        )
    return Upstream(source, base)


def read_upstreams(
    behind: Mapping[str, str], variables: Mapping[str, str] = os.environ
) -> dict[str, Upstream]:
    """Each provider's address. One that is a key of `behind` stands for its value."""
    upstreams = {}
    for provider in PROVIDERS:
        variable, address = named_address(provider, variables)
        upstreams[provider] = upstream_at(provider, behind.get(address, address), variable)
    return upstreams


def gateway_origins(upstreams: Mapping[str, Upstream]) -> set[str]:
    """Where `--provider` says whose prices apply. A provider's usual address keeps its own."""
    usual = {httpx2.URL(provider.usual_url).netloc for provider in PROVIDERS.values()}
    return {each.origin for each in upstreams.values() if each.base.netloc not in usual}


def environment(
    proxy_url: str,
    upstreams: Mapping[str, Upstream],
    run_id: str | None,
    variables: Mapping[str, str] = os.environ,
) -> dict[str, str]:
    """`variables`, with each provider's own pointing at the proxy."""
    given, outer = dict(variables), Outer(run_id=run_id, url=proxy_url)
    for provider, upstream in upstreams.items():
        variable = PROVIDERS[provider].url_variable
        url = f"{proxy_url}/{provider}{PROVIDERS[provider].proxy_url_end}"
        outer.replaced[variable], outer.upstreams[url] = (
            (url, given.get(variable)),
            str(upstream.base),
        )
        given[variable] = url
    given[OUTER_VARIABLE] = outer.model_dump_json()
    return given | no_proxy_for_us(variables)


def no_proxy_for_us(variables: Mapping[str, str]) -> dict[str, str]:
    """An HTTP_PROXY would get the program's keys, and could not reach our loopback."""
    lists = {}
    for name, twin in NO_PROXY_VARIABLES, NO_PROXY_VARIABLES[::-1]:
        hosts = str(variables.get(name) or variables.get(twin) or "")
        lists[name] = hosts if hosts == "*" else ",".join(filter(None, (hosts, LOOPBACK)))
    return lists
