"""A run that another program logged. It is recorded here, but no limit was enforced on it.

Its stream is a `run.started` with a `source`, and then the events below. Importing a file again
appends only the steps that are new or have changed, and the latest event for a step stands.
What the source does not say is None, never zero.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import reduce
from typing import NamedTuple, TypedDict

from projections import events as ev
from projections.charges import Charge, charge_answer
from projections.durations import MILLISECOND
from projections.money import Rates, Usage
from projections.state import InconsistentLog
from projections.values import MAX_TOTAL, saturate

# The first three limits cannot be off, so they are out of reach.
NO_LIMITS = dict.fromkeys(
    ("max_steps", "max_consecutive_tool_failures", "loop_threshold"), MAX_TOTAL
)

_NO_HOLD = Charge(basis="held", input_tokens=0, output_tokens=0, cost_micros=None)


class ImportedFigures(TypedDict):
    active_ms: None
    elapsed_ms: int | None
    failed_tool_calls: int | None
    input_tokens: int | None
    cached_input_tokens: int | None
    output_tokens: int | None
    cost_micros: int | None
    steps: int
    model_calls: int
    tool_calls: int
    reported_micros: int
    estimated_micros: int
    held_micros: int
    unpriced_calls: int


class ImportedTotals(NamedTuple):
    """The sums over an imported run's steps.

    A total is None unless every step records its part. Writers may leave out a cache of zero.
    """

    failed_tool_calls: int | None
    steps: int = 0
    tool_calls: int = 0
    input_tokens: int | None = None
    cached_input_tokens: int | None = None
    output_tokens: int | None = None
    priced_micros: int = 0
    unpriced_calls: int = 0
    started_at: datetime | None = None
    finished_at: datetime | None = None

    @classmethod
    def of(cls, source: ev.Source, steps: Iterable[ev.StepImported] = ()) -> "ImportedTotals":
        return reduce(cls.after, steps, cls(0 if source.marks_failures else None))

    def after(self, step: ev.StepImported) -> "ImportedTotals":
        times = list(filter(None, (self.started_at, self.finished_at, *first_and_last_time(step))))
        failed = self.failed_tool_calls

        def whole(total: int | None, count: int | None) -> int | None:
            is_known = count is not None and (total is not None or not self.steps)
            return _sum_known(total, count) if is_known else None

        return ImportedTotals(
            None if failed is None else failed + sum(bool(tool.failed) for tool in step.tools),
            steps=self.steps + 1,
            tool_calls=self.tool_calls + len(step.tools),
            input_tokens=whole(self.input_tokens, step.input_tokens),
            cached_input_tokens=_sum_known(self.cached_input_tokens, step.cached_input_tokens),
            output_tokens=whole(self.output_tokens, step.output_tokens),
            priced_micros=saturate(self.priced_micros + (step.cost_micros or 0)),
            unpriced_calls=self.unpriced_calls + (step.cost_micros is None),
            started_at=min(times, default=None),
            finished_at=max(times, default=None),
        )

    @property
    def cost_micros(self) -> int | None:
        return None if self.unpriced_calls else self.priced_micros

    @property
    def figures(self) -> ImportedFigures:
        """These totals, under the names that `run_figures` gives those of a live run."""
        start, end = self.started_at, self.finished_at
        return {
            "active_ms": None,  # no source says when it was waiting for a person
            "elapsed_ms": (end - start) // MILLISECOND if start and end else None,
            "steps": self.steps,
            "model_calls": self.steps,
            "tool_calls": self.tool_calls,
            "failed_tool_calls": self.failed_tool_calls,
            "input_tokens": self.input_tokens,
            "cached_input_tokens": self.cached_input_tokens,
            "output_tokens": self.output_tokens,
            "cost_micros": self.cost_micros,
            "reported_micros": self.priced_micros,
            "estimated_micros": 0,
            "held_micros": 0,
            "unpriced_calls": self.unpriced_calls,
        }


@dataclass
class ImportedRun:
    """An imported run as it now stands: the latest event for each step, and its end."""

    latest: dict[int, ev.StepImported] = field(default_factory=dict)
    ending: ev.EndImported | None = None
    corrections: dict[int, ev.CallRepriced] = field(default_factory=dict)  # the latest, by step
    as_imported: dict[int, ev.StepImported] = field(default_factory=dict)  # before any correction

    @classmethod
    def of(cls, events: Iterable[ev.Event]) -> "ImportedRun":
        run = cls()
        for event in events:
            run.take(event)
        return run

    def take(self, event: ev.Event) -> None:
        if isinstance(event, ev.StepImported):
            self.as_imported[event.step] = event
            self.latest[event.step] = repriced(event, self.corrections.get(event.step))
        elif isinstance(event, ev.CallRepriced) and event.call in self.latest:
            self.corrections[event.call] = event
            self.latest[event.call] = repriced(self.as_imported[event.call], event)
        elif isinstance(event, ev.EndImported):
            self.ending = event

    @property
    def steps(self) -> list[ev.StepImported]:
        return [step for _, step in sorted(self.latest.items())]

    def totals(self, source: ev.Source) -> ImportedTotals:
        return ImportedTotals.of(source, self.latest.values())


def records_user_messages(started: ev.RunStarted) -> bool:
    """Whether the run's steps say where the user spoke. A trace's spans do not tell."""
    source = started.source
    return started.rules >= 2 and source is not None and source.format not in ("otlp", "langfuse")


def usage_and_extras(step: ev.StepImported) -> tuple[Usage, Mapping[str, int]] | None:
    """What a step is priced on. None if its source does not give its tokens."""
    if step.input_tokens is None or step.output_tokens is None:
        return None
    usage = Usage(
        input=step.input_tokens,
        output=step.output_tokens,
        cached_input=step.cached_input_tokens or 0,
        cache_write=step.cache_write_tokens or 0,
    )
    long_writes = min(step.long_cache_write_tokens or 0, usage.cache_write)
    extras = {"cache_write_1h": long_writes, "web_searches": step.web_searches}
    return usage, {unit: count for unit, count in extras.items() if count}


def cost_of(usage: Usage, rates: Rates, extras: Mapping[str, int]) -> int | None:
    """What imported usage costs. None if it is impossible, since nothing was held in its place."""
    return charge_answer(_NO_HOLD, usage, rates, extras).cost_micros


def cost_at(step: ev.StepImported, price: Rates) -> int | None:
    """What a step costs at another price, if that can be known."""
    if (counted := usage_and_extras(step)) is None:
        return None
    usage, extras = counted
    own = cost_of(usage, price.with_extras_of(step.rates), extras)
    return None if own is None else own + step.embedding_micros


def repriced(step: ev.StepImported, correction: ev.CallRepriced | None) -> ev.StepImported:
    """The step at its corrected price, which also holds for what a later import adds to it."""
    if correction is None or step.states_its_cost or step.model != correction.model:
        return step
    if (cost_micros := cost_at(step, correction.price)) is None:
        return step
    rates = correction.price.with_extras_of(step.rates)
    return step.model_copy(update={"rates": rates, "cost_micros": cost_micros})


def first_and_last_time(step: ev.StepImported) -> tuple[datetime | None, datetime | None]:
    """The first and the last time that a step and its tools record."""
    times = [step.started_at, step.finished_at]
    times += (time for tool in step.tools for time in (tool.started_at, tool.finished_at))
    return min(filter(None, times), default=None), max(filter(None, times), default=None)


def steps_with(steps: int, event: ev.StepImported) -> int:
    """How many steps a run has after `event`, which is the next one or corrects an earlier one."""
    if event.step > steps + 1:
        raise InconsistentLog(f"step {event.step} cannot follow step {steps}")
    return max(steps, event.step)


def outcome_of(tool: ev.ImportedTool, source: ev.Source) -> str | None:
    """How a tool call went: None while unanswered, and "unmarked" if the source cannot say."""
    if tool.failed:
        return "tool_error"
    if tool.result is None and tool.failed is None:  # a trace can mark a result, and leave it out
        return None
    return "tool_result" if source.marks_failures else "unmarked"


def _sum_known(total: int | None, count: int | None) -> int | None:
    return total if count is None else saturate((total or 0) + count)
