"""What a model is told in place of the result of a tool that did not run."""

from projections.events import ApprovalDecided

NOT_RUN = "This tool did not run, because the task was stopped. Call it again if it is needed."


def refusal_text(decided: ApprovalDecided, note: object) -> str:
    """For a call that a person did not let run. It names nobody."""
    text = "A person rejected this call, so it did not run."
    if decided.decision == "skipped":
        text = "An earlier try of this call may have taken effect. A person chose not to repeat it."
    return f"{text} Their note: {note}" if note else text
