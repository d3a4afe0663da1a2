"""The results of `seal`, `verify` and `export`, under the keys of their JSON."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import TypedDict

from ledger.evidence.seal import Sealing
from ledger.evidence.verify_bundle import BundleCheck, Completeness
from ledger.evidence.verify_ledger import Extent, Verification
from ledger.queries.audit import AuditCounts, FindingRow, finding_row
from projections.evidence.seals import Breach


class ExtentSummary(TypedDict):
    runs: int
    other_streams: int
    events: int


class BreachSummary(TypedDict):
    kind: str
    detail: str
    run_id: str | None
    version: int | None


class SealSummary(TypedDict):
    checkpoint: Path
    sealed_at: datetime | None
    added: ExtentSummary
    sealed: ExtentSummary
    findings: list[BreachSummary]


class VerificationSummary(TypedDict):
    verified: bool
    key: str
    findings: list[BreachSummary]
    sealed_at: datetime | None
    sealed: ExtentSummary | None
    newer: ExtentSummary | None
    not_checked: Sequence[str]


class _Findings(TypedDict):
    findings: list[BreachSummary | FindingRow]
    audit: AuditCounts
    origin: str | None


class _Coverage(TypedDict):
    sealed_at: datetime | None
    sealed: ExtentSummary
    unsealed: dict[str, int]
    brought_along: list[str]
    other_run_ids: list[str]
    other_budget_keys: list[str]
    secrets: int
    content_confirmed: int
    content_unchecked: int
    has_content: bool
    period: dict[str, datetime | None] | None
    completeness: Completeness | None
    other_audit: AuditCounts
    unaudited: list[str]
    not_checked: list[str]


class BundleSummary(_Findings, _Coverage):
    verified: bool
    signature_checked: bool


class ExportSummary(_Findings, _Coverage):
    """A new bundle, checked without a key."""

    bundle: Path
    runs: int


def seal_summary(checkpoint: Path, sealing: Sealing) -> SealSummary:
    return {
        "checkpoint": checkpoint,
        "sealed_at": sealing.sealed_at,
        "added": extent_summary(sealing.added),
        "sealed": extent_summary(sealing.sealed),
        "findings": [],
    }


def verification_summary(result: Verification) -> VerificationSummary:
    return {
        "verified": not result.findings,
        "key": result.key,
        "findings": breach_summaries(result.findings),
        "sealed_at": result.sealed_at,
        "sealed": extent_summary(result.sealed) if result.sealed else None,
        "newer": extent_summary(result.newer) if result.newer else None,
        "not_checked": result.not_checked,
    }


def bundle_summary(check: BundleCheck) -> BundleSummary:
    return {
        "verified": check.is_proven,
        **_findings(check),
        "signature_checked": check.signature_checked,
        **_coverage(check),
    }


def export_summary(bundle: Path, runs: int, check: BundleCheck) -> ExportSummary:
    return {"bundle": bundle, "runs": runs, **_findings(check), **_coverage(check)}


def breach_summaries(breaches: Iterable[Breach]) -> list[BreachSummary]:
    return [
        {"kind": kind, "detail": detail, "run_id": run_id, "version": version}
        for kind, detail, run_id, version in breaches
    ]


def bundle_gaps(check: BundleCheck) -> list[str]:
    """What the check of a bundle cannot prove."""
    gaps = [
        "anything that was recorded after the seal"
        if check.completeness in ("whole", "up_to_seal")
        else "that the ledger has no other runs, and no later events of these",
        "that the usage, prices and times which were recorded were true",
    ]
    if check.brought_along if check.completeness == "old_bundle" else check.unaudited:
        gaps.append("the decisions and tallies in the streams that came along for the audit")
    if check.audit.open_runs:
        gaps.append(f"the ending of {counted(check.audit.open_runs, 'open run')}")
    if check.audit.imported_runs:
        gaps.append("any decision or charge in an imported run, where no limit was enforced")
    if check.content_unchecked:
        values = counted(check.content_unchecked, "value")
        gaps.append(f"{values} marked as redacted or cut, or too large to put together")
    if not check.secrets:
        gaps.append("content: none is included")
    elif check.completeness == "old_bundle" or check.content_unrecorded:
        gaps.append("that no content was left out")
    return gaps


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def extent_summary(extent: Extent) -> ExtentSummary:
    return {"runs": extent.runs, "other_streams": extent.other_streams, "events": extent.events}


def _findings(check: BundleCheck) -> _Findings:
    return {
        "findings": [*breach_summaries(check.findings), *map(finding_row, check.audit_findings)],
        "audit": check.audit.totals,
        "origin": check.origin,
    }


def _coverage(check: BundleCheck) -> _Coverage:
    return {
        "sealed_at": check.sealed_at,
        "sealed": extent_summary(check.sealed),
        "unsealed": check.unsealed,
        "brought_along": check.brought_along,
        "other_run_ids": check.other_run_ids,
        "other_budget_keys": check.other_budget_keys,
        "secrets": check.secrets,
        "content_confirmed": check.content_confirmed,
        "content_unchecked": check.content_unchecked,
        "has_content": check.has_content,
        "period": check.period.model_dump() if check.period else None,
        "completeness": None if check.findings else check.completeness,
        "other_audit": check.other_audit.totals,
        "unaudited": check.unaudited,
        "not_checked": bundle_gaps(check),
    }
