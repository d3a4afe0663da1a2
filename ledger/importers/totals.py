"""Check a run's steps against the totals that its file states."""

from collections.abc import Iterable, Sequence

from ledger.importers.source_run import USAGE_FIELDS, SourceRun, SourceStep

_WORDS = {
    "model_calls": "model calls",
    "input_tokens": "input tokens",
    "output_tokens": "output tokens",
    "cost_micros": "micro-dollars",
}


def contradictions(steps: Sequence[SourceStep], **stated: int | None) -> list[str]:
    """Each stated total that the steps do not add up to. With none, a reading is borne out."""
    found = []
    for name, total in stated.items():
        parts = [part for part in _parts(steps, name) if part is not None]
        # Each step's cost was rounded up on its own.
        slack = len(parts) if name == "cost_micros" else 0
        # Writers leave a total at 0 when they do not keep it.
        if total and abs(sum(parts) - total) > slack:
            ours = f"add up to {sum(parts):,}" if parts else "give none"
            found.append(f"{total:,} {_WORDS[name]}, but its steps {ours}")
    return found


def check_totals(run: SourceRun, **stated: int | None) -> None:
    """Warn of totals that the run's steps contradict. The keywords are those of `_WORDS`."""
    if found := contradictions(run.steps, **stated):
        run.warn(f"the file states {'; and '.join(found)}; the steps were imported as they are")


def bill_on_last_step(run: SourceRun, total: SourceStep) -> None:
    """Keep usage that a file gives only for the whole run. The other steps then have none."""
    *earlier, last = run.steps
    for name in (*USAGE_FIELDS, "stated_micros"):
        if (count := getattr(total, name)) is not None and not getattr(last, name):
            setattr(last, name, count)
            for step in earlier:
                setattr(step, name, getattr(step, name) or 0)
    last.variant, last.shares, last.summed_calls = total.variant, total.shares, len(run.steps)
    if earlier:
        run.warn("usage is given once for all its steps, so the last step bears all of it")


def _parts(steps: Sequence[SourceStep], name: str) -> Iterable[int | None]:
    if name == "model_calls":
        return [len(steps)]
    return (getattr(step, name) for step in steps)
