import json
from itertools import groupby

from ledger.importers.detect import read_file


def total(steps, field):
    known = [getattr(step, field) for step in steps if getattr(step, field) is not None]
    return sum(known) if known else None


def longest(values):
    return max((len(list(group)) for value, group in groupby(values) if value), default=0)


def figures(run):
    tools = [tool for step in run.steps for tool in step.tools]
    calls = [
        (tool.name, tool.arguments.value(), tool.result) if tool.result else object()
        for tool in tools
    ]
    failures = [bool(tool.failed) for tool in tools]
    fours = zip(calls, calls[1:], calls[2:], calls[3:], strict=False)
    return {
        "id": run.source_id,
        "model_calls": len(run.steps),
        "tool_calls": len(tools),
        "failed_tool_calls": sum(failures) if run.marks_failures else None,
        "input_tokens": total(run.steps, "input_tokens"),
        "cached_read_tokens": total(run.steps, "cached_input_tokens"),
        "output_tokens": total(run.steps, "output_tokens"),
        "longest_streak": longest(calls),
        "abab": any(a == c != b == d for a, b, c, d in fours),
        "longest_failure_streak": longest(failures) if run.marks_failures else None,
        "stop_reason": run.stop_reason,
    }


def test_public_logs_give_their_known_figures_and_distinct_identities(corpus):
    identities = []
    for name, expected in json.loads((corpus / "expected.json").read_text())["runs"].items():
        runs = read_file(corpus / name)
        found = [figures(run) for run in runs]
        assert found == [{key: one[key] for key in found[0]} for one in expected["per_run"]], name
        assert {run.format for run in runs} == {expected["format"]}
        identities += [run.identity for run in runs]
    assert len(set(identities)) == len(identities) > 0


def test_public_logs_of_other_programs_give_their_known_totals_and_no_warning(corpus):
    folder = corpus / "more-runs"
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        runs = read_file(folder / name)
        found = figures(runs[0]) | {"runs": len(runs)}
        assert ({key: found[key] for key in expected}, runs[0].warnings) == (expected, []), name
