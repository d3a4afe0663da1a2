"""Claude Code transcripts: one run a session or sub-agent, with a line per content block."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any

from ledger.importers.damage import damage_warning
from ledger.importers.formats.claude_code_totals import fit_to_results
from ledger.importers.formats.common import (
    Unanswered,
    agent_run_name,
    set_usage,
    start_before,
    unique_call_id,
)
from ledger.importers.formats.json_node import Node, cost_micros, digest, keep
from ledger.importers.source_run import BadFile, SourceRun, SourceStep
from ledger.log.json_value import JsonValue
from ledger.providers.base import dig, text

_UUID_CHARS = 36


def recognises(record: dict[str, Any]) -> bool:
    return record.get("type") in ("user", "assistant") and "message" in record


def read(records: Iterable[Node]) -> list[SourceRun]:
    """The runs in a file's records."""
    sessions, strays = _Sessions(), []
    for record in records:
        for line in record.spread():
            if _is_fragment(line.value):
                strays.append(line.line or 1)
                continue
            kind, transcript = line["type"].name(), sessions.of(line)
            transcript.note(kind, line)
            # Progress lines embed sub-agents' replies, which their own files count.
            if kind in ("user", "assistant"):
                transcript.add(line)
            elif isinstance(line["message"].value, dict) and line["message"]["usage"]:
                raise line["type"].wrong("assistant on a line with usage")
    runs = [run for transcript in sessions.transcripts for run in transcript.finish()]
    for run in runs if strays else ():
        run.warn(damage_warning(strays))
    return runs


def _is_fragment(line: object) -> bool:
    """What is left of a torn line can be valid JSON."""
    if not isinstance(line, dict):
        return True
    has_message = isinstance(line.get("message"), dict)
    return not has_message and line.get("type") in (None, "user", "assistant")


class _Sessions:
    """Tells apart the transcripts of a file that was joined from several."""

    def __init__(self) -> None:
        self.transcripts: list[_Transcript] = []
        self._by_owner: dict[str | None, _Transcript] = {}
        self._main: _Transcript | None = None

    def of(self, line: Node) -> "_Transcript":
        agent = line["agentId"].id()
        owner = agent or line.first("sessionId", "session_id").id()
        if known := self._by_owner.get(owner):
            return known
        # A resumed session goes on under a new id, so only a line with no parent begins one.
        has_no_parent = line.value.get("parentUuid", "") is None and not line["logicalParentUuid"]
        if agent or has_no_parent or self._main is None:
            transcript = _Transcript()
            self.transcripts.append(transcript)
        else:
            transcript = self._main
        if "parentUuid" in line.value or agent:  # other lines come before a session's first
            self._by_owner[owner] = transcript
        if not agent:
            self._main = transcript
        return transcript


class _Transcript:
    """Builds one run from its lines."""

    def __init__(self) -> None:
        self.run = SourceRun("claude-code", "", "", "claude-code", marks_failures=True)
        self._steps: dict[str, SourceStep] = {}
        self._outputs: dict[str, int] = {}
        self._said: dict[str, list[bytes]] = {}
        self._blocks_seen: set[int] = set()
        self._user_lines: set[str] = set()
        self._unanswered = Unanswered()
        self._asked_at: datetime | None = None
        self._results: list[Node] = []
        self._excerpts: dict[str, _Transcript] = {}

    def note(self, kind: str, line: Node) -> None:
        """Take what a line tells of usage that is in no reply of this transcript."""
        for holder in "toolUseResult", "data":
            if agent := text(dig(line.value, holder, "agentId")):
                self.run.sub_agent_ids.add(agent)
                with suppress(BadFile):  # only a copy, which must not cost the parent a line
                    self._add_excerpt(agent, line)
        if kind == "result":
            self._results.append(line)
        elif line["subtype"].value == "compact_boundary":
            self.run.warn(
                "it was compacted, and the call that wrote the summary is not in this run"
            )

    def _add_excerpt(self, agent: str, line: Node) -> None:
        """Progress lines copy a sub-agent's tool calls, and its result has its last call's usage.

        The copy opens with the same line as the sub-agent's own file, so both are the same run.
        """
        copied = line["data"]["message"]
        if isinstance(copied.value, dict) and copied["type"].value in ("user", "assistant"):
            own = {key: line[key].value for key in ("sessionId", "cwd")} | {"agentId": agent}
            excerpt = self._excerpts.setdefault(agent, _Transcript())
            excerpt.add(copied.holding(copied.value | own))
        elif agent in self._excerpts and (steps := self._excerpts[agent].run.steps):
            last = SourceStep(steps[-1].model)
            set_usage(last, line["toolUseResult"]["usage"])
            if last.input_tokens and all(last.input_tokens != s.input_tokens for s in steps):
                steps.append(last)

    def add(self, line: Node) -> None:
        if not self.run.identity:
            self._identify(line)
        message, at = line["message"].required(), line["timestamp"].time()
        if line["type"].value == "user":
            self._add_user(line, message["content"], at)
        # A synthetic reply is a notice from Claude Code itself, such as an API error.
        elif message["model"].text() != "<synthetic>":
            self._add_reply(line, message, at)

    def _identify(self, line: Node) -> None:
        session, agent = line.first("sessionId", "session_id").id(), line["agentId"].id()
        # Sub-agents share their parent's session id, and older ones have no id of their own.
        opening = line["uuid"].id() or digest(line["message"]["content"].value)
        self.run.identity = digest(session, agent, opening)
        self.run.source_id, self.run.sub_agent_id = session or self.run.identity, agent
        is_sub_agent = bool(agent or line["isSidechain"].flag())
        self.run.name = agent_run_name("claude-code", line["cwd"], is_sub_agent=is_sub_agent)

    def _add_user(self, line: Node, content: Node, at: datetime | None) -> None:
        self._asked_at = at
        results = [block for block in _blocks(content) if block["type"].text() == "tool_result"]
        for block in results:
            failed = block["is_error"].flag() or False
            self._unanswered.answer(block["tool_use_id"].name(), block["content"], failed, at)
        # A resumed session repeats earlier lines, and those are no new message.
        said = line["uuid"].id() or digest(line.value)
        self.run.user_spoke |= not results and said not in self._user_lines
        self._user_lines.add(said)
        if self.run.goal is None and not results and not line["isMeta"].flag():
            self.run.goal = content.kept()

    def _add_reply(self, line: Node, message: Node, at: datetime | None) -> None:
        reply_id, uuid = message["id"].id(), line["uuid"].id() or ""
        key = reply_id or uuid or f"#{len(self.run.steps)}"
        step = self._steps.get(key)
        if step is None:
            model = message["model"].text()
            step = self._steps[key] = SourceStep(
                model=model and sys.intern(model),
                # A gateway's ids may repeat, but a resumed session keeps each line's own UUID.
                call_id=unique_call_id(reply_id) or (uuid if len(uuid) == _UUID_CHARS else None),
                started_at=start_before(at, self._asked_at),
            )
            self.run.add_step(step)
        if at and not (step.finished_at and at < step.finished_at):
            step.finished_at = at
        # The last line has the full count. A blank one, or an early one again, does not lower it.
        usage = message["usage"]
        counts = usage["input_tokens"].count(), usage["output_tokens"].count()
        if step.output_tokens is None or (any(counts) and (counts[1] or 0) >= self._outputs[key]):
            set_usage(step, usage)
            self._outputs[key] = counts[1] or 0
        step.cost_micros = cost_micros(line["costUSD"]) or step.cost_micros
        for block in _blocks(message["content"]):
            self._add_block(step, key, block)

    def _add_block(self, step: SourceStep, key: str, block: Node) -> None:
        is_tool = block["type"].name() == "tool_use"
        mark = block["id"].name() if is_tool else keep(block.value).data
        # A file can hold a line twice. Hashes, because the blocks are most of a large file.
        if (seen := hash((key, mark))) in self._blocks_seen:
            return
        self._blocks_seen.add(seen)
        if isinstance(mark, str):
            self._unanswered.ask(step, mark, block["name"], block["input"].value)
        else:
            self._said.setdefault(key, []).append(mark)

    def finish(self) -> list[SourceRun]:
        while self._said:
            key, blocks = self._said.popitem()
            self._steps[key].reply = JsonValue(b"[%b]" % b",".join(blocks))
        if self._results:
            fit_to_results(self.run, self._results)
        self.run.excerpts = [run for one in self._excerpts.values() for run in one.finish()]
        for run in self.run.excerpts:
            run.is_excerpt, run.goal = True, None  # its own file has the goal in another form
            run.warn("it was read from its parent's file, which has only part of its output")
        return [self.run] if self.run.steps else []


def _blocks(content: Node) -> Iterable[Node]:
    if isinstance(content.value, str):
        return [content.holding({"type": "text", "text": content.value})]
    return content.items()
