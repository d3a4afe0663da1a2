"""Read the body of a request or a reply, and make it fit to be kept in the log."""

import json
from typing import Any

from ledger.log.parsed_item import ParsedList, gather_once
from ledger.providers.base import Json

# The provider signs in to a remote tool with these.
_CREDENTIAL_KEYS = (
    *("authorization", "authorization_token", "domain_secrets", "headers"),
    *("apiAuth", "api_auth", "apiKey", "api_key", "authConfig", "auth_config"),
)
# Where a body declares tools, and where a tool has settings. A function's schema is not among them.
_TOOL_HOLDERS = (
    *("container", "environment", "input", "mcp_servers", "network_policy", "tools"),
    *("request", "mcpServers", "streamableHttpTransport", "streamable_http_transport"),
    *("retrieval", "externalApi", "external_api", "googleMaps", "google_maps"),
    *("exaAiSearch", "exa_ai_search", "parallelAiSearch", "parallel_ai_search"),
)
_KEYS_OF_NOTE = frozenset(_CREDENTIAL_KEYS + _TOOL_HOLDERS)


def parse_body(content: bytes) -> Any:
    """A body as JSON, or as text if it is not JSON."""
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return content.decode(errors="replace")


def without_credentials(body: Json) -> Json:
    """The body, less the secrets with which a provider signs in to remote tools."""
    # The deepest is input[i].tools[j].environment.network_policy.
    result: Json = _cleaned(body, 7)
    return result


def _cleaned(value: Any, depth: int) -> Any:
    if type(value) is ParsedList and not gather_once(_keys_of_note, value):
        return value
    if isinstance(value, list) and depth:
        return [_cleaned(item, depth - 1) for item in value]
    if not isinstance(value, dict) or not depth or _KEYS_OF_NOTE.isdisjoint(value):
        return value
    inner = {key: _cleaned(value[key], depth - 1) for key in _TOOL_HOLDERS if key in value}
    inner |= {key: "[removed]" for key in _CREDENTIAL_KEYS if value.get(key)}
    return value | inner if inner else value


def _keys_of_note(item: Json) -> list[str]:
    return [key for key in item if key in _KEYS_OF_NOTE]
