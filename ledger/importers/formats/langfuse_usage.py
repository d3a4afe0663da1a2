"""A Langfuse generation's usage, whose keys each integration names in its own way."""

import re

from ledger.importers.formats.common import PARTS_DIFFER
from ledger.importers.formats.json_node import Node
from ledger.providers.openai_chat import billed_output

_INPUT = ("input", "input_tokens", "prompt_tokens", "promptTokens", "prompt_token_count")
_OUTPUT = ("output", "output_tokens", "completion_tokens", "completionTokens")
_TOTAL = ("total", "total_tokens", "totalTokens", "total_token_count")
_WRITE = re.compile(r"cache.?(creation|write)|ephemeral", re.IGNORECASE)
_READ = re.compile(r"cached|cache.?(read|hit)", re.IGNORECASE)
_THOUGHT = re.compile(r"reasoning|thoughts", re.IGNORECASE)


def usage_attributes(generation: Node, problems: list[str]) -> dict[str, int | str]:
    """The usage and cost, under the names that OpenTelemetry gives them."""
    details = generation.first("costDetails", "cost_details")
    cost = details.holding(details.parsed())["total"] or generation.first(
        "totalCost", "total_cost", "calculatedTotalCost"
    )
    found: dict[str, int | str] = {"cost": f"{cost.dollars():.12f}"} if cost.dollars() else {}
    counts = _counts(generation)
    if any(counts.values()):
        found |= _tokens(counts, problems)
    return {f"gen_ai.usage.{key}": value for key, value in found.items()}


def _counts(generation: Node) -> dict[str, int]:
    if (generation["usage"]["unit"] or generation["unit"]).text() not in (None, "TOKENS"):
        return {}
    for written in (generation.first("usageDetails", "usage_details"), generation["usage"]):
        if usage := written.holding(written.parsed() or None):
            if not isinstance(usage.value, dict):
                raise usage.wrong("an object")
            keys = (key for key in usage.value if key != "unit" and "cost" not in key.lower())
            return {key: usage[key].count() or 0 for key in keys}
    return {
        "input": generation.first("inputUsage", "promptTokens").count() or 0,
        "output": generation.first("outputUsage", "completionTokens").count() or 0,
    }


def _tokens(counts: dict[str, int], problems: list[str]) -> dict[str, int]:
    """Langfuse means each token to be under one key. Where the total says otherwise, it decides."""
    total, given, output = (
        max(counts.pop(key, 0) for key in keys)
        for keys in (_TOTAL, _INPUT, (*_OUTPUT, "candidates_token_count"))
    )
    reads, writes, thoughts = (
        sum(number for key, number in counts.items() if kind.search(key))
        for kind in (_READ, _WRITE, _THOUGHT)
    )
    all_input = given + sum(number for key, number in counts.items() if "input" in key)
    all_output = output + sum(number for key, number in counts.items() if "output" in key)
    readings = [
        (i, o)
        for o in (all_output, output, output + thoughts)
        for i in (all_input, given, given + reads + writes)
    ]
    fitting = [reading for reading in readings if sum(reading) == total]
    # Given no total, Langfuse adds up every key, even those that are a part of another.
    is_own_sum = total == given + output + sum(counts.values())
    input_tokens, output_tokens = (fitting or readings)[0]
    if total and not fitting and not is_own_sum:
        if 0 < input_tokens < total - output_tokens:
            output_tokens = billed_output(input_tokens, output_tokens, total) or 0
        else:
            problems.append(PARTS_DIFFER)
    return {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "cache_read.input_tokens": reads,
        "cache_creation.input_tokens": writes,
    }
