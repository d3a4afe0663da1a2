"""Match a source's steps to a stored run's by their ids, where their places cannot be trusted.

A trace comes in parts and in any order, a mended file has a step that the damaged one lacked, and
the ledger may hold one call as two steps. Stored steps keep their numbers, and others are added.
"""

from collections.abc import Collection

from ledger.importers.dedupe import Difference, is_news
from ledger.importers.source_run import SourceRun, SourceStep
from ledger.importers.to_events import StepRecorder
from ledger.log.imported_rows import StoredImport
from ledger.log.statements import RowChanges
from projections.events import StepImported
from projections.values import label


def ids_of(step: SourceStep) -> set[str]:
    return {label(one) for one in (step.call_id, *step.other_ids) if one}


def stored_ids(stored: StoredImport) -> list[str | None]:
    return [step.request_id for *_, step in stored.versions()]


def has_moved_steps(stored: StoredImport, run: SourceRun) -> bool:
    """Whether one has all the calls of the other, but not in the same places. A fork has not."""
    new = [step.call_id and label(step.call_id) for step in run.steps]
    if not all(new) or not all(old := stored_ids(stored)):
        return False
    is_in_place = old[: len(new)] == new[: len(old)]
    if set(old) <= set(new):
        return not is_in_place or len(old) > len(new)
    return set(new) < set(old) and not is_in_place


def compare_by_id(
    stored: StoredImport, run: SourceRun, recorder: StepRecorder, elsewhere: Collection[str | None]
) -> Difference:
    """`elsewhere` are the ids in other stored parts of this run, which are not added again."""
    places = {one: at for at, step in enumerate(run.steps) for one in ids_of(step)}
    known = set(stored_ids(stored))
    unplaced = {
        at: step
        for at, step in enumerate(run.steps)
        if not any(one in known or one in elsewhere for one in ids_of(step))
    }
    placed: set[int] = set()
    corrected: dict[int, str | None] = {}
    steps: dict[int, SourceStep] = {}
    for versions in stored.versions():
        old = versions[-1]
        if old.counted_in == stored.run_id:
            continue
        at = places.get(old.request_id or "")
        if at is None and old.request_id not in run.not_calls:
            # What stands around a stored call is a total or another library's record of it.
            unplaced = {at: step for at, step in unplaced.items() if not _wraps(step, old)}
        elif at is None or at in placed:
            corrected[old.step], steps[old.step] = stored.run_id, _repeat(old)
        else:
            placed.add(at)
            new = recorder.event(old.step, step := run.steps[at], old.counted_in, RowChanges())
            may_grow = not run.may_be_a_part  # a span is exported only when it has ended
            if is_news(versions, new, step, recorder, may_be_cut_short=may_grow):
                corrected[old.step], steps[old.step] = old.counted_in, step
    steps.update(enumerate(unplaced.values(), start=stored.steps + 1))
    return Difference(len(unplaced), corrected, steps)


def _wraps(step: SourceStep, old: StepImported) -> bool:
    if not (step.started_at and step.finished_at and old.started_at and old.finished_at):
        return False
    if not (step.started_at < old.started_at and old.finished_at <= step.finished_at):
        return False
    # Two ids from the provider are two replies.
    is_other_reply = step.call_id not in step.other_ids and not _is_span_id(old, step)
    usage = step.input_tokens, step.output_tokens
    is_alike = bool(step.input_tokens) and usage == (old.input_tokens, old.output_tokens)
    return step.is_total or (is_alike and not is_other_reply)


def _is_span_id(old: StepImported, step: SourceStep) -> bool:
    traces = tuple(one.rpartition("-")[0] for one in step.other_ids)
    return (old.request_id or "").startswith(traces)


def _repeat(old: StepImported) -> SourceStep:
    """What is left of a step that another step of its run stands for."""
    return SourceStep(
        old.model, call_id=old.request_id, started_at=old.started_at, finished_at=old.finished_at
    )
