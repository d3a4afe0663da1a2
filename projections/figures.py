"""A run's own figures, as the read model keeps them and as the commands derive them again."""

from collections.abc import Iterable
from typing import TypedDict

from projections.charges import Totals
from projections.durations import MILLISECOND
from projections.run_state import RunState
from projections.values import saturate


class SpendFigures(TypedDict):
    input_tokens: int
    cached_input_tokens: int
    output_tokens: int
    cost_micros: int | None
    held_micros: int
    unpriced_calls: int


class RunFigures(SpendFigures):
    active_ms: int
    elapsed_ms: int
    steps: int
    model_calls: int
    tool_calls: int
    failed_tool_calls: int
    reported_micros: int
    estimated_micros: int


def run_figures(state: RunState) -> RunFigures:
    """What a run used, without its sub-runs, so that the figures of many runs add up."""
    figures: RunFigures = {
        "active_ms": state.active // MILLISECOND,
        "elapsed_ms": state.elapsed // MILLISECOND,
        "steps": state.steps,
        "model_calls": state.model_calls,
        "tool_calls": state.tool_calls - state.held_back_calls,
        "failed_tool_calls": state.failed_tool_calls,
        **spend_figures(state.settled, state.held),
        "reported_micros": saturate(state.settled.cost_micros - state.estimated_micros),
        "estimated_micros": saturate(state.estimated_micros),
    }
    if state.finished is not None and state.finished.reason == "no_guarded_call":
        figures["cost_micros"] = None  # any calls that it made were not seen
    return figures


def spend_figures(settled: Totals, held: Totals) -> SpendFigures:
    """Tokens and cost, with holds. One unpriced call makes the cost unknown."""
    unpriced_calls = settled.unpriced_calls + held.unpriced_calls
    return {
        "input_tokens": saturate(settled.input_tokens + held.input_tokens),
        "cached_input_tokens": saturate(settled.cached_input_tokens),
        "output_tokens": saturate(settled.output_tokens + held.output_tokens),
        "cost_micros": None if unpriced_calls else saturate(settled.cost_micros + held.cost_micros),
        "held_micros": saturate(held.cost_micros),
        "unpriced_calls": unpriced_calls,
    }


def total_if_known(amounts: Iterable[int | None]) -> int | None:
    """Add amounts up. One that is unknown makes the total unknown."""
    total = 0
    for amount in amounts:
        if amount is None:
            return None
        total += amount
    return saturate(total)
