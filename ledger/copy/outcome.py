"""What a copy reports."""

from typing import Literal, TypedDict

Cause = Literal["damaged", "diverged", "running", "limits", "linked", "held", "not_erased"]


class Refusal(Exception):
    """Why a stream cannot be copied."""

    def __init__(self, cause: Cause, detail: str) -> None:
        self.cause, self.detail = cause, detail


class Problem(TypedDict):
    id: str
    cause: Cause
    detail: str


class Copied(TypedDict):
    source: str
    target: str
    same_ledger: bool  # the two have one id, so checkpoints hold for both
    new: int
    extended: int
    unchanged: int
    events: int
    erased_in_target: list[str]
    erased_in_source: list[str]
    limits_changed: list[str]
    streams_left: list[str]  # records about the source alone, such as its seals
    problems: list[Problem]
