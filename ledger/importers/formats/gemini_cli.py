"""Gemini CLI sessions: one run a session or sub-agent, as a document or as JSON Lines."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from ledger.importers.formats.common import PARTS_DIFFER, include_cache, is_uuid, start_before
from ledger.importers.formats.json_node import Node, digest, keep
from ledger.importers.source_run import SourceRun, SourceStep, SourceTool
from ledger.providers.base import dig
from ledger.providers.gemini_formats import read_usage

_API_NAMES = {
    "input": "promptTokenCount",
    "tool": "toolUsePromptTokenCount",
    "output": "candidatesTokenCount",
    "thoughts": "thoughtsTokenCount",
    "cached": "cachedContentTokenCount",
    "total": "totalTokenCount",
}


def recognises(record: dict[str, Any]) -> bool:
    """Whether a record is in this format."""
    if record.get("type") in ("user", "gemini"):
        return {"id", "timestamp", "content"} <= record.keys() and "role" not in record
    is_header = "sessionId" in record and "projectHash" in record
    messages = record.get("messages")
    listed = messages if isinstance(messages, list) else ()
    return is_header or "$set" in record or any(dig(one, "type") == "gemini" for one in listed)


def read(records: Iterable[Node]) -> list[SourceRun]:
    """The runs in a file's records."""
    sessions: dict[str, _Session] = {}
    session = None
    for line in (line for record in records for line in record.spread()):
        is_message = bool(line["type"])
        if session is None or (line["sessionId"] and not is_message):
            # Older sub-agents have their parent's id, but not its start.
            identity = digest(line.first("sessionId", "id").id(), line["startTime"].time())
            session = sessions.setdefault(identity, _Session(line, identity))
        # A rewind or a summary takes messages out of the chat, but their calls were still made.
        for message in [line] if is_message else (line["$set"] or line)["messages"].items():
            session.add(message)
    return [session.run for session in sessions.values() if session.run.steps]


class _Session:
    """Builds one run. A message is written again, under the same id, each time it changes."""

    def __init__(self, header: Node, identity: str) -> None:
        name = "gemini-cli/sub-agent" if header["kind"].value == "subagent" else "gemini-cli"
        source_id = header["sessionId"].id() or identity
        self.run = SourceRun("gemini-cli", source_id, identity, name, marks_failures=True)
        self._steps: dict[str, SourceStep] = {}
        self._tools: dict[tuple[str, str], SourceTool] = {}
        self._user_messages: set[str] = set()
        self._asked_at: datetime | None = None
        self._may_ask: SourceStep | None = None

    def add(self, message: Node) -> None:
        kind, at = message["type"].name(), message["timestamp"].time()
        key = message["id"].id() or digest(message.value)
        if kind != "gemini" and message.first("tokens", "toolCalls").value:
            raise message["type"].wrong("gemini on a message with tokens or tools")
        if kind == "user" and key not in self._user_messages:
            self._user_messages.add(key)
            self._add_user(message["content"], at)
        elif kind == "gemini" and (step := self._step(key, message, at)):
            if said := _text(message["content"]):
                step.reply = keep(said)
            self._set_tokens(step, message["tokens"])
            for position, call in enumerate(message["toolCalls"].items()):
                self._add_tool(step, (key, call["id"].id() or str(position)), call)

    def _add_user(self, content: Node, at: datetime | None) -> None:
        self._asked_at, self._may_ask = at, None
        said = _text(content)
        is_result = any(dig(part.value, "functionResponse") for part in content.spread())
        if said and not is_result and not said.startswith(("<session_context>", "<hook_context>")):
            self.run.user_spoke = True
            self.run.goal = self.run.goal or keep(said)

    def _step(self, key: str, message: Node, at: datetime | None) -> SourceStep | None:
        if key in self._steps:
            return self._steps[key]
        content, tools = message["content"], message["toolCalls"].value
        if isinstance(content.value, list) and not (message.first("tokens", "model") or tools):
            return None  # the CLI wrote it in the model's name
        # Where a notice follows a reply, the reply's tools get a message of their own.
        if self._may_ask and tools and not (message["tokens"] or _text(content)):
            return self._steps.setdefault(key, self._may_ask)
        step = self._steps[key] = self._may_ask = SourceStep(
            model=message["model"].text(),
            call_id=key if is_uuid(key) else None,
            started_at=start_before(at, self._asked_at),
            finished_at=at,
        )
        self._asked_at = None
        self.run.add_step(step)
        return step

    def _set_tokens(self, step: SourceStep, tokens: Node) -> None:
        if not tokens:
            return
        counts = {name: tokens[key].count() or 0 for key, name in _API_NAMES.items()}
        if usage := read_usage(counts):
            step.input_tokens, step.output_tokens = usage.input, usage.output
            step.cached_input_tokens = usage.cached_input
            if counts["totalTokenCount"] not in (0, usage.input + usage.output):
                self.run.warn(PARTS_DIFFER)
        include_cache(step)

    def _add_tool(self, step: SourceStep, key: tuple[str, str], call: Node) -> None:
        self._may_ask = None
        if (tool := self._tools.get(key)) is None:
            tool = self._tools[key] = SourceTool(call["name"].name(), keep(call["args"].value))
            step.tools.append(tool)
        # The first result is the tool's own. A later copy may be masked to save space.
        if tool.result is None and (result := _result(call)) is not None:
            tool.result, tool.finished_at = keep(result), call["timestamp"].time()
            if step is self.run.steps[-1]:
                self._asked_at = tool.finished_at
        # A command that fails is a "success", and has its exit status in the result.
        tool.failed = True if call["status"].text() == "error" else None


def _text(content: Node) -> str:
    parts = (part.value for part in content.spread() if not dig(part.value, "thought"))
    texts = (dig(part, "text") if isinstance(part, dict) else part for part in parts)
    return "".join(text for text in texts if isinstance(text, str))


def _result(call: Node) -> object:
    """Without the call's id, which would make each result differ from every other."""
    answers = [dig(part.value, "functionResponse") for part in call["result"].spread()]
    own = [one for one in answers if one and dig(one, "id") in (None, call["id"].value)]
    if not (found := own or [one for one in answers if one]):
        return call["result"].value
    response = dig(found[0], "response")
    return response["output"] if isinstance(dig(response, "output"), str) else response
