"""What an audit reports."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from projections.run_state import RunState

Kind = Literal[
    "broken_chain",  # an event was edited or moved
    "missing_event",
    "inconsistent",  # an event that cannot follow the ones before it
    "halt_not_due",
    "halt_missed",
    "notice_not_due",  # a limit.observed or a limit.approached
    "notice_missed",
    "wrong_reason",
    "wrong_numbers",
    "wrong_charge",
    "no_grant",  # work that neither the policy nor a person had allowed
    "wrong_takeover",
    "wrong_binding",  # a run that is not bound by what it saw defined
    "wrong_echo",  # a run and a stream that it shares disagree
    # The rest are about the tables beside the log.
    "wrong_read_model",
    "wrong_view",
    "altered_content",
    "removed_content",
    "wrong_secret",
    "not_erased",
]

Mismatch = tuple[Kind, Any, Any]  # a finding without its place

# What no replay of a log can show.
BEYOND_AUDIT = (
    "that the usage, prices and times which were recorded were true",
    "that no whole run, and no event at the very end of a run, was removed",
    "that no run was rewritten consistently and hashed again",
)


class Finding(NamedTuple):
    """One place where the log and the rules disagree.

    `recorded` and `replayed` are each a sentence or a mapping of JSON values.
    """

    run_id: str
    version: int
    kind: Kind
    recorded: Any
    replayed: Any


class RunAudit(NamedTuple):
    """What the audit of one stream found."""

    run_id: str
    events: int
    state: RunState | None  # None when the run's first event is gone or unreadable
    findings: list[Finding]


class NewerFormat(ValueError):
    """An intact event that only a later release can replay. That is an error, not a finding."""


def compare(kind: Kind, recorded: dict[str, Any], replayed: dict[str, Any]) -> Iterator[Mismatch]:
    """Report the fields that differ, if any do."""
    if names := [name for name in recorded if recorded[name] != replayed[name]]:
        yield kind, {n: recorded[n] for n in names}, {n: replayed[n] for n in names}
