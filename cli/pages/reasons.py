"""The log's codes in words, for a reader who does not know them."""

_REASONS = {
    "limit_steps": "it reached its limit on steps",
    "repeated_tool_failures": "its tools kept failing",
    "loop_detected": "it kept repeating itself",
    "limit_active_time": "it reached its limit on working time",
    "limit_elapsed_time": "it reached its limit on total time",
    "limit_model_calls": "it reached its limit on model calls",
    "limit_tokens": "its limit on tokens did not allow the next call",
    "limit_cost": "its limit on cost did not allow the next call",
    "limit_tool_calls": "it reached a limit on tool calls",
    "limit_shared_cost": "a shared budget did not allow the next call",
    "limit_shared_runs": "a shared budget allowed no more runs",
    "breaker_open": "the breaker was open",
    "model_unavailable": "the model was not available",
    "policy_abort": "a policy forbade what it tried to do",
    "approval_expired": "an approval expired",
    "approval_rejected": "a person refused an approval",
    "goal_failed": "the agent gave up",
    "operator_cancelled": "an operator stopped it",
    "caller_cancelled": "the application stopped it",
    "agent_error": "the agent's code failed",
    "no_guarded_call": "no model call came through the proxy",
    "process_lost": "its process died",
    "store_unavailable": "the ledger could not be reached",
}
_EFFECTS = {
    "read_only": "only reads",
    "local_mutation": "changes local data",
    "remote_mutation": "changes another system",
    "destructive": "destroys data",
}


def reason_words(reason: str | None) -> str:
    """An imported run's reason is its source's own, and stays as it is."""
    return "no reason was recorded" if reason is None else _REASONS.get(reason, reason)


def effect_words(effect: str) -> str:
    return _EFFECTS[effect]
