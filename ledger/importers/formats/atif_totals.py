"""Converters fill a trajectory's metrics in different ways. Its own totals tell which."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from ledger.importers.formats.common import include_cache
from ledger.importers.formats.json_node import Node, cost_micros
from ledger.importers.source_run import USAGE_FIELDS, SourceRun, SourceStep
from ledger.importers.totals import bill_on_last_step, check_totals, contradictions
from ledger.providers.base import dig


def fit_to_final_metrics(run: SourceRun, children: list[SourceRun], trajectory: Node) -> None:
    """Choose the reading of the steps that adds up to the totals, or else warn."""
    final = trajectory["final_metrics"]
    total = SourceStep(
        input_tokens=final["total_prompt_tokens"].count() or None,
        cached_input_tokens=final["total_cached_tokens"].count() or None,
        output_tokens=final["total_completion_tokens"].count() or None,
        cost_micros=cost_micros(final["total_cost_usd"]),
    )
    include_cache(total)
    theirs = [step for child in children for step in child.steps]
    has_usage = any(s.input_tokens or s.output_tokens or s.cost_micros for s in run.steps + theirs)
    if not has_usage and not _names_other_files(trajectory):
        if total.input_tokens or total.output_tokens or total.cost_micros:
            bill_on_last_step(run, total)
        return
    stated = {"input_tokens": total.input_tokens, "output_tokens": total.output_tokens}
    if any(step.cost_micros for step in run.steps):  # if none has, their tokens are priced
        stated["cost_micros"] = total.cost_micros
    for steps, warning in _readings(run.steps):
        if not contradictions(steps, **stated) or not contradictions(steps + theirs, **stated):
            run.steps, run.meets_totals = steps, any(stated.values())
            if warning:
                run.warn(f"{warning}, since only then do they add up to the file's totals")
            return
    check_totals(run, **stated)
    if _names_other_files(trajectory):
        run.warn("its totals may include the trajectories that it refers to; import their folder")


def _names_other_files(trajectory: Node) -> bool:
    results = (
        r for step in trajectory["steps"].items() for r in step["observation"]["results"].items()
    )
    references = (one for result in results for one in result["subagent_trajectory_ref"].spread())
    return any(dig(one.value, "trajectory_path") for one in references)


def _readings(steps: list[SourceStep]) -> Iterator[tuple[list[SourceStep], str | None]]:
    yield steps, None
    yield [_with_cache(step) for step in steps], None
    once = [
        _less(now, was) if _counts(now) == _counts(was) else now for was, now in pairwise(steps)
    ]
    yield [steps[0], *once], "steps that repeat the usage before them were taken for one reply"
    apart = [_less(now, was) for was, now in pairwise(steps)]
    if all(count >= 0 for step in apart for count in _counts(step)):
        yield [steps[0], *apart], "the steps' usage was taken for running totals"


def _with_cache(step: SourceStep) -> SourceStep:
    return replace(step, input_tokens=step.input_tokens and step.input_tokens + step.cache_tokens)


def _counts(step: SourceStep) -> list[int]:
    return [getattr(step, name) or 0 for name in USAGE_FIELDS]


def _less(step: SourceStep, earlier: SourceStep) -> SourceStep:
    rest = replace(step)
    for name, count in zip(USAGE_FIELDS, _counts(earlier), strict=True):
        if getattr(step, name) is not None:
            setattr(rest, name, getattr(step, name) - count)
    return rest
