"""Inspect evaluation logs: one run for each sample in each epoch, read from its events."""

from collections.abc import Iterable, Iterator
from typing import Any

from ledger.importers.formats.common import (
    PARTS_DIFFER,
    include_cache,
    set_cache_and_speed,
    unique_call_id,
)
from ledger.importers.formats.json_node import Node, cost_micros, digest, keep
from ledger.importers.source_run import SourceRun, SourceStep, SourceTool
from ledger.importers.totals import contradictions
from ledger.providers.base import dig

MAX_ATTACHED_CHARS = 2**30
_REFERENCES = ("attachment://", "tc://")
_PASS, _FAIL = ("C", 1), ("I", "N", 0)


def recognises(record: dict[str, Any]) -> bool:
    return all(dig(record, "eval", key) for key in ("task", "model"))


def read(records: Iterable[Node]) -> list[SourceRun]:
    """A log's samples are inside it or, from an archive, in the records after it."""
    logs: list[tuple[Node, list[SourceRun]]] = []
    for part in (part for record in records for part in record.spread()):
        if part["eval"] or not logs:
            part["eval"].required()
            logs.append((part, []))
        header, runs = logs[-1]
        samples = part["samples"].items() if part is header else [part]
        runs += (_Sample(header["eval"], sample).read() for sample in samples)
    for header, runs in logs:
        if not runs and header["stats"]["model_usage"].value:
            raise header["samples"].bad("is missing, as when a log is saved without its samples")
        steps = [step for run in runs for step in run.steps]
        for problem in _contradictions(steps, header["stats"]["model_usage"]):
            for run in runs:
                run.warn(f"for all its samples the file states {problem}")
    return [run for _, runs in logs for run in runs]


class _Sample:
    """Builds one run from a sample."""

    def __init__(self, spec: Node, sample: Node) -> None:
        self._spec, self._sample, self._attached_chars = spec, sample, 0
        self._attachments = sample["attachments"] or sample["transcript"]["content"]
        source_id = f"{sample['id'].required().id()}/{sample['epoch'].id() or 1}"
        # A retried evaluation copies its finished samples into a new log, under the same task id.
        identity = sample["uuid"].id() or digest(spec.first("task_id", "run_id").id(), source_id)
        self._run = SourceRun("inspect", source_id, identity, spec["task"].name(), True)
        self._asked: dict[str | None, tuple[SourceStep, Node]] = {}
        self._answers: dict[str | None, Node] = {}
        self._seen: set[str] = set()
        self._early_tools: list[SourceTool] = []

    def read(self) -> SourceRun:
        run, sample = self._run, self._sample
        for attempt in sample["error_retries"].items():
            self._add_events(attempt["events"])
        retried = len(run.steps)
        events = sample["events"] or sample["transcript"]["events"]
        self._add_events(events)
        if not events.value:
            self._add_messages()
        self._add_tools_without_events()
        if run.steps:
            run.steps[0].tools[:0] = self._early_tools
        for problem in _contradictions(run.steps[retried:], sample["model_usage"]):
            run.warn(f"the file states {problem}; the steps were imported as they are")
        prompt = sample["input"]
        if isinstance(prompt.value, list):
            asked = (m["content"] for m in prompt.items() if m["role"].value == "user")
            prompt = next(asked, Node(None))
        run.goal = self._resolved(prompt).kept()
        limit = sample["limit"]["type"].text()
        run.stop_reason = "error" if sample["error"] else limit and f"{limit}_limit"
        run.succeeded = _succeeded(sample["scores"])
        return run

    def _add_events(self, events: Node) -> None:
        for event in events.items():
            kind = event["event"].text()
            if kind in ("model", "tool"):
                key = event["uuid"].id() or digest(event.value)
                if key not in self._seen:
                    self._seen.add(key)
                    if kind == "model":
                        self._add_call(event, key)
                    else:
                        self._add_tool(event)
            # Older logs keep a sub-agent's events inside the tool or subtask that ran it.
            self._add_events(event["events"])

    def _add_call(self, event: Node, key: str) -> None:
        output, response = event["output"], dig(event.value, "call", "response")
        self._note_answers(event["input"])
        message = next(output["choices"].items(), Node(None))["message"]
        if not output["usage"] and not (message["content"].value or message["tool_calls"].value):
            if event["pending"].value:
                self._run.warn("a model call was cut off before its usage, and is left out")
            if event.first("pending", "error").value or output["error"]:
                return  # a request with no reply
        step = self._add_reply(message, output["model"].text() or event["model"].text())
        step.started_at, step.finished_at = event["timestamp"].time(), event["completed"].time()
        if event["cache"].value == "read":  # Inspect's own cache: no provider was asked
            step.input_tokens = step.output_tokens = step.cost_micros = 0
            return
        reply_id = output["response_id"].value or dig(response, "id")
        step.call_id = unique_call_id(str(reply_id)) or f"inspect-{digest(self._run.identity, key)}"
        if isinstance(dig(response, "usage"), dict):
            set_cache_and_speed(step, event["call"]["response"]["usage"])
        if not _set_usage(step, output["usage"]):
            self._run.warn(PARTS_DIFFER)
        if isinstance(tier := dig(response, "service_tier"), str):
            step.variant += (("service_tier", tier),)

    def _add_reply(self, message: Node, model: str | None) -> SourceStep:
        step = SourceStep(model, self._resolved(message["content"]).kept())
        self._run.add_step(step)
        self._asked |= {call["id"].id(): (step, call) for call in message["tool_calls"].items()}
        return step

    def _add_tool(self, event: Node) -> None:
        error, steps = event["error"], self._run.steps
        result = self._resolved(error["message"] if error else event["result"])
        tool = SourceTool(
            event["function"].name(),
            keep(self._resolved(event["arguments"]).value),
            None if event["pending"].value else result.kept(),
            bool(error or event["failed"].value),
            event["timestamp"].time(),
            event["completed"].time(),
        )
        # Sub-agents' calls can come between a reply and its tools.
        if asked := self._asked.pop(event["id"].id(), None):
            asked[0].tools.append(tool)
        else:
            (steps[-1].tools if steps else self._early_tools).append(tool)

    def _add_messages(self) -> None:
        """The oldest logs have no events, and usage only for the last reply."""
        output, model = self._sample["output"], self._spec["model"].text()
        for message in self._sample["messages"].items():
            if message["role"].value == "assistant" and message["source"].value != "input":
                self._add_reply(message, output["model"].text() or model)
        if self._run.steps:
            _set_usage(self._run.steps[-1], output["usage"])

    def _note_answers(self, messages: Node) -> None:
        for message in messages.items():
            if message["role"].value == "tool":
                self._answers.setdefault(message["tool_call_id"].id(), message)

    def _add_tools_without_events(self) -> None:
        """A bridged agent runs its own tools, and only its next prompt shows that it did."""
        self._note_answers(self._sample["messages"])
        self._note_answers(self._sample["events_data"]["messages"])
        for call_id, (step, call) in self._asked.items():
            if answer := self._answers.get(call_id):
                arguments = keep(self._resolved(call["arguments"]).value)
                result = self._resolved(answer["content"]).kept()
                failed = True if answer["error"] else None
                step.tools.append(SourceTool(call["function"].name(), arguments, result, failed))

    def _resolved(self, node: Node) -> Node:
        return node.holding(self._with_attachments(node.value))

    def _with_attachments(self, value: object) -> object:
        if isinstance(value, dict):
            return {key: self._with_attachments(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._with_attachments(inner) for inner in value]
        if not (isinstance(value, str) and value.startswith(_REFERENCES)):
            return value
        text = self._attachments[value.partition("://")[2]].text() or value
        self._attached_chars += len(text)
        if self._attached_chars > MAX_ATTACHED_CHARS:
            raise self._attachments.bad(f"expand to over {MAX_ATTACHED_CHARS:,} characters")
        return text


def _set_usage(step: SourceStep, usage: Node) -> bool:
    """Versions and providers differ on what the counts include. Whether the total told which."""
    given, output = usage["input_tokens"].count(), usage["output_tokens"].count()
    if given is None or output is None:
        return True
    step.cached_input_tokens = reads = usage["input_tokens_cache_read"].count()
    step.cache_write_tokens = writes = usage["input_tokens_cache_write"].count()
    step.cost_micros = cost_micros(usage["total_cost"])
    reasoning, total = usage["reasoning_tokens"].count() or 0, usage["total_tokens"].count()
    whole = given + (reads or 0) + (writes or 0)
    readings = [(i, o) for o in (output, output + reasoning) for i in (whole, given)]
    fitting = [reading for reading in readings if sum(reading) == total]
    step.input_tokens, step.output_tokens = (fitting or readings)[0]
    include_cache(step)
    return bool(fitting) or not total


def _contradictions(steps: list[SourceStep], by_model: Node) -> list[str]:
    stated = []
    for usage in _members(by_model):
        stated.append(SourceStep())
        _set_usage(stated[-1], usage)
    return contradictions(
        steps,
        input_tokens=sum(one.input_tokens or 0 for one in stated),
        output_tokens=sum(one.output_tokens or 0 for one in stated),
    )


def _succeeded(scores: Node) -> bool | None:
    """Only where every scorer gives a plain pass, or every one a plain fail."""
    values = [score["value"].value for score in _members(scores)]
    if values and all(value in _PASS for value in values):
        return True
    return False if values and all(value in _FAIL for value in values) else None


def _members(mapping: Node) -> Iterator[Node]:
    if mapping and not isinstance(mapping.value, dict):
        raise mapping.wrong("an object")
    return (mapping[key] for key in mapping.value or ())
