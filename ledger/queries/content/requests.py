"""Whole model requests: one for a person to read, or all of a run's without their repetition."""

from collections.abc import Iterator
from typing import Any, Literal, NotRequired, TypedDict

from ledger.errors import LedgerError
from ledger.log.json_value import to_json
from ledger.queries.audit import FindingRow, finding_row
from ledger.queries.content.named import Kind, named_values
from ledger.queries.rows import ShownContent
from ledger.queries.run.history import History
from projections import events as ev
from projections.requests import ToolRequest


class WholeRequest(TypedDict):
    run_id: str
    version: int
    call: int | None  # None for the request that a halt refused
    request: ShownContent  # of a refused tool, its arguments
    tools: list[str]  # the refused ones
    reply: ShownContent | None
    error: ShownContent | None
    findings: list[FindingRow]


def whole_request(history: History, call: int | None) -> WholeRequest:
    """The request of a model call, or with no number the one that the run's halt refused."""
    run_id, calls = history.run_id, history.calls.models
    if history.state.started.is_imported:
        raise LedgerError(f"run {run_id} was imported, and an import keeps no requests")
    reply, error, tools = None, None, []
    if call is None:
        stop = history.stop
        if stop is None or not isinstance(stop.event, ev.HaltEvent) or stop.event.body is None:
            raise LedgerError(f"run {run_id} holds no refused request; `why` says how it ended")
        version, body = stop.version, stop.event.body
        if isinstance(stop.event.request, ToolRequest):
            tools = list(stop.event.request.names)
    elif call in calls:
        sent = calls[call]
        version, body, reply, error = sent.version, sent.dispatched.body, sent.reply, sent.error
    else:
        advice = f"give a number from {min(calls)} to {max(calls)}" if calls else "it made none"
        raise LedgerError(f"run {run_id} has no model call {call}; {advice}")
    return {
        "run_id": run_id,
        "version": version,
        "call": call,
        "request": history.content(body),
        "tools": tools,
        "reply": history.content(reply),
        "error": history.content(error),
        "findings": [finding_row(finding) for finding in history.all_findings],
    }


def fields_of(request: Any) -> dict[str, Any]:
    """A request that is no object, such as a bare list of messages, has one field with no name."""
    return request if isinstance(request, dict) else {"": request}


class Numbering:
    """Gives equal values one number. The reader shares a repeated message, so it is read once."""

    def __init__(self) -> None:
        self._by_object: dict[int, tuple[object, int]] = {}
        self._by_json: dict[bytes, int] = {}

    def of(self, value: object) -> int:
        if id(value) not in self._by_object:
            data = to_json(value, sort_keys=True).data
            # Holding the value keeps its id from being given to another.
            self._by_object[id(value)] = value, self._by_json.setdefault(data, len(self._by_json))
        return self._by_object[id(value)][1]


class Part(TypedDict):
    """A value, a list of parts, or a pointer to the same field of an earlier request."""

    value: NotRequired[Any]
    items: NotRequired[list["Part"]]
    same_as: NotRequired[int]  # that request's version
    start: NotRequired[int]
    stop: NotRequired[int]


class ListedRequest(TypedDict):
    version: int
    call: int | None
    form: str
    checked: NotRequired[Literal[False]]
    fault: NotRequired[Literal["altered", "removed"]]
    fields: dict[str, Part]


class ListedValue(ShownContent):
    version: int
    kind: Kind


class RunContent(TypedDict):
    requests: list[ListedRequest]
    content: list[ListedValue]  # all the rest, with what the timeline folds away


def run_content(history: History) -> RunContent:
    """All of a run's content, in a size that grows in step with its conversation."""
    listed: RunContent = {"requests": [], "content": []}
    calls = {call.version: number for number, call in history.calls.models.items()}
    earlier = _EarlierRequests()
    for version, kind, digest in named_values(history.entries):
        content = history.content(digest)
        if kind != "prompt":
            listed["content"].append({"version": version, "kind": kind, **content})
            continue
        fields = {} if content["value"] is None else fields_of(content["value"])
        request: ListedRequest = {
            "version": version,
            "call": calls.get(version),
            "form": content["form"],
            "fields": {name: earlier.part(version, name, value) for name, value in fields.items()},
        }
        if "checked" in content:
            request["checked"] = False
        if "fault" in content:
            request["fault"] = content["fault"]
        listed["requests"].append(request)
    return listed


class _EarlierRequests:
    def __init__(self) -> None:
        self._numbering = Numbering()
        self._versions: dict[tuple[str, int], int] = {}  # by field and value
        # By field and item: the latest list that held it, its version, and the item's place there.
        self._places: dict[tuple[str, int], tuple[list[int], int, int]] = {}

    def part(self, version: int, name: str, value: Any) -> Part:
        if isinstance(value, list):
            return {"items": list(self._items(version, name, value))}
        first = self._versions.setdefault((name, self._numbering.of(value)), version)
        return {"value": value} if first == version else {"same_as": first}

    def _items(self, version: int, name: str, values: list[Any]) -> Iterator[Part]:
        numbers, place = [self._numbering.of(value) for value in values], 0
        while place < len(numbers):
            if (name, numbers[place]) not in self._places:
                yield {"value": values[place]}
                place += 1
                continue
            source, source_version, start = self._places[name, numbers[place]]
            stop = start
            while place < len(numbers) and stop < len(source) and source[stop] == numbers[place]:
                place, stop = place + 1, stop + 1
            yield {"same_as": source_version, "start": start, "stop": stop}
        for place in reversed(range(len(numbers))):
            self._places[name, numbers[place]] = numbers, version, place
