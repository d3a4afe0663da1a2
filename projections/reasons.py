"""Every reason for which a run ends, and what follows from it."""

from typing import Literal, NamedTuple

Status = Literal[
    "running", "idle", "waiting", "completed", "halted", "failed", "cancelled", "imported"
]


class Ending(NamedTuple):
    """What a reason means for the run and for its user."""

    status: Status
    message: str  # for the application's end user, so it names no money and no reason code
    retryable: bool = False


ENDINGS: dict[str, Ending] = {
    "limit_steps": Ending(
        "halted", "This task needed more steps than allowed. Try breaking it into smaller parts."
    ),
    "repeated_tool_failures": Ending(
        "halted", "Something that this task depends on kept failing, so it was stopped."
    ),
    "loop_detected": Ending(
        "halted", "This task kept repeating itself without progress. Try rephrasing it."
    ),
    "limit_active_time": Ending(
        "halted", "This task was taking too long. Please try again.", retryable=True
    ),
    "limit_elapsed_time": Ending(
        "halted", "This task was not finished in time. Please try again.", retryable=True
    ),
    "limit_model_calls": Ending(
        "halted", "This task needed more attempts than allowed. Try a simpler request."
    ),
    "limit_tokens": Ending(
        "halted", "This task involves too much text to handle at once. Try a shorter request."
    ),
    "limit_cost": Ending(
        "halted", "This task is too large to finish in one go. Try a narrower request."
    ),
    "limit_tool_calls": Ending(
        "halted", "This task needed more actions than allowed. Try asking for less at once."
    ),
    "limit_shared_cost": Ending("halted", "The usage allowance is used up for now."),
    "limit_shared_runs": Ending("halted", "Too many tasks have been started for now."),
    "breaker_open": Ending("halted", "The assistant is paused while a problem is looked into."),
    "model_unavailable": Ending("halted", "The assistant is not available right now."),
    "policy_abort": Ending("halted", "This task was stopped because it went against a rule."),
    "approval_expired": Ending("cancelled", "This task needed an approval that came too late."),
    "approval_rejected": Ending("cancelled", "This task needed an approval, and did not get it."),
    "goal_failed": Ending("failed", "This task could not be done."),
    "operator_cancelled": Ending("cancelled", "This task was stopped by an operator."),
    "caller_cancelled": Ending("cancelled", "This task was stopped before it was finished."),
    "agent_error": Ending("failed", "Something went wrong while working on this task."),
    "no_guarded_call": Ending("failed", "This task ran without its limits being checked."),
    "process_lost": Ending("failed", "This task was interrupted before it was finished."),
    "store_unavailable": Ending("failed", "This task could not go on because of an outage."),
}


def status_after(reason: str | None) -> Status:
    return "completed" if reason is None else ENDINGS[reason].status
