"""Whether a source's run is one that the ledger has, and which of its steps are news."""

from collections import Counter
from typing import NamedTuple, TypeVar

from ledger.importers.source_run import SourceRun, SourceStep
from ledger.importers.stream_ids import start_of
from ledger.importers.to_events import StepRecorder
from ledger.log.imported_rows import StoredImport
from ledger.log.statements import RowChanges
from projections.events import StepImported
from projections.values import label

T = TypeVar("T")


class Difference(NamedTuple):
    """How a source's run differs from the copy that the ledger has."""

    extra_steps: int  # below zero for an older, shorter copy
    corrected: dict[int, str | None]  # each step that changed, with its `counted_in`
    steps: dict[int, SourceStep]  # the changed and the extra ones, by their number in the ledger


def compare(stored: StoredImport, run: SourceRun, recorder: StepRecorder) -> Difference | None:
    """None if they are different runs."""
    corrected, shared = {}, min(stored.steps, len(run.steps))
    # A more general reader saw the same replies, but no usage, and the results in another way.
    is_reread = stored.source.format != run.format
    for versions, step in zip(stored.versions(), run.steps, strict=False):
        old = versions[-1]
        new = recorder.event(old.step, step, old.counted_in, RowChanges())
        # A lone step has no earlier one to vouch for it, so its results must agree too.
        if not _is_same_call(old, new, results_may_change=is_reread or old.step == shared > 1):
            return None
        is_better = run.meets_totals or (is_reread and len(versions) == 1)
        is_proven = is_better and _tokens(new) != _tokens(old)
        is_last = new.step == len(run.steps)
        if is_proven or is_news(versions, new, step, recorder, may_be_cut_short=is_last):
            corrected[old.step] = old.counted_in
    extra_steps = len(run.steps) - stored.steps
    steps = dict(enumerate(run.steps, start=1))
    return Difference(
        extra_steps, corrected if extra_steps >= 0 and not run.is_excerpt else {}, steps
    )


def is_news(
    versions: list[StepImported],
    new: StepImported,
    step: SourceStep,
    recorder: StepRecorder,
    *,
    may_be_cut_short: bool,
) -> bool:
    """Whether `new`, the event for `step`, adds to the versions that the ledger has of it."""
    old = versions[-1]
    # A cost that the provider stated is added only as the step is priced.
    if new.cost_micros is None and not old.rates and old.cost_micros is not None:
        new = new.model_copy(update={"cost_micros": step.stated_micros})
    if new.cost_micros is not None and not old.counted_in and step.embeddings:
        new = new.model_copy(
            update={"cost_micros": new.cost_micros + recorder.embedding_micros(step)}
        )
    if _as_read(old) == _as_read(new):
        return old.cost_micros is None and recorder.priced(new, step).cost_micros is not None
    is_older = _knows_less(new, old, may_be_cut_short=may_be_cut_short)
    return not is_older and _as_read(new) not in map(_as_read, versions)


def may_be_erased(stored: StoredImport, run: SourceRun) -> bool:
    """Digests cannot be compared without the secret, so the tools' names are all there is."""
    if run.may_be_a_part or start_of(run) is not None:  # the same identity, and start
        return True
    last = min(stored.steps, len(run.steps))
    for (*_, old), step in zip(stored.versions(), run.steps, strict=False):
        was = Counter(tool.name for tool in old.tools)
        now = Counter(label(tool.name) for tool in step.tools)
        if was != now and not (old.step == last and _one_holds_the_other(was, now)):
            return False
    return True


def agree(one: object, other: object) -> bool:
    return one is None or other is None or one == other


def _as_read(step: StepImported) -> dict[str, object]:
    """Without what the import added, so that a later price list changes no known cost."""
    stated = None if step.rates else step.cost_micros
    added = {"at": None, "inexact": (), "rates": None, "embedding_micros": 0}
    return vars(step) | added | {"cost_micros": stated}


def _tokens(step: StepImported) -> tuple[int | None, int | None]:
    return step.input_tokens, step.output_tokens


def _is_same_call(old: StepImported, new: StepImported, *, results_may_change: bool) -> bool:
    if old.request_id and new.request_id:
        return old.request_id == new.request_id
    if not all(agree(getattr(old, n), getattr(new, n)) for n in ("model", "reply", "started_at")):
        return False
    calls = [Counter((tool.name, tool.arguments) for tool in s.tools) for s in (old, new)]
    results = [Counter(tool.fingerprint for tool in s.tools if tool.result) for s in (old, new)]
    return _one_holds_the_other(*calls) and (results_may_change or _one_holds_the_other(*results))


def _one_holds_the_other(one: Counter[T], other: Counter[T]) -> bool:
    return one <= other or other <= one


def _knows_less(new: StepImported, old: StepImported, *, may_be_cut_short: bool) -> bool:
    def progress(step: StepImported) -> tuple[float, ...]:
        answered = sum(tool.result is not None for tool in step.tools)
        known = (step.reply, step.input_tokens, step.output_tokens)
        # These two grow while a reply is being written.
        growing = step.output_tokens or 0, step.finished_at.timestamp() if step.finished_at else 0
        parts = len(step.tools), answered, *(part is not None for part in known)
        return parts + growing if may_be_cut_short else parts

    return any(now < before for now, before in zip(progress(new), progress(old), strict=True))
