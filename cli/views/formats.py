"""How amounts, times and recorded values are written. Unknown is never written as zero."""

import json
from datetime import datetime
from typing import Any

from typing_extensions import ReadOnly, TypedDict

from cli.time_options import format_time
from ledger.queries.rows import ShownContent, Spend, known_micros
from projections.durations import format_duration
from projections.halts import Unit, format_amount
from projections.money import format_dollars

STATUS_COLOURS = {"halted": "yellow", "failed": "red", "interrupted": "red", "running": "cyan"}
_ABSENT = {
    "missing": "(content not kept)",
    "unreadable": "(content unreadable)",
    "withheld": "(content hidden from your role)",
}
_FAULTS = {"altered": "altered since it was recorded", "removed": "removed, with no erasure"}
_LONGEST_CHARS = 2_000
_FORM_MARKS = {"redacted": "(redacted) ", "cut": "(cut) "}
FLOOR_NOTE = ">= marks a floor: it leaves out calls with no known price or usage."
MEASURE_NAMES = {
    "steps": "steps",
    "active_ms": "active time",
    "elapsed_ms": "elapsed time",
    "cost_micros": "cost",
    "input_tokens": "input tokens",
    "output_tokens": "output tokens",
}


class Named(TypedDict):
    """Any result that names a run."""

    id: ReadOnly[str]
    name: ReadOnly[str | None]


class Ended(TypedDict):
    """Any result that says how a run stands."""

    status: ReadOnly[str]
    reason: ReadOnly[str | None]


class Tokens(TypedDict):
    """Any result that counts tokens. It may have `cached_input_tokens` too."""

    input_tokens: ReadOnly[int | None]
    output_tokens: ReadOnly[int | None]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def cut(text: str, most_chars: int) -> str:
    return text if len(text) <= most_chars else text[:most_chars] + "..."


def dollars(micros: int | None) -> str:
    return "unpriced" if micros is None else format_dollars(micros)


def dollars_cell(micros: int | None) -> str:
    """Dollars for a table, with all six decimals, so that a column lines up at the point."""
    whole, point, decimals = dollars(micros).partition(".")
    return whole + point + decimals.ljust(6 * len(point), "0")


def amount(number: int | None, unit: Unit | None) -> str:
    return "unknown" if number is None else format_amount(number, unit)


def amount_cell(number: int | None, unit: Unit | None) -> str:
    return dollars_cell(number) if unit == "micros" and number is not None else amount(number, unit)


def run_name(run: Named) -> str:
    return f"{run['id']} ({run['name'] or 'unreadable'})"


def outcome(run: Ended) -> str:
    return f"{run['status']} ({run['reason']})" if run["reason"] else run["status"]


def moment(at: datetime) -> str:
    return format_time(at)


def span(length_ms: int) -> str:
    """A length of time: exact under a minute, and to the two largest units above."""
    minutes, seconds = divmod(length_ms // 1_000, 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24}d{hours % 24:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else format_duration(length_ms)


def level(number: int | None, unit: Unit | None) -> str:
    """What a limit has counted. A long time is rounded, as in `span`."""
    is_long = number and unit in ("ms", "wait_ms") and number > 60_000
    return span(number or 0) if is_long else amount(number, unit)


def tokens(item: Tokens) -> str:
    cached = item.get("cached_input_tokens")
    of_which = f" ({cached:,} cached)" if cached else ""
    return f"{item['input_tokens']:,} in{of_which}, {item['output_tokens']:,} out"


def recorded(content: ShownContent, *, chat: bool = False) -> str:
    """A recorded value on one line. With `chat`, a message or reply is cut down to what it says."""
    if "fault" in content:
        return f"{_ABSENT['unreadable']} {_FAULTS[content['fault']]}"
    if content["form"] in _ABSENT:
        return _ABSENT[content["form"]]
    text = _gist(content["value"]) if chat else _plain(content["value"])
    if "checked" in content:
        return f"({content['form']}, cannot be checked) {text}"
    return _FORM_MARKS.get(content["form"], "") + text


def at_length(content: ShownContent) -> str:
    """A recorded value that matters enough to be wrapped over several lines."""
    return cut(recorded(content), _LONGEST_CHARS)


def _plain(value: Any) -> str:
    if isinstance(value, str) and value.strip():
        return value.strip()
    return json.dumps(value, ensure_ascii=False)


def _gist(value: Any) -> str:
    match value:
        case {"choices": [{"message": message}, *_]} | {"output": {"message": message}}:
            return _gist(message)
        case {"content": str(text)} | {"refusal": str(text)} | {"text": str(text)} if text.strip():
            return text.strip()
        case {"model": _, "input": [*_, last] | (str() as last)}:
            return _gist(last)
        case (
            {"tool_calls": [_, *_] as parts}
            | {"content": [_, *_] as parts}
            | {"output": [_, *_] as parts}
        ):
            return "; ".join(map(_gist, parts))
        case {"toolUse": {"name": str(name)}}:
            return f"use {name}"
        case {"toolResult": result}:
            return _gist(result)
        case {"reasoningContent": _}:
            return "(reasoning)"
        case {"function": {"name": str(name)}} | {"tool": str(name)}:
            return f"use {name}"
        case {"type": "function_call" | "tool_use" | "server_tool_use", "name": str(name)}:
            return f"use {name}"
        case {"candidates": [{"content": turn}, *_]} | {
            "response": {"candidates": [{"content": turn}, *_]}
        }:
            return _gist(turn)
        case {"parts": [_, *_] as parts}:
            said = [part for part in parts if not (isinstance(part, dict) and part.get("thought"))]
            return "; ".join(map(_gist, said or parts))
        case {"functionCall": {"name": str(name)}}:
            return f"use {name}"
        case {"functionResponse": {"response": result}}:
            return _plain(result)
        case {"inlineData": {"mimeType": str(kind)}}:
            return f"({kind})"
        case {"error": {"message": str(text)}}:
            return text
        case {
            "type": "image_url" | "input_audio" | "file" | "reasoning" | "web_search_call" as kind
        }:
            return f"({kind})"
    return _plain(value)


def at_least(micros: int, *, is_whole: bool) -> str:
    if is_whole:
        return dollars_cell(micros)
    return f">={dollars_cell(micros)}" if micros else "unknown"


def spend(figures: Spend) -> str:
    return at_least(known_micros(figures), is_whole=figures["cost_micros"] is not None)


def part(micros: int) -> str:
    return dollars_cell(micros) if micros else "-"


def tally(number: int) -> str:
    return f"{number:,}" if number else "-"


def percent(share: float | None) -> str:
    """A share as a percentage, which is never rounded to none or to all."""
    if share is None:
        return "-"
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def measured(measure: str, value: int | None) -> str:
    if value is not None and measure.endswith("_ms"):
        return span(value)
    return amount_cell(value, "micros" if measure.endswith("_micros") else "steps")
