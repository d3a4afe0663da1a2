"""Results for the tool calls that a halt left unanswered in a framework's history.

Each says what the log knows, so that the model neither repeats a tool that ran nor trusts one
that did not.
"""

import json
from collections.abc import Callable, Iterable

from ledger.log.content import ContentReader
from ledger.log.digests import keyed_digest
from ledger.log.json_value import to_json
from ledger.log.store import Store
from ledger.providers.base import parsed_arguments
from ledger.queries.run.history import History, read_history
from ledger.queries.run_ids import resolve_run
from projections.calls import ToolCall
from projections.events import ApprovalDecided, ApprovalRequested
from projections.unrun_texts import NOT_RUN, refusal_text
from projections.values import label

UNKNOWN = "The task was stopped, and it is not known whether this tool ran. Check before repeating."
NOT_KEPT = "This tool ran and succeeded, but its result was not kept."
FAILED = "This tool began but did not succeed, so part of its work may be done."


def tool_results(
    store: Store,
    run_id: str,
    calls: Iterable[tuple[str, object]],
    runs_only_in_a_run: Callable[[str], bool],
) -> list[str]:
    """A text for each (name, arguments), from the latest such call that a model asked for."""
    history = read_history(store, resolve_run(store, run_id))
    reader = history.reader
    asked = [tool for tool in history.calls.tools.values() if tool.started.observed]
    texts = []
    for name, arguments in reversed(list(calls)):
        same = (
            tool
            for tool in reversed(asked)
            if tool.started.name == label(name) and _are_named(reader, tool, arguments)
        )
        if (tool := next(same, None)) is not None:
            asked.remove(tool)
            tool = _as_repeated(history, tool, arguments)
        texts.append(UNKNOWN if tool is None else _result(history, tool, runs_only_in_a_run))
    return texts[::-1]


def _as_repeated(history: History, tool: ToolCall, arguments: object) -> ToolCall:
    """The program itself may since have made the call that a halt kept from running."""
    if tool.finished is None or tool.finished.not_run not in ("run_ended", "turn_ended"):
        return tool
    asked = parsed_arguments(to_json(arguments).value())
    for later in reversed(history.calls.tools.values()):
        is_own = later.version > tool.version and not later.started.observed
        if is_own and later.started.name == tool.started.name:
            given = history.reader.read(later.started.arguments).value
            # A framework fills in defaults.
            has_all = isinstance(asked, dict) and isinstance(given, dict) and given | asked == given
            if has_all or _are_named(history.reader, later, arguments):
                return later
    return tool


def _result(history: History, tool: ToolCall, runs_only_in_a_run: Callable[[str], bool]) -> str:
    if tool.finished is not None and tool.finished.not_run == "approval":
        return _after_approval(history, tool)
    name, is_untouched = tool.started.name, not (tool.entered or tool.paused or tool.finished)
    # A keyed run leaves the rest of a batch open, since a later turn may run it.
    if is_untouched and history.state.started.key:
        asked = (event.name for _, event in history.entries if isinstance(event, ApprovalRequested))
        if name in asked or runs_only_in_a_run(name):
            return NOT_RUN
    return _text(history.reader, tool)


def _after_approval(history: History, held: ToolCall) -> str:
    """A call that was held back for approval is refused, or runs later under another number."""
    later, reader = [event for _, event in history.entries[held.finished_version :]], history.reader
    requests = [event for event in later if isinstance(event, ApprovalRequested)]
    if not requests:  # only in a damaged log
        return NOT_RUN
    first, *others = requests
    # A grant that expires is asked for again, under the same id.
    again = (each for each in others if first.asked_as and each.asked_as == first.asked_as)
    approvals = {each.approval for each in (first, *again)}
    for call in history.calls.tools.values():
        if (call.entered or call.started).approval in approvals:
            return _text(reader, call)
    for decided in (event for event in later if isinstance(event, ApprovalDecided)):
        if decided.approval in approvals and decided.decision in ("rejected", "skipped"):
            return refusal_text(decided, reader.read(decided.note).value)
    return NOT_RUN


def _are_named(reader: ContentReader, tool: ToolCall, arguments: object) -> bool:
    """By their value, or where that was not kept, by the digest of each usual way to write it."""
    digest, value = tool.started.arguments, parsed_arguments(to_json(arguments).value())
    if (kept := reader.read(digest)).form == "exact" or reader.secret is None:
        return kept.form == "exact" and parsed_arguments(kept.value) == value
    compact = to_json(value).data.decode()
    spellings = arguments, value, compact, json.dumps(value, ensure_ascii=False)
    return any(keyed_digest(reader.secret, to_json(each).data) == digest for each in spellings)


def _text(reader: ContentReader, tool: ToolCall) -> str:
    if tool.finished is not None and tool.finished.not_run:
        told = reader.read(tool.finished.result).value
        return told if tool.finished.not_run == "rejected" and isinstance(told, str) else NOT_RUN
    if tool.is_in_doubt or (outcome := tool.returned or tool.finished) is None:
        return UNKNOWN
    if outcome.outcome != "tool_result":
        return FAILED
    value, form = reader.read(outcome.result)
    if form != "exact":
        return NOT_KEPT
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
