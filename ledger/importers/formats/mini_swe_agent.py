"""mini-swe-agent trajectories: one run each, with the provider's reply kept beside a message."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

import regex  # type: ignore[import-untyped]

from ledger.gate.exit_status import command_failed
from ledger.importers.formats.common import Unanswered, set_usage, start_before, unique_call_id
from ledger.importers.formats.json_node import Node, cost_micros, digest, keep
from ledger.importers.source_run import SourceRun, SourceStep
from ledger.importers.totals import check_totals
from ledger.providers.base import dig

_V1_ACTION = r"```bash\s*\n(.*?)\n```"
_V1_TIMEOUT = "timed out and has been killed"
_MATCH_SECONDS = 1
# After any other ending, `api_calls` may include the request that raised.
_ORDERLY = ("Submitted", "LimitsExceeded", "TimeExceeded", "RepeatedFormatError", None)


def recognises(record: dict[str, Any]) -> bool:
    """Whether a record is a trajectory, or a message that only this agent would write."""
    if str(record.get("trajectory_format")).startswith("mini-swe-agent"):
        return True
    if not isinstance(messages := record.get("messages"), list):
        return _is_own_message(record)
    is_marked = dig(record, "info", "mini_version") or dig(record, "info", "model_stats")
    return bool(is_marked) or any(map(_is_own_message, messages))


def _is_own_message(message: object) -> bool:
    return bool(dig(message, "extra", "response", "usage") or dig(message, "extra", "actions"))


def read(records: Iterable[Node]) -> list[SourceRun]:
    runs = (_Trajectory(whole).read(messages) for whole, messages in _trajectories(records))
    return [run for run in runs if run.steps]


def _trajectories(records: Iterable[Node]) -> Iterator[tuple[Node, Node]]:
    for record in records:
        if isinstance(record.value, list) and not any(dig(r, "messages") for r in record.value):
            yield Node(None), record
        else:
            yield from ((whole, whole["messages"].required()) for whole in record.spread())


class _Trajectory:
    """Builds one run from its messages."""

    def __init__(self, whole: Node) -> None:
        self._info = info = whole["info"]
        instance = whole["instance_id"].id() or ""
        self._run = SourceRun("mini-swe-agent", instance, "", "mini-swe-agent", True)
        self._run.stop_reason = info["exit_status"].text()
        self._opening: list[object] = [instance]
        self._unanswered = Unanswered()
        self._asked_at: datetime | None = None

    def read(self, messages: Node) -> SourceRun:
        run = self._run
        for message in messages.items():
            extra, role = message["extra"], message["role"].text()
            is_reply = role == "assistant" or (
                not role and isinstance(message["output"].value, list)
            )
            # A reply in the wrong form is kept only on the message that complains of it.
            if (is_reply and message["type"].value != "function_call_output") or extra["response"]:
                self._add_reply(message, is_accepted=is_reply)
            elif role == "exit":
                run.stop_reason = run.stop_reason or extra["exit_status"].text()
            elif run.steps:
                self._add_result(message)
            else:
                self._opening.append(_text(message["content"]))
                if role == "user" and run.goal is None:
                    run.goal = keep(_text(message["content"]))
        run.identity = digest(*self._opening)
        run.chat_identity = _chat_identity(messages)
        run.source_id = run.source_id or run.identity
        self._check_totals()
        return run

    def _add_reply(self, message: Node, *, is_accepted: bool) -> None:
        extra, at = message["extra"], message["extra"]["timestamp"].time()
        # The Responses API's classes make the whole response the message.
        response = extra["response"] or message
        if not isinstance(response.value, dict):
            response = Node(None)
        said = message["content"] if is_accepted and message["role"] else _said(response)
        step = SourceStep(
            model=response["model"].text() or self._info["config"]["model"]["model_name"].text(),
            reply=said.kept(),
            cost_micros=cost_micros(extra["cost"]),
            call_id=unique_call_id(response["id"].id()),
            started_at=start_before(at, self._asked_at),
            finished_at=at or response.first("created", "created_at").time(),
        )
        set_usage(step, response["usage"])
        if tier := response["service_tier"].text():
            step.variant += (("service_tier", tier),)
        if not self._run.steps:
            self._opening.append(response["id"].id())
        self._run.add_step(step)
        self._unanswered, self._asked_at = Unanswered(), None
        for call_id, arguments in self._actions(message) if is_accepted else ():
            self._unanswered.ask(step, call_id, Node("bash"), arguments)

    def _actions(self, message: Node) -> list[tuple[str | None, object]]:
        if actions := message["extra"]["actions"]:
            return [
                (action["tool_call_id"].id(), {"command": action["command"].value})
                for action in actions.items()
            ]
        if calls := list(message["tool_calls"].items()):
            return [(call["id"].id(), call["function"]["arguments"].parsed()) for call in calls]
        # Version 1 ran a reply's one fenced block, and refused a reply with more or fewer.
        pattern, said = self._info["config"]["agent"]["action_regex"], _text(message["content"])
        try:
            found = regex.findall(
                pattern.text() or _V1_ACTION, said, regex.DOTALL, timeout=_MATCH_SECONDS
            )
        except (regex.error, TimeoutError):
            raise pattern.bad("could not be matched against a reply") from None
        return [(None, {"command": str(found[0]).strip()})] if len(found) == 1 else []

    def _add_result(self, message: Node) -> None:
        extra, content = message["extra"], message.first("content", "output")
        self._run.user_spoke |= extra["interrupt_type"].value == "UserNewTask"
        self._asked_at, text = extra["timestamp"].time(), _text(content)
        if extra["exception_info"].value == "action was not executed":
            return  # a stand-in, as for the command that submits
        call_id = message.first("tool_call_id", "call_id").id()
        timed_out = _V1_TIMEOUT in text and not text.lstrip().startswith("<returncode>")
        failed = True if timed_out else None
        tools = self._run.steps[-1].tools
        waiting = [tool for tool in tools if tool.result is None]
        self._unanswered.answer(call_id, content.holding(text), failed, self._asked_at)
        # The text follows a template that the user can change, and the status beside it does not.
        if extra["returncode"]:
            status = {"returncode": extra["returncode"].value, "output": extra["raw_output"].value}
            for tool in (tool for tool in waiting if tool.result):
                tool.failed = command_failed(status, tool.arguments.value())

    def _check_totals(self) -> None:
        stats, steps = self._info["model_stats"], self._run.steps
        calls = stats["api_calls"].count()
        if calls == len(steps) + 1 and self._run.stop_reason not in _ORDERLY:
            calls = None
        check_totals(self._run, model_calls=calls)
        # Version 1 states no cost for a step, which is then priced from its usage.
        if any(step.cost_micros for step in steps) or not any(s.input_tokens for s in steps):
            check_totals(self._run, cost_micros=cost_micros(stats["instance_cost"]))


def _chat_identity(messages: Node) -> str:
    opening: list[object] = [None]
    for message in messages.items():
        opening.append(message["content"].value or None)
        if message["role"].value == "assistant":
            break
    return digest(*opening)


def _said(response: Node) -> Node:
    choice = next(response["choices"].items(), None)
    return choice["message"]["content"] if choice else response["output"]


def _text(content: Node) -> str:
    """Marking a message for Anthropic's cache turns its text into a list of blocks."""
    parts = (part if isinstance(part.value, str) else part["text"] for part in content.spread())
    return "".join(part.text() or "" for part in parts)
