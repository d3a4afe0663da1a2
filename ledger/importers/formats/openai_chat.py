"""OpenAI-style message lists: one model call for each assistant message."""

from collections.abc import Iterable, Iterator
from typing import Any

from ledger.importers.formats.chat_usage import has_unread_usage, read_usage
from ledger.importers.formats.common import Unanswered, unique_call_id
from ledger.importers.formats.json_node import Node, digest, keep
from ledger.importers.formats.message_tools import answers_in, asked_in
from ledger.importers.source_run import SourceRun, SourceStep
from ledger.importers.totals import bill_on_last_step, check_totals
from ledger.providers.base import dig, text

_LISTS = ("messages", "traj")
_SAID = ("role", "content", "tool_calls")  # what a message keeps each time that it is sent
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
_MODEL_PLACES = (
    ("response_metadata", "model_name"),
    *((holder, "model") for holder in ("response_metadata", "response", "metadata")),
)
_UNREAD_USAGE = "it seems to give usage in a form that is not read, so that usage is unknown"


def recognises(record: dict[str, Any]) -> bool:
    lists = [record[key] for key in _LISTS if isinstance(record.get(key), list)]
    messages = [record, *(message for messages in lists for message in messages)]
    return any(isinstance(one, dict) and one.get("role") in _ROLES for one in messages)


def read(records: Iterable[Node]) -> list[SourceRun]:
    """The runs in a file's records."""
    runs = [
        _Conversation(holder, position).read(messages)
        for position, holder, messages in _joined(_conversations(records))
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


def _joined(conversations: Iterable[tuple[Node, list[Node]]]) -> list[tuple[int, Node, list[Node]]]:
    """In a log of requests with their responses, each request repeats the one that it follows."""
    found: list[tuple[int, Node, list[Node]]] = []
    by_request: dict[str, list[Node]] = {}
    for position, (holder, messages) in enumerate(conversations):
        if (reply := _reply_beside(holder, messages)) is None:
            found.append((position, holder, messages))
            continue
        said = [[message[key].value for key in _SAID] for message in messages]
        last = max(
            (at for at, m in enumerate(messages) if m["role"].value == "assistant"), default=0
        )
        if (whole := by_request.pop(digest(said[:last]), None) if last else None) is None:
            whole = list(messages)
            names = {
                key: holder[key].value for key in ("id", "task_id", "trial", "model", "reward")
            }
            found.append((position, holder.holding(names), whole))
        else:
            whole += messages[last + 1 :]
        whole.append(reply)
        by_request[digest(said)] = whole
    return found


def _reply_beside(holder: Node, messages: list[Node]) -> Node | None:
    """The reply in a response that is kept beside its request, with the response's usage."""
    response = holder.first("response", "completion") or holder
    if not isinstance(response.value, dict) or not messages:
        return None
    choices = response["choices"].value
    reply = dig(choices[0], "message") if isinstance(choices, list) and choices else response.value
    if dig(reply, "role") != "assistant" or messages[-1]["role"].value == "assistant":
        return None
    facts = {key: response[key].value or holder[key].value for key in ("id", "model", "usage")}
    return response.holding(facts | {"cost": holder.first("cost", "cost_usd").value} | reply)


class _Conversation:
    """Builds one run from its messages."""

    def __init__(self, holder: Node, position: int) -> None:
        task, trial = holder["task_id"].id(), holder["trial"].id()
        given = f"{task}/{trial}" if task and trial else task or holder["id"].id()
        self._holder, self._model = holder, holder["model"].text()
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
        if self._run.steps:
            self._add_usage_beside()
        return self._run

    def _add_usage_beside(self) -> None:
        run, total, listed = self._run, SourceStep(), self._holder["usage"]
        has_own = any(step.input_tokens or step.output_tokens for step in run.steps)
        if isinstance(listed.value, list) and len(listed.value) == len(run.steps) and not has_own:
            for step, usage in zip(run.steps, listed.items(), strict=True):
                read_usage(step, usage)
        elif not read_usage(total, self._holder):
            if not has_own and has_unread_usage(self._holder):
                run.warn(_UNREAD_USAGE)
        elif has_own:
            check_totals(run, input_tokens=total.input_tokens, output_tokens=total.output_tokens)
        elif total.input_tokens or total.output_tokens or total.cost_micros or total.stated_micros:
            bill_on_last_step(run, total)

    def _add_message(self, message: Node) -> None:
        role, content = message["role"].name(), message["content"]
        if role not in _ROLES:
            raise message["role"].wrong(f"one of {', '.join(_ROLES)}")
        parts = message.first("content", "parts")
        listed = parts.items() if isinstance(parts.value, list) else ()
        blocks = [block for block in listed if isinstance(block.value, dict)]
        for part in (message, *blocks):
            if foreign := _FOREIGN_KEYS.intersection(part.value):
                raise part[min(foreign)].bad("is not an OpenAI-style tool call")
        if role == "assistant":
            self._add_reply(message, blocks)
            return
        self._replying = False
        if not content and (answers := list(answers_in(message["parts"].value))):
            for answer in answers:
                self._unanswered.answer(answer.id, Node(answer.result), answer.failed, None)
            return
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
        steps, call_id = self._run.steps, unique_call_id(message["id"].id())
        # A streamed reply can be kept as a message for each block, each with the reply's usage.
        goes_on = self._replying and call_id is not None and steps[-1].call_id == call_id
        is_open = self._replying and steps[-1].reply is None and not steps[-1].tools
        step = self._step(joins=goes_on or is_open)
        inner = (text(dig(message.value, *place)) for place in _MODEL_PLACES)
        step.model = message["model"].text() or self._model or next(filter(None, inner), None)
        step.reply, step.call_id = step.reply or keep(message["content"].value), call_id
        if not isinstance(message["usage"].value, dict | None):
            raise message["usage"].wrong("an object")
        if not read_usage(step, message) and has_unread_usage(message):
            self._run.warn(_UNREAD_USAGE)
        earlier_tools = len(step.tools)
        for call in message["tool_calls"].items():
            body = call.first("function", "custom") or call
            arguments = body.first("arguments", "input", "args").parsed()
            self._unanswered.ask(step, call["id"].id(), body["name"], arguments)
        if (call := message["function_call"]) and not step.tools:
            self._unanswered.ask(step, None, call["name"], call["arguments"].parsed())
        for block in blocks:
            if block["type"].value == "tool_use" and not message["tool_calls"].value:
                self._unanswered.ask(step, block["id"].id(), block["name"], block["input"].value)
        if len(step.tools) == earlier_tools:
            elsewhere = [*(block.value for block in blocks), message["additional_kwargs"].value]
            for asked in asked_in(elsewhere):
                self._unanswered.ask(step, asked.id, Node(asked.name), asked.arguments)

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
