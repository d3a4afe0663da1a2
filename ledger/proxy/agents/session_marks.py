"""What a coding agent's requests hold anew in each session, and a replay cannot compare."""

import re
from typing import Any

from ledger.gate.harness_noise import without_noise
from ledger.providers.base import dig, objects, settings
from ledger.proxy.routes import FOLDER_PREFIX

_OUR_FOLDER = re.compile(rf"{FOLDER_PREFIX}\w+/\w+")
_GEMINI_CALL_ID = re.compile(r"[_-]\d{13}[_-]\w+$")  # the time, and a count


def without_session_marks(body: Any) -> Any:
    if not isinstance(body, dict):
        return body
    body = _plain(body)
    if "session_" in str(dig(body, "metadata", "user_id")):  # Claude Code
        del body["metadata"]["user_id"]
    if any(key.startswith("x-codex-") for key in settings(body.get("client_metadata"))):
        body |= {"client_metadata": None, "prompt_cache_key": None}
        for item in objects(body.get("input")):
            item.pop("id", None)
    return body


def _plain(value: Any, key: str = "") -> Any:
    """A copy, without our folder's name or what a harness adds to a tool's call and result."""
    if isinstance(value, str):
        return _OUR_FOLDER.sub(FOLDER_PREFIX, value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if not isinstance(value, dict):
        return value
    value = {name: _plain(item, name) for name, item in value.items()}
    kind, result_key = str(value.get("type")), None
    if key in ("functionCall", "functionResponse"):
        value["id"], result_key = _GEMINI_CALL_ID.sub("", str(value.get("id"))), "response"
    elif kind == "tool_result" or kind.endswith("_call_output"):
        result_key = "content" if kind == "tool_result" else "output"
    if result_key in value:
        found: set[str] = set()
        result = without_noise(value[result_key], found)
        value[result_key] = result if found else value[result_key]
    return value
