"""What a bundle is all of, in the words that every command uses for it."""

from collections.abc import Collection
from datetime import UTC

from ledger.evidence.summaries import counted
from ledger.evidence.verify_bundle import BundleCheck
from ledger.log.streams import is_run
from projections.evidence.index import Period

_MOST_NAMES = 5


def scope(check: BundleCheck) -> str:
    """What a bundle is all of, and whether that is proved."""
    runs, period = counted(check.audit.runs, "run"), _period(check.period)
    seal = f"the seal of {check.sealed_at:%Y-%m-%d %H:%M:%S} UTC" if check.sealed_at else ""
    unproved = f"Nothing proves that its {runs} and their acts are all of"
    holds = "holds" if check.signature_checked else "claims to hold"
    said = {
        "whole": f"It {holds} the whole of {period}, as recorded by {seal}: {runs}.",
        "up_to_seal": f"It {holds} all of {period} up to {seal}, and proves nothing after that.",
        "other_filters": f"It holds {runs}, chosen by name or filter, and does not prove that "
        "no other run matches.",
        "no_checkpoint": f"{unproved} {period}.",
        "old_seal": f"{unproved} {period}: its seal is of an older release.",
        "old_bundle": f"It holds {runs}. As a bundle of format 1, it cannot prove that none "
        "was left out.",
    }[check.completeness]
    if not check.has_content:
        return f"{said} It has no content."
    if check.completeness == "old_bundle" and (lacking := check.audit.runs - check.secrets):
        said += f" It has no content for {counted(lacking, 'run')}."
    if check.content_unrecorded:
        values = counted(check.content_unrecorded, "value")
        said += (
            f" It proves nothing of {values} that runs of format 1 show as redacted, cut or absent."
        )
    return said


def _period(period: Period | None) -> str:
    ends = {"from": period.since, "until before": period.until} if period else {}
    # To the microsecond, so that two periods never read alike.
    said = [
        f"{word} {at.astimezone(UTC).replace(tzinfo=None)} UTC" for word, at in ends.items() if at
    ]
    return f"the period {' '.join(said)}" if said else "the ledger"


def reading_notice(check: BundleCheck) -> str:
    """For every command that reads a bundle, whose answer is about that bundle alone."""
    said = f"reading a bundle, whose signature only `verify --key` checks. {scope(check)}"
    if others := list(filter(is_run, check.brought_along)):
        said += f" Also counted, perhaps in part, since an audit needs them: {some_of(others)}."
    if check.unaudited:
        said += f" It lacks what an audit needs for: {some_of(check.unaudited)}."
    if check.origin and check.unsealed:
        said += f" Not sealed: {counted(sum(check.unsealed.values()), 'event')}."
    return said


def some_of(names: Collection[str]) -> str:
    more = len(names) - _MOST_NAMES
    listed = ", ".join(list(names)[:_MOST_NAMES])
    return f"{listed} and {more:,} more (--json lists all)" if more > 0 else listed
