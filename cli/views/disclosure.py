"""A user's data as plain text, for that user to read."""

from collections.abc import Iterable, Iterator

from cli.terminal import safe
from cli.views.formats import moment, outcome
from ledger.admin.disclose import DisclosedRun
from ledger.admin.others_data import WITHHELD

_KINDS = {
    "goal": "The task",
    "prompt": "Sent to the model",
    "reply": "The model's reply",
    "decision": "Decision",
    "arguments": "Given to a tool",
    "result": "Result",
    "error": "Error",
    "note": "Reason",
}
_FORMS = {
    "exact": "",
    "repr": "",
    "redacted": " (parts were removed before it was stored)",
    "cut": " (only its start was stored)",
    "missing": " (it was not stored)",
}
_DAMAGED = " (left out: the stored copy is damaged)"


def disclosure_lines(user: str, runs: Iterable[DisclosedRun]) -> Iterator[str]:
    yield f"Data recorded about {safe(user)}"
    yield ""
    yield "A run is one task that an AI agent did for you. Each request to the model is shown"
    yield f"without what it repeats. {WITHHELD} stands for something about other people."
    for run in runs:
        yield from map(safe, _run_lines(run))


def _run_lines(run: DisclosedRun) -> Iterator[str]:
    yield ""
    yield f"Run {run['id']}: {run['name']}"
    yield f"  Started {moment(run['started_at'])}; {outcome(run)}"
    if run["parent_id"]:
        yield f"  Part of run {run['parent_id']}"
    for key, value in run["tags"].items():
        yield f"  Tag {key}: {value}"
    if run["erased_at"]:
        yield f"  Its content was erased at {moment(run['erased_at'])}."
    for item in run["items"]:
        tool = f", {item['tool']}" if item["tool"] else ""
        yield ""
        caveat = _FORMS.get(item["form"], _DAMAGED)
        yield f"  {moment(item['at'])}  {_KINDS[item['kind']]}{tool}{caveat}"
        # The bar keeps recorded text from passing for a heading.
        yield from (f"    | {line}" for line in _value_lines(item["value"]))


def _value_lines(value: object) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _value_lines(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if len(lines := list(_value_lines(item))) > 1:
                yield from (f"{key}:", *(f"  {line}" for line in lines))
            elif lines:
                yield f"{key}: {lines[0]}"
    elif value is not None:
        yield from str(value).splitlines()
