"""OpenAI-style message lists: one model call for each assistant message."""

from collections.abc import Iterable, Iterator
from typing import Any

from ledger.importers.formats.common import Unanswered, set_usage, unique_call_id
from ledger.importers.formats.json_node import Node, digest, keep
from ledger.importers.source_run import SourceRun, SourceStep

_LISTS = ("messages", "traj")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# The Responses API writes the parts of one reply as separate items, most of them without a role.
_CALL_ITEMS = ("function_call", "custom_tool_call")
_RESULT_ITEMS = ("function_call_output", "custom_tool_call_output")
# What the provider does itself, within one model call.
_PROVIDER_ITEMS = (
    *("reasoning", "web_search_call", "file_search_call", "code_interpreter_call"),
    *("image_generation_call", "mcp_list_tools", "mcp_call"),
)
# Other SDKs' ways to write a tool call. To pass over one would be to miscount.
_FOREIGN_KEYS = frozenset({"toolUse", "toolCalls", "functionCall", "toolCallId", "toolInvocations"})


def recognises(record: dict[str, Any]) -> bool:
    lists = [record[key] for key in _LISTS if isinstance(record.get(key), list)]
    messages = [record, *(message for messages in lists for message in messages)]
    return any(isinstance(one, dict) and one.get("role") in _ROLES for one in messages)


def read(records: Iterable[Node]) -> list[SourceRun]:
    """The runs in a file's records."""
    runs = [
        _Conversation(holder, position).read(messages)
        for position, (holder, messages) in enumerate(_conversations(records))
    ]
    return [run for run in runs if run.steps]


def _conversations(records: Iterable[Node]) -> Iterator[tuple[Node, list[Node]]]:
    loose: list[Node] = []
    for record in records:
        if isinstance(record.value, list):
            yield from _conversations(record.items())
        elif record.first(*_LISTS):
            yield record, list(record.first(*_LISTS).items())
        else:
            loose.append(record)
    if loose:
        yield Node(None), loose


class _Conversation:
    """Builds one run from its messages."""

    def __init__(self, holder: Node, position: int) -> None:
        task, trial = holder["task_id"].id(), holder["trial"].id()
        given = f"{task}/{trial}" if task and trial else task or holder["id"].id()
        self._model = holder["model"].text()
        self._opening: list[object] = [given]
        self._unanswered = Unanswered()
        self._replying = False
        self._run = SourceRun(
            "openai-chat",
            source_id=given or str(position),
            identity="",
            name="tau-bench" if holder["traj"] else "openai-chat",
            marks_failures=False,
            succeeded=holder["reward"].success(),
        )

    def read(self, messages: list[Node]) -> SourceRun:
        for message in messages:
            if not self._run.steps:
                self._opening.append(message["content"].value or None)
            if message["role"] or not message["type"]:
                self._add_message(message)
            else:
                self._add_item(message)
        self._run.identity = digest(*self._opening)
        return self._run

    def _add_message(self, message: Node) -> None:
        role, content = message["role"].name(), message["content"]
        if role not in _ROLES:
            raise message["role"].wrong(f"one of {', '.join(_ROLES)}")
        listed = content.items() if isinstance(content.value, list) else ()
        blocks = [block for block in listed if isinstance(block.value, dict)]
        for part in (message, *blocks):
            if foreign := _FOREIGN_KEYS.intersection(part.value):
                raise part[min(foreign)].bad("is not an OpenAI-style tool call")
        if role == "assistant":
            self._add_reply(message, blocks)
            return
        self._replying = False
        if role in ("tool", "function"):
            self._unanswered.answer(message["tool_call_id"].id(), content, None, None)
        results = [block for block in blocks if block["type"].value == "tool_result"]
        for block in results:
            self._run.marks_failures = True
            failed = block["is_error"].flag() or False
            self._unanswered.answer(block["tool_use_id"].id(), block["content"], failed, None)
        self._run.user_spoke |= role == "user" and not results
        if role == "user" and not results and self._run.goal is None:
            self._run.goal = content.kept()

    def _add_reply(self, message: Node, blocks: list[Node]) -> None:
        steps = self._run.steps
        step = self._step(joins=self._replying and steps[-1].reply is None and not steps[-1].tools)
        step.model = message["model"].text() or self._model
        step.reply = keep(message["content"].value)
        step.call_id = unique_call_id(message["id"].id())
        set_usage(step, message["usage"])
        for call in message["tool_calls"].items():
            body = call.first("function", "custom") or call
            arguments = body.first("arguments", "input", "args").parsed()
            self._unanswered.ask(step, call["id"].id(), body["name"], arguments)
        if (call := message["function_call"]) and not step.tools:
            self._unanswered.ask(step, None, call["name"], call["arguments"].parsed())
        for block in blocks:
            if block["type"].value == "tool_use" and not message["tool_calls"].value:
                self._unanswered.ask(step, block["id"].id(), block["name"], block["input"].value)

    def _add_item(self, item: Node) -> None:
        kind = item["type"].name()
        if kind in _RESULT_ITEMS:
            self._replying = False
            self._unanswered.answer(item["call_id"].id(), item["output"], None, None)
        elif kind in _CALL_ITEMS:
            step, arguments = self._step(self._replying), item.first("arguments", "input").parsed()
            self._unanswered.ask(step, item["call_id"].id(), item["name"], arguments)
        elif kind in _PROVIDER_ITEMS:
            self._step(self._replying)
        elif kind == "message":
            raise item["role"].bad("is missing")
        else:
            raise item["type"].wrong("a message, or a function's call or output")

    def _step(self, joins: bool) -> SourceStep:
        if not joins:
            self._run.add_step(SourceStep(model=self._model))
        self._replying = True
        return self._run.steps[-1]
