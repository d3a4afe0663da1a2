"""Turn a Converse stream into the reply that it stands for, and back."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ledger.providers.base import Assembler, Json, StreamState, dig, objects, settings

_STOP_KEYS = ("stopReason", "additionalModelResponseFields")
_PADDING = "p"


def is_client_call(call: object) -> bool:
    return isinstance(call, dict) and call.get("type") != "server_tool_use"


class ConverseEvents(Assembler):
    """Builds a reply from its stream's events."""

    def __init__(self) -> None:
        self._reply: Json = {}
        self._blocks: dict[Any, Json] = {}
        self._inputs: dict[Any, str] = {}

    def has_tool_call(self, event: Json) -> bool:
        return is_client_call(dig(event, "contentBlockStart", "start", "toolUse"))

    def take(self, event: Json) -> StreamState:
        ((name, fields),) = event.items()
        index = fields.get("contentBlockIndex")
        match name:
            case "contentBlockStart":
                if index in self._blocks:  # a client runs a call that had this index before, too
                    self._blocks[moved := object()] = self._blocks.pop(index)
                    self._inputs[moved] = self._inputs.pop(index, "")
                self._blocks[index] = settings(fields.get("start"))
            case "contentBlockDelta":
                self._take_delta(index, fields["delta"])
            case "messageStop" | "metadata":
                self._reply |= {key: value for key, value in fields.items() if key != _PADDING}
                if "stopReason" in self._reply:
                    return StreamState.DONE if "usage" in self._reply else StreamState.CLOSING
            case "error":
                self._reply["error"] = fields
                return StreamState.DONE
        return StreamState.MORE

    def body(self, *, closed: bool) -> Json:
        for index, block in self._blocks.items():
            if "toolUse" in block:
                block["toolUse"].setdefault("input", {})
                with suppress(ValueError):  # empty for a tool without arguments, or cut short
                    block["toolUse"]["input"] = json.loads(self._inputs.get(index, ""))
        content = [block for block in self._blocks.values() if block]
        return {"output": {"message": {"role": "assistant", "content": content}}, **self._reply}

    def _take_delta(self, index: Any, delta: Json) -> None:
        block = self._blocks.setdefault(index, {})
        for kind, part in delta.items():
            match kind:
                case "text":
                    block["text"] = block.get("text", "") + part
                case "toolUse":
                    self._inputs[index] = self._inputs.get(index, "") + part["input"]
                case "toolResult":
                    block[kind].setdefault("content", []).extend(part)
                case "citation":
                    block.setdefault("citations", []).append(part)
                case "reasoningContent" if "redactedContent" in part:
                    _add_bytes(block.setdefault(kind, {}), part, "redactedContent")
                case "reasoningContent":
                    thought = block.setdefault(kind, {}).setdefault("reasoningText", {})
                    thought |= {key: thought.get(key, "") + more for key, more in part.items()}
                case "image" if dig(part, "source", "bytes"):
                    _add_bytes(block[kind].setdefault("source", {}), part["source"], "bytes")
                case _:
                    block[kind] = settings(block.get(kind)) | settings(part)


def events_of(reply: Json, *, is_whole: bool) -> Iterator[tuple[str, Json]]:
    """Each event with its name, but for an error. A reply that was cut stops where it stopped."""
    blocks = objects(dig(reply, "output", "message", "content"))
    if blocks or not reply.get("error"):
        yield "messageStart", {"role": "assistant"}
    for index, block in enumerate(blocks):
        place = {"contentBlockIndex": index}
        for kind, filled_later in (
            ("toolUse", "input"),
            ("toolResult", "content"),
            ("image", "source"),
        ):
            if kind in block:
                start = {key: value for key, value in block[kind].items() if key != filled_later}
                yield "contentBlockStart", place | {"start": {kind: start}}
        for delta in _deltas(block):
            yield "contentBlockDelta", place | {"delta": delta}
        yield "contentBlockStop", place
    if "stopReason" in reply:
        yield "messageStop", {key: reply[key] for key in _STOP_KEYS if key in reply}
    if is_whole and "usage" in reply:
        yield "metadata", {k: v for k, v in reply.items() if k not in ("output", *_STOP_KEYS)}


def _deltas(block: Json) -> Iterator[Json]:
    if "text" in block:
        yield {"text": block["text"]}
    yield from ({"citation": citation} for citation in objects(block.get("citations")))
    thought = settings(block.get("reasoningContent"))
    for key, part in (settings(thought.get("reasoningText")) or thought).items():
        yield {"reasoningContent": {key: part}}
    if "toolUse" in block:
        yield {"toolUse": {"input": json.dumps(block["toolUse"].get("input", {}))}}
    if content := dig(block, "toolResult", "content"):
        yield {"toolResult": content}
    if source := dig(block, "image", "source"):
        yield {"image": {"source": source}}


def _add_bytes(whole: Json, part: Json, key: str) -> None:
    whole[key] = b64encode(b64decode(whole.get(key, "")) + b64decode(part[key])).decode()
