"""What a seal, a checkpoint and a bundle prove, and what they do not."""

from collections.abc import Iterator, Sequence

from cli.terminal import EXIT_FINDING, heading, paragraph, say, say_json
from cli.views.audit import say_finding
from cli.views.formats import counted, moment
from ledger.evidence.scope import scope, some_of
from ledger.evidence.summaries import breach_summaries, bundle_gaps
from ledger.evidence.verify_bundle import BundleCheck
from ledger.evidence.verify_ledger import Extent, Verification
from ledger.log.streams import is_run
from ledger.queries.audit import finding_row
from projections.evidence.seals import Breach

_MOST_FINDINGS = 50


def extent(of: Extent) -> str:
    streams = [
        counted(number, noun)
        for number, noun in ((of.runs, "run"), (of.other_streams, "other stream"))
        if number
    ]
    events = counted(of.events, "event")
    return f"{events} in {' and '.join(streams)}" if streams else events


def say_breaches(findings: Sequence[Breach]) -> None:
    for kind, detail, stream, version in findings[:_MOST_FINDINGS]:
        place = "Bundle" if kind in ("altered_bundle", "incomplete") else "Checkpoint"
        if stream is not None:
            place = f"{'Run' if is_run(stream) else 'Stream'} {stream}"
        say(f"{place}{f', event {version}' if version else ''}: {kind}", "red", bold=True)
        paragraph(detail, "  ")
        say()
    if len(findings) > _MOST_FINDINGS:
        say(f"And {len(findings) - _MOST_FINDINGS:,} more, which --json lists.")
        say()


def say_refusal(findings: Sequence[Breach], verdict: str, as_json: bool) -> int:
    if as_json:
        say_json({"findings": breach_summaries(findings)})
    else:
        say_breaches(findings)
        paragraph(verdict, colour="red")
    return EXIT_FINDING


def say_verification(result: Verification) -> None:
    say_breaches(result.findings)
    sealed = ""
    if result.sealed and result.sealed_at:
        sealed = f"sealed by {moment(result.sealed_at)}: {extent(result.sealed)}"
    if not result.findings:
        paragraph(f"Verified. The ledger holds all that was {sealed or 'sealed'}.", colour="green")
    elif result.findings[0].run_id is None:
        paragraph(
            "Not verified, and no event was compared. Check that the key, the checkpoint and the "
            "ledger belong together.",
            colour="red",
        )
    else:
        among = f" in what was {sealed}" if sealed else ""
        paragraph(f"Not verified. {counted(len(result.findings), 'finding')}{among}.", colour="red")
        paragraph("Keep this checkpoint, and try it on your backups to find one that is whole.")
    if result.newer and result.newer.events:
        paragraph(f"Newer than the checkpoint, and so not proven: {extent(result.newer)}.")
    elif result.newer:
        say("Nothing is newer than the checkpoint.")
    if not result.findings:
        _say_gaps(result.not_checked)


def held_words(check: BundleCheck) -> str:
    if check.secrets:
        return f"the content and secret of {counted(check.secrets, 'run')}"
    return "no content or secret (names, tags and numbers are in the events)"


def contents_words(check: BundleCheck, *, content: bool) -> Iterator[str]:
    """What a new bundle lacks of what was asked for, and what it holds besides."""
    if content and check.is_clean and (erased := check.audit.runs - check.secrets):
        yield f"The content of {counted(erased, 'run')} was erased, so it is not there."
    if streams := check.brought_along:
        along = counted(len(streams), "other stream")
        yield f"It also holds {along}, with limits or for the audit: {some_of(streams)}"
    if others := check.other_run_ids:
        named = counted(len(others), "other run")
        yield f"That reveals ids and usage of {named}: {some_of(others)}"


def other_tenants_words(check: BundleCheck) -> str | None:
    if not (keys := check.other_budget_keys):
        return None
    return (
        "It reveals the overrides, their notes or the earlier spending of other users, routes "
        f"or tag values: {some_of(keys)}. For one tenant alone, use `report` with a filter."
    )


def say_bundle_findings(check: BundleCheck) -> None:
    say_breaches(check.findings)
    # The audit would only say again, less clearly, what is wrong with a damaged stream.
    damaged = {finding.run_id for finding in check.findings if finding.kind != "altered_content"}
    for finding in check.audit_findings:
        if finding.run_id not in damaged:
            say_finding(finding_row(finding))
            say()


def say_bundle(check: BundleCheck) -> None:
    say_bundle_findings(check)
    if not check.is_clean:
        paragraph("Not verified. Do not rely on this bundle.", colour="red")
        return
    audit = check.audit
    if check.origin is None:
        verdict = "Not proven: the bundle has no checkpoint, so anyone could have written it."
    elif not check.signature_checked:
        verdict = (
            "Not proven: without --key the signature was not checked, so anyone could have "
            "written this bundle."
        )
    elif check.is_proven:
        verdict = "Verified."
    else:
        verdict = "Only partly proven." if check.sealed.events else "Not proven."
    paragraph(f"{verdict} {scope(check)}", colour="green" if check.is_proven else "yellow")
    say_coverage(check)
    if check.signature_checked and check.unsealed:
        paragraph("Ask for a bundle that was exported against a newer checkpoint.")
    paragraph(
        f"The chains are whole, and the audit confirmed {audit.confirmed:,} of "
        f"{counted(audit.runs, 'run')} and {audit.confirmed_halts:,} of "
        f"{counted(audit.halts, 'halt')}."
    )
    if (others := check.other_audit).runs:
        paragraph(
            f"It also confirmed {counted(others.runs, 'run')} that came along, with "
            f"{counted(others.halts, 'halt')}."
        )
    if check.content_confirmed:
        paragraph(f"Content matches its digest for {counted(check.content_confirmed, 'value')}.")
    _say_gaps(bundle_gaps(check))


def say_coverage(check: BundleCheck) -> None:
    if check.sealed_at is None:
        return
    paragraph(f"Covered by the seal of {moment(check.sealed_at)}: {extent(check.sealed)}.")
    if check.unsealed:
        events = counted(sum(check.unsealed.values()), "event")
        paragraph(
            f"Newer than the seal or else outside it, and so not proven: {events} of "
            f"{some_of(check.unsealed)}."
        )


def _say_gaps(gaps: Sequence[str]) -> None:
    heading("What this could not check")
    for gap in gaps:
        paragraph(gap, "  - ")
