"""What the formats share about model calls and tool calls."""

import re
from datetime import datetime

from ledger.importers.formats.json_node import Node, keep
from ledger.importers.source_run import SourceStep, SourceTool
from ledger.providers.anthropic import Messages
from ledger.providers.base import dig, positive
from ledger.providers.openai_chat import billed_output
from ledger.providers.stated_cost import cost_in_usage
from projections.charges import is_possible

# Long random ids of the hosted providers. Local servers and mocks hand out "chatcmpl-123".
_UNIQUE_ID = re.compile(r"(msg_(bdrk_|vrtx_)?|resp_|chatcmpl-)(?=\d*[A-Za-z])[A-Za-z0-9]{22,128}")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

PARTS_DIFFER = "a call's tokens do not add up to its total; the parts were imported"


def is_uuid(text: str) -> bool:
    return bool(_UUID.fullmatch(text))


def unique_call_id(reply_id: str | None) -> str | None:
    return reply_id if reply_id and _UNIQUE_ID.fullmatch(reply_id) else None


def set_usage(step: SourceStep, usage: Node) -> None:
    """Read a provider's own usage object, in OpenAI's or Anthropic's words."""
    set_cache_and_speed(step, usage)
    step.input_tokens = prompt = usage["prompt_tokens"].count()
    step.output_tokens = usage.first("completion_tokens", "output_tokens").count()
    if prompt is None and (fresh := usage["input_tokens"].count()) is not None:
        step.input_tokens = fresh + step.cache_tokens
    # A 0 may be a gateway's blank, and no header is here to tell.
    if (stated := cost_in_usage(usage.value)) and stated.is_whole and stated.micros:
        step.stated_micros = stated.micros
    # Unlike Anthropic's counts, these are already part of the input.
    details = usage.first("prompt_tokens_details", "input_tokens_details")
    reads = details["cached_tokens"] or usage.first("prompt_cache_hit_tokens", "cached_tokens")
    if reads and not step.cached_input_tokens:
        step.cached_input_tokens = reads.count()
    if details["cache_write_tokens"] and not step.cache_write_tokens:
        step.cache_write_tokens = details["cache_write_tokens"].count()
    written = usage.first("completion_tokens_details", "output_tokens_details").value
    reasoning = positive(dig(written, "reasoning_tokens"))
    if prompt or reasoning:
        fit_to_total(step, usage["total_tokens"].count(), reasoning)
    _include_iterations(step, usage)
    include_cache(step)


def fit_to_total(step: SourceStep, total: int | None, reasoning: int | None) -> None:
    """What a call's total has beyond its input and output is its cache, or else its reasoning."""
    if not step.input_tokens or step.output_tokens is None:
        return
    rest = (total or 0) - step.input_tokens - step.output_tokens
    reads, writes = step.cached_input_tokens or 0, step.cache_write_tokens or 0
    if rest > 0 and rest != reasoning and rest in (reads + writes, reads, writes):
        step.input_tokens += rest
    else:
        step.output_tokens = billed_output(step.input_tokens, step.output_tokens, total, reasoning)


def _include_iterations(step: SourceStep, usage: Node) -> None:
    """Anthropic's top level leaves out compaction, advisors and declined attempts."""
    if not usage["iterations"].value:
        return
    reply = Messages().read_reply({"usage": usage.value})
    if (whole := reply.usage) is not None and is_possible(whole):
        step.input_tokens, step.output_tokens = whole.input, whole.output
        step.cached_input_tokens, step.cache_write_tokens = whole.cached_input, whole.cache_write
        parts = reply.shares or [reply]
        step.long_cache_write_tokens = sum(part.extras["cache_write_1h"] for part in parts)
        step.shares = reply.shares


def set_cache_and_speed(step: SourceStep, usage: Node) -> None:
    """The parts of Anthropic's usage that have their own prices."""
    step.cached_input_tokens = usage["cache_read_input_tokens"].count()
    step.cache_write_tokens = usage["cache_creation_input_tokens"].count()
    step.long_cache_write_tokens = usage["cache_creation"]["ephemeral_1h_input_tokens"].count()
    step.web_searches = positive(dig(usage.value, "server_tool_use", "web_search_requests")) or 0
    step.variant = (("speed", "fast"),) if usage["speed"].value == "fast" else ()


def include_cache(step: SourceStep) -> None:
    """An input count below its own cached part can only have left the cache out."""
    if step.input_tokens is not None and step.input_tokens < step.cache_tokens:
        step.input_tokens += step.cache_tokens
    if step.input_tokens == 0:  # no call has an empty prompt: a gateway wrote it for "not told"
        step.input_tokens = step.cached_input_tokens = step.cache_write_tokens = None
        step.long_cache_write_tokens, step.output_tokens = None, step.output_tokens or None


def agent_run_name(agent: str, cwd: Node, *, is_sub_agent: bool) -> str:
    """A coding agent's runs are named after the folder that it worked in."""
    folder = (cwd.text() or "").replace("\\", "/").rstrip("/").rpartition("/")[2]
    return "/".join(filter(None, [agent, folder, "sub-agent" if is_sub_agent else ""]))


def start_before(end: datetime | None, start: datetime | None) -> datetime | None:
    """The time of the message before a reply is when its call began, unless a clock went back."""
    return start if start and end and start <= end else None


class Unanswered:
    """Pairs results with calls. Ids get reused or left out, so the latest step to use one wins."""

    def __init__(self) -> None:
        self._waiting: dict[str | None, tuple[SourceStep, list[SourceTool]]] = {}

    def ask(self, step: SourceStep, call_id: str | None, name: Node, arguments: object) -> None:
        """Add a tool call to its step, to wait for its result."""
        tool = SourceTool(name.name(), keep(arguments), started_at=step.finished_at)
        step.tools.append(tool)
        if call_id not in self._waiting or self._waiting[call_id][0] is not step:
            self._waiting[call_id] = step, []
        self._waiting[call_id][1].append(tool)

    def answer(
        self, call_id: str | None, result: Node, failed: bool | None, at: datetime | None
    ) -> None:
        """Give a result to the first call that still waits with this id."""
        if call_id not in self._waiting:
            return  # its call was before the start of the log
        tools = self._waiting[call_id][1]
        tool = tools.pop(0)
        if not tools:
            del self._waiting[call_id]
        tool.result, tool.failed, tool.finished_at = keep(result.value), failed, at
