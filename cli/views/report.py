"""A report's verdict, in a sentence or two."""

from cli.views.formats import counted
from ledger.report.build import Verdict


def verdict_words(verdict: Verdict) -> str:
    if verdict["passed"] and not verdict["runs"]:
        return "No run was selected, so there is no verdict."
    audited, sealed = verdict["findings"]["count"], verdict["checkpoint"]
    found = f"{counted(audited, 'finding')} in the audit" if audited else "No findings in the audit"
    if sealed:
        found += f", and {sealed['findings']['count'] or 'none'} against the checkpoint"
    return (
        f"{found}. Confirmed {verdict['confirmed_halts']:,} of "
        f"{counted(verdict['halts'], 'halt')}, in {counted(verdict['runs'], 'run')}."
    )
