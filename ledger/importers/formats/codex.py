"""Codex CLI rollouts: one run a session, with a model call each time its usage moves."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from ledger.importers.formats.codex_usage import Meter, Tokens
from ledger.importers.formats.common import agent_run_name, include_cache, is_uuid, start_before
from ledger.importers.formats.json_node import Node, digest, keep
from ledger.importers.source_run import SourceRun, SourceStep, SourceTool

_KINDS = ("session_meta", "response_item", "event_msg", "turn_context", "token_usage_record")
_CALLS = ("function_call", "custom_tool_call", "local_shell_call")
_RESULTS = tuple(f"{call}_output" for call in _CALLS)
# What Codex itself tells the model, in the user's role.
_CONTEXT = re.compile(r"\s*(<[a-z_]+[ >]|# AGENTS\.md instructions)")
# How a call begins its result when it was refused, and so has no exit status.
_REFUSAL = re.compile(
    r"(exec command|patch) rejected|apply_patch verification failed|failed to parse function"
    r"|unsupported (custom tool )?call|(exec_command|write_stdin) failed|execution error:"
    r"|failed in sandbox"
)
_CUT_OFF = "a reply has no usage, as when it is interrupted, and is not counted as a model call"


def recognises(record: dict[str, Any]) -> bool:
    """Whether a record is in this format, or in one of the two before it."""
    if record.get("type") in _KINDS:
        return "payload" in record
    is_document = isinstance(record.get("items"), list) and isinstance(record.get("session"), dict)
    return record.get("record_type") == "state" or _is_old_header(
        record["session"] if is_document else record
    )


def _is_old_header(record: dict[str, Any]) -> bool:
    return {"id", "timestamp", "instructions"} <= record.keys() and "type" not in record


def read(records: Iterable[Node]) -> list[SourceRun]:
    """The runs in a file's records."""
    sessions = [_Session()]
    seen: set[int] = set()
    for kind, payload, at in _entries(records):
        if kind == "session_meta":
            if not sessions[-1].includes(payload):
                sessions.append(_Session())
                seen.clear()
            sessions[-1].identify(payload)
        # A file can hold a line twice. Hashes, because the lines are large.
        elif (mark := hash((at, keep(payload.value).data))) not in seen or at is None:
            seen.add(mark)
            sessions[-1].add(kind, payload, at)
    return [run for session in sessions if (run := session.finish()).steps]


def _entries(records: Iterable[Node]) -> Iterator[tuple[str, Node, datetime | None]]:
    """Each line's kind, payload and time. Old files have bare items, with no times or usage."""
    for line in (line for record in records for line in record.spread()):
        if line["payload"]:
            yield line["type"].name(), line["payload"], line["timestamp"].time()
        elif line["session"]:
            yield "session_meta", line["session"], None
            yield from (("response_item", item, None) for item in line["items"].items())
        elif line["type"]:
            yield "response_item", line, None
        elif line["id"]:
            yield "session_meta", line, None


@dataclass
class _Reply:
    """The items of one reply, which wait for its usage."""

    started_at: datetime | None
    finished_at: datetime | None = None
    said: list[object] = field(default_factory=list)
    tools: list[SourceTool] = field(default_factory=list)
    follows_user: bool = False
    is_over: bool = False  # another request has begun


class _Session:
    """Builds one run from its lines."""

    def __init__(self) -> None:
        self._run = SourceRun("codex", "", "", "codex", marks_failures=True)
        self._meter = Meter()
        self._family: list[str | None] = []  # its own id, then those it was forked from
        self._model: str | None = None
        self._tier: str | None = None
        self._turn = ""
        self._asked_at: datetime | None = None
        self._has_entries = self._user_spoke = self._is_replying = False
        self._replies: list[_Reply] = []
        self._usage_first: SourceStep | None = None
        self._unanswered: dict[str | None, SourceTool] = {}

    def includes(self, meta: Node) -> bool:
        """A fork repeats its parent's header. Any other is the start of a joined file."""
        return not self._has_entries or meta["id"].id() in self._family

    def identify(self, meta: Node) -> None:
        if not self._family:
            source = meta["source"].value
            is_sub_agent = isinstance(source, dict) and "subagent" in source
            self._run.name = agent_run_name("codex", meta["cwd"], is_sub_agent=is_sub_agent)
            self._model = meta["model"].text()
        ids = meta["id"].id(), meta["forked_from_id"].id()
        self._family += [one for one in ids if one and one not in self._family]

    def add(self, kind: str, payload: Node, at: datetime | None) -> None:
        self._has_entries = True
        event = payload["type"].text() if kind == "event_msg" else None
        if kind == "turn_context" or event in ("task_started", "turn_started"):
            self._end_request()
            self._turn = payload["turn_id"].id() or self._turn
            self._model = payload["model"].text() or self._model
            self._tier = payload["service_tier"].text() or self._tier
            self._run.stop_reason = None
        elif self._turn.startswith("external-import"):
            return  # copied from another agent's log
        elif kind == "response_item":
            self._add_item(payload, at)
        elif kind == "token_usage_record":
            self._add_call(self._meter.record(payload), at, payload["model"].text())
        elif event == "token_count":
            self._add_count(payload["info"], at)
        elif event == "thread_settings_applied":
            self._tier = payload["thread_settings"]["service_tier"].text()
        elif event == "turn_aborted":
            self._run.stop_reason = payload["reason"].text() or "aborted"
        elif kind == "compacted":
            # A summary in words came from an ordinary call, which the total has.
            if not (self._usage_first or payload["message"].value):
                self._run.warn("the file has no usage for a compaction, which is left out")
            self._end_request()

    def _add_item(self, item: Node, at: datetime | None) -> None:
        kind, role = item["type"].name(), item["role"].text()
        if kind in _RESULTS:
            self._asked_at, self._is_replying = at, False
            if tool := self._unanswered.pop(item.first("call_id", "id").id(), None):
                output = item["output"].value
                tool.result, tool.finished_at = keep(output), at
                tool.failed = True if isinstance(output, str) and _REFUSAL.match(output) else None
        elif role == "user":
            self._add_user(item["content"], at)
        elif role == "assistant" or kind == "reasoning" or kind.endswith("_call"):
            if not self._is_replying:
                self._replies.append(_Reply(self._asked_at, follows_user=self._user_spoke))
            reply, self._is_replying, self._user_spoke = self._replies[-1], True, False
            reply.finished_at = at
            if role:
                reply.said += (part.value for part in item["content"].spread())
            elif kind in _CALLS:
                name = "local_shell" if kind == "local_shell_call" else item["name"].name()
                arguments = item.first("arguments", "input", "action").parsed()
                reply.tools.append(SourceTool(name, keep(arguments), started_at=at))
                self._unanswered[item.first("call_id", "id").id()] = reply.tools[-1]

    def _add_user(self, content: Node, at: datetime | None) -> None:
        self._end_request()
        self._asked_at = at
        parts = (
            p.text() if isinstance(p.value, str) else p["text"].text() for p in content.spread()
        )
        if said := [text for text in parts if text and not _CONTEXT.match(text)]:
            self._user_spoke = True
            self._run.goal = self._run.goal or keep("\n".join(said))

    def _add_count(self, info: Node, at: datetime | None) -> None:
        is_first = self._meter.total is None
        missed, latest = self._meter.count(info)
        later = [reply for reply in self._replies[-1:] if not reply.is_over]
        earlier = self._replies[: len(self._replies) - len(later)]
        if is_first and len(self._family) > 1:
            missed = None  # a fork's total goes on from its parent's
        if missed and is_first and not earlier:
            self._run.warn("its total includes earlier calls, which the file does not hold")
        elif missed:
            self._replies = earlier
            self._add_call(missed, at)
            self._replies = later
        self._add_call(latest, at)

    def _add_call(
        self, tokens: Tokens | None, at: datetime | None, model: str | None = None
    ) -> None:
        if tokens is None:
            return
        step = self._step(self._replies or [_Reply(self._asked_at, at, [], [], self._user_spoke)])
        step.input_tokens, step.cached_input_tokens, step.cache_write_tokens = tokens[:3]
        step.model, step.output_tokens = model or step.model, tokens.output
        include_cache(step)
        # A fork keeps a call's turn and counts, but not its time, and not always its items.
        scope = self._turn if is_uuid(self._turn) else (self._family[-1:], self._meter.total)
        step.call_id = f"codex-{digest(scope, tuple(tokens))}"
        if len(self._replies) > 1:
            self._run.warn(_CUT_OFF)
        self._usage_first = step if not self._replies or self._replies[-1].is_over else None
        self._replies, self._is_replying = [], False

    def _end_request(self) -> None:
        """Some versions write a reply's items after its usage."""
        if self._usage_first and self._replies:
            _fill(self._usage_first, self._replies)
            self._replies = []
        for reply in self._replies[-1:]:
            reply.is_over = True
        self._usage_first, self._is_replying = None, False

    def _step(self, replies: list[_Reply]) -> SourceStep:
        step = SourceStep(self._model, finished_at=replies[-1].finished_at)
        step.started_at = start_before(step.finished_at, replies[0].started_at)
        if self._tier in ("priority", "fast", "flex"):
            step.variant = (("service_tier", self._tier.replace("fast", "priority")),)
        _fill(step, replies)
        self._run.user_spoke = any(reply.follows_user for reply in replies)
        self._user_spoke &= bool(self._replies)
        self._run.add_step(step)
        return step

    def finish(self) -> SourceRun:
        self._end_request()
        run, has_usage = self._run, bool(self._run.steps)
        for reply in self._replies:
            if reply.tools or not has_usage:
                self._step([reply])
            else:
                run.warn(_CUT_OFF)
        # The calls that a fork repeats can come before any line that names a model.
        first_model = next((step.model for step in run.steps if step.model), self._model)
        for step in run.steps:
            step.model = step.model or first_model
        run.source_id = run.identity = next(iter(self._family), None) or digest(
            run.goal and run.goal.value()
        )
        return run


def _fill(step: SourceStep, replies: list[_Reply]) -> None:
    said = [part for reply in replies for part in reply.said]
    step.reply = keep(said) if said else step.reply
    step.tools += (tool for reply in replies for tool in reply.tools)
