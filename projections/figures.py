"""A run's own figures, as the read model keeps them and as the commands derive them again."""

from projections.charges import Totals
from projections.durations import MILLISECOND
from projections.state import RunState
from projections.values import saturate


def run_figures(state: RunState) -> dict[str, int | None]:
    """What its sub-runs used is left out, so the figures of many runs can be added up."""
    return {
        "active_ms": state.active // MILLISECOND,
        "elapsed_ms": state.elapsed // MILLISECOND,
        "steps": state.steps,
        "model_calls": state.model_calls,
        "tool_calls": state.tool_calls,
        "failed_tool_calls": state.failed_tool_calls,
        **spend_figures(state.settled, state.held),
        "reported_micros": saturate(state.settled.cost_micros - state.estimated_micros),
        "estimated_micros": saturate(state.estimated_micros),
    }


def spend_figures(settled: Totals, held: Totals) -> dict[str, int | None]:
    """Totals include holds. One unpriced call makes the cost unknown."""
    unpriced_calls = settled.unpriced_calls + held.unpriced_calls
    return {
        "input_tokens": saturate(settled.input_tokens + held.input_tokens),
        "cached_input_tokens": saturate(settled.cached_input_tokens),
        "output_tokens": saturate(settled.output_tokens + held.output_tokens),
        "cost_micros": None if unpriced_calls else saturate(settled.cost_micros + held.cost_micros),
        "held_micros": saturate(held.cost_micros),
        "unpriced_calls": unpriced_calls,
    }
