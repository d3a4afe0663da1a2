"""What a span says, by the GenAI conventions (0.1.0). No content, user, key or tag is in it."""

from projections import events as ev
from projections.charges import Charge
from projections.halts import Halt
from projections.run_state import RunState

Attributes = dict[str, str | int]

LIBRARY = "haltledger"
OPERATION = "gen_ai.operation.name"
ERROR = "error.type"
RUN_ID = "haltledger.run.id"
CALL = "haltledger.call"  # its number among the run's model calls, or its tool calls
REQUEST_ID = "haltledger.request_id"
CALLER = "haltledger.caller_span_id"  # the span that was current, where that is not its parent
COST = "haltledger.cost_micros"
UNCOUNTED = "haltledger.tool.uncounted"  # it paused or was held back, so a later span counts it
REPORTED, UNREPORTED = "gen_ai.usage.", "haltledger.usage."  # each followed by one of `TOKENS`
TOKENS = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cached_input_tokens": "cache_read.input_tokens",
    "cache_write_tokens": "cache_write.input_tokens",
}

# Where the conventions and the price catalogue differ.
_PROVIDERS = {
    "aws": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google": "gcp.gen_ai",
    "mistral": "mistral_ai",
    "moonshotai": "moonshot_ai",
    "x-ai": "x_ai",
}
_HALT_FIELDS = (
    "reason",
    "limit",
    "scope",
    "unit",
    "value",
    "settled",
    "held",
    "requested",
    "cause",
)


def of_run(run_id: str, state: RunState) -> tuple[str, Attributes]:
    """A span's name, and what is known at its start."""
    started, is_keyed = state.started, state.started.key is not None
    return f"invoke_agent {started.name}", _known(
        {
            OPERATION: "invoke_agent",
            "gen_ai.agent.name": started.name,
            "gen_ai.conversation.id": run_id if is_keyed else None,
            "haltledger.route": started.route,
            "haltledger.parent_run.id": next(iter(started.ancestors), None),
        }
    )


def of_ending(state: RunState) -> Attributes:
    """How the run, or its turn, ended."""
    ended = state.finished or (state.turn.ended if state.is_turn_cut_short else None)
    if ended is None:
        return {"haltledger.status": state.status}
    is_error = ended.status in ("halted", "failed")
    return _known(
        {
            "haltledger.status": ended.status,
            "haltledger.reason": ended.reason,
            ERROR: (ended.error_type or ended.reason) if is_error else None,
        }
    )


def of_halt(halt: Halt) -> Attributes:
    return _known({f"haltledger.{name}": getattr(halt, name) for name in _HALT_FIELDS})


def of_model_call(event: ev.ModelDispatched) -> tuple[str, Attributes]:
    model, provider = event.request.model, event.provider or "unknown"
    operation = "generate_content" if model.startswith("gemini") else "chat"
    operation = "embeddings" if "embed" in model.lower() else operation
    return f"{operation} {model}", _known(
        {
            OPERATION: operation,
            "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
            "gen_ai.request.model": model,
            "gen_ai.request.max_tokens": event.max_output_tokens,
            CALL: event.call,
        }
    )


def of_charge(charge: Charge) -> Attributes:
    """Only what a provider reported goes under the conventions' names."""
    prefix = REPORTED if charge.basis == "reported" else UNREPORTED
    tokens = {prefix + name: getattr(charge, field) for field, name in TOKENS.items()}
    return _known({**tokens, COST: charge.cost_micros, "haltledger.basis": charge.basis})


def of_model_outcome(event: ev.ModelCompleted | ev.ModelFailed) -> Attributes:
    said: dict[str, str | int | None] = {REQUEST_ID: event.request_id, ERROR: event.error_type}
    if isinstance(event, ev.ModelFailed):
        said[ERROR] = str(event.status or event.error_type or "_OTHER")
    else:
        said["gen_ai.response.model"] = event.served_model
    return _known(said) | of_charge(event.charge)


def of_tool(event: ev.ToolStarted) -> tuple[str, Attributes]:
    return f"execute_tool {event.name}", _known(
        {
            OPERATION: "execute_tool",
            "gen_ai.tool.name": event.name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": event.asked_as,
            CALL: event.call,
        }
    )


def of_tool_outcome(event: ev.ToolFinished | ev.ToolReturned) -> Attributes:
    not_run = event.not_run if isinstance(event, ev.ToolFinished) else None
    has_failed = event.outcome != "tool_result" and not not_run
    return _known(
        {
            ERROR: (event.error_type or event.outcome) if has_failed else None,
            COST: event.charge.cost_micros if event.charge else None,
            "haltledger.tool.not_run": not_run,
            UNCOUNTED: True if not_run in ("approval", "turn_ended") else None,
        }
    )


def _known(attributes: dict[str, str | int | None]) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}
