"""Build a Gemini reply from its stream's chunks, and take one apart again for a replay."""

import re
from collections.abc import Iterator
from typing import Any

from ledger.providers.base import Assembler, Json, StreamState, dig, objects, settings

_PATH_STEP = re.compile(r"""\.([^.\[]+)|\[([0-9]+)\]|\[["'](.*?)["']\]""")
_VALUE_KEYS = ("stringValue", "numberValue", "boolValue")
_NOT_IN_HEAD = ("candidates", "usageMetadata")
# Google's SDK sends each chunk back as a turn of its own, so a replay must cut them as they were.
_LAYOUT_KEY = "chunkLayout"

_Span = list[int | None]  # which of the whole parts a chunk added to, and how many characters


def has_counts(usage: Any) -> bool:
    """Vertex sends a `usageMetadata` with no counts in all chunks but the last."""
    return any(key.endswith("TokenCount") for key in settings(usage))


class Chunks(Assembler):
    """A stream has no last event. It is whole once each candidate has said why it finished."""

    def __init__(self, choices: int, envelope: str | None) -> None:
        self._choices, self._envelope = choices, envelope
        self._outer: Json = {}
        self._reply: Json = {}
        self._candidates: dict[int, Json] = {}
        self._layout: list[list[Any]] = []  # for each chunk, its candidates' indexes and spans
        self._usage: Json | None = None
        self._is_usage_final = False
        self._open_calls: dict[int, Json] = {}  # by candidate, while their arguments come in

    def has_tool_call(self, event: Json) -> bool:
        return any(
            "functionCall" in part
            for candidate in objects(self._chunk(event).get("candidates"))
            for part in objects(dig(candidate, "content", "parts"))
        )

    def take(self, event: Json) -> StreamState:
        chunk = self._chunk(event)
        if error := event.get("error") or chunk.get("error"):
            self._outer["error"] = error
            return StreamState.DONE
        if chunk is not event:
            self._outer |= event
        self._reply |= {k: v for k, v in chunk.items() if k not in _NOT_IN_HEAD}
        self._layout.append(list(map(self._take_candidate, objects(chunk.get("candidates")))))
        finished = sum(bool(each.get("finishReason")) for each in self._candidates.values())
        is_over = finished >= self._choices or dig(self._reply, "promptFeedback", "blockReason")
        if has_counts(usage := chunk.get("usageMetadata")):
            # Each replaces the one before: counts can even fall, after a tool of Google's own.
            self._usage, self._is_usage_final = usage, bool(is_over)
        return StreamState.CLOSING if is_over else StreamState.MORE

    def early_usage(self) -> Json | None:
        return self._usage

    def body(self, *, closed: bool) -> Json:
        reply = self._reply | {_LAYOUT_KEY: self._layout}
        if self._candidates:
            reply["candidates"] = [self._candidates[index] for index in sorted(self._candidates)]
        if self._is_usage_final:
            reply["usageMetadata"] = self._usage
        return self._outer | ({self._envelope: reply} if self._envelope else reply)

    def _chunk(self, event: Json) -> Json:
        return settings(event.get(self._envelope)) if self._envelope else event

    def _take_candidate(self, piece: Json) -> list[Any]:
        index = piece.get("index") or 0
        candidate = self._candidates.setdefault(index, {})
        for key, value in piece.items():
            if key != "content":
                candidate[key] = _merged(candidate.get(key), value)
        spans: list[_Span] | None = None
        if "content" in piece:
            spans = []
            parts = candidate.setdefault("content", {"role": "model", "parts": []})["parts"]
            for part in objects(dig(piece, "content", "parts")):
                spans += self._take_part(index, part, parts)
        return [index, spans]

    def _take_part(self, index: int, part: Json, parts: list[Json]) -> list[_Span]:
        known = len(parts)
        if part == {"text": ""}:
            return [[None, None]]
        if "functionCall" in part:
            self._take_call(index, part, parts)
            return [[known, None]] if len(parts) > known else []
        if parts and _goes_on(parts[-1], part):
            parts[-1] = part | {"text": parts[-1]["text"] + part["text"]}
        else:
            parts.append(part)
        return [[len(parts) - 1, len(part["text"]) if "text" in part else None]]

    def _take_call(self, index: int, part: Json, parts: list[Json]) -> None:
        """Vertex can stream a call's arguments, each piece with the path that it belongs at."""
        piece = part["functionCall"]
        call = None if piece.get("name") else self._open_calls.get(index)
        if call is None:
            call = {k: v for k, v in piece.items() if k not in ("partialArgs", "willContinue")}
            parts.append(part | {"functionCall": call})
        for argument in objects(piece.get("partialArgs")):
            _add_argument(call.setdefault("args", {}), argument)
        self._open_calls[index] = call


def chunks_of(reply: Json) -> Iterator[Json]:
    """The reply in the chunks that it came in. One that was not streamed is one chunk."""
    whole = {key: value for key, value in reply.items() if key not in ("error", _LAYOUT_KEY)}
    if (layout := reply.get(_LAYOUT_KEY)) is None:
        yield from [whole] if whole else []
        return
    head = {key: value for key, value in whole.items() if key not in _NOT_IN_HEAD}
    chunks = [dict(head) for _ in layout]
    indexes = sorted({index for pieces in layout for index, _ in pieces})
    for index, candidate in zip(indexes, objects(whole.get("candidates")), strict=True):
        parts = [dict(part) for part in objects(dig(candidate, "content", "parts"))]
        ending = {key: value for key, value in candidate.items() if key != "content"}
        # Backwards, since the last piece of a candidate or a text has all that describes it.
        for chunk, pieces in reversed(list(zip(chunks, layout, strict=True))):
            for spans in (spans for of, spans in pieces if of == index):
                piece, ending = ending, {"index": index}
                if spans is not None:
                    taken = [_take_end(parts, *span) for span in reversed(spans)][::-1]
                    piece["content"] = {"role": "model"} | ({"parts": taken} if taken else {})
                chunk.setdefault("candidates", []).append(piece)
    if chunks and "usageMetadata" in whole:
        chunks[-1]["usageMetadata"] = whole["usageMetadata"]
    yield from chunks


def _take_end(parts: list[Json], place: int | None, chars: int | None) -> Json:
    if place is None:
        return {"text": ""}
    part = parts[place]
    if chars is None:
        return part
    cut = len(part["text"]) - chars
    parts[place] = {"text": part["text"][:cut]} | {k: part[k] for k in ("thought",) if k in part}
    return part | {"text": part["text"][cut:]}


def _goes_on(earlier: Json, part: Json) -> bool:
    """Whether both are one text. A signature ends the text that it comes with."""
    is_text = "text" in part and "text" in earlier and earlier.keys() <= {"text", "thought"}
    return is_text and earlier.get("thought") == part.get("thought")


def _merged(earlier: Any, later: Any) -> Any:
    """A later chunk may add to the searches and sources of an earlier one, or repeat them."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: _merged(earlier.get(key), value) for key, value in later.items()}
    if isinstance(earlier, list) and isinstance(later, list):
        return [*earlier, *(item for item in later if item not in earlier)]
    return earlier if later is None else later


def _add_argument(arguments: Json, piece: Json) -> None:
    steps = [
        int(n) if n else key or quoted for key, n, quoted in _PATH_STEP.findall(piece["jsonPath"])
    ]
    value = next((piece[key] for key in _VALUE_KEYS if key in piece), None)
    if value is None and "nullValue" not in piece:
        return  # it only says that a string has ended
    holder: Any = arguments
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        if isinstance(holder, list) and step == len(holder):
            holder.append(None)
        known = holder[step] if isinstance(holder, list) else holder.get(step)
        if following is None:
            holder[step] = f"{known}{value}" if isinstance(known, str) else value
        elif known is None:
            holder[step] = [] if isinstance(following, int) else {}
        holder = holder[step]
