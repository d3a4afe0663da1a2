"""Propose limits for one kind of work from its good runs, each number with its arithmetic.

A limit that the history cannot support is left out, with the cause.
"""

from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from math import ceil
from statistics import median_low  # the p50 of `stats`
from typing import NamedTuple

from projections.charges import project
from projections.durations import MILLISECOND, format_duration
from projections.limits import Limits
from projections.measures import Measures
from projections.money import format_dollars
from projections.requests import ModelRequest
from projections.values import MAX_TOTAL, saturate

LEAST_RUNS = 10
_LEAST_CAP = 256


class Targets(NamedTuple):
    latency: timedelta | None = None
    cost_multiple: Decimal = Decimal(3)


class ProposedLimit(NamedTuple):
    limit: str
    value: int | str | None  # as haltledger.toml takes it. None is left out.
    reason: str


@dataclass
class Sample:
    """The runs that advice rests on."""

    steps: list[int] = field(default_factory=list)
    step_times_ms: list[int] = field(default_factory=list)
    costs_micros: list[int] = field(default_factory=list)
    longest_reply: int | None = None
    # The largest of each kind. Which is dearest depends on the cap, which is not yet chosen.
    requests: dict[tuple[str, int | None, int], ModelRequest] = field(default_factory=dict)
    dearest_unprojected_micros: int = 0

    @property
    def runs(self) -> int:
        return len(self.steps)

    def add(self, run: Measures) -> None:
        self.steps.append(run.steps)
        self.step_times_ms += run.step_times_ms
        if run.cost_micros is not None:
            self.costs_micros.append(run.cost_micros)
        if run.longest_reply is not None:
            self.longest_reply = max(self.longest_reply or 0, run.longest_reply)
        for request in run.requests:
            kind = request.model, request.output_cap, request.choices
            if request.input_tokens >= self.requests.get(kind, request).input_tokens:
                self.requests[kind] = request
        self.dearest_unprojected_micros = max(
            self.dearest_unprojected_micros, run.dearest_unprojected_micros
        )


@dataclass
class Workload:
    """The runs of one route, or of one name."""

    is_route: bool = False
    runs: int = 0
    good: Sample = field(default_factory=Sample)
    unjudged: Sample = field(default_factory=Sample)  # imported from a source with no outcomes

    def add(self, run: Measures) -> None:
        self.runs += 1
        if run.succeeded:
            self.good.add(run)
        elif run.succeeded is None and run.is_imported:
            self.unjudged.add(run)


def advise(work: Workload, targets: Targets) -> tuple[str, list[ProposedLimit]]:
    """The route's `why`, and its limits. With too little history there are none."""
    if work.good.runs >= LEAST_RUNS:
        sample, why = (
            work.good,
            f"From the {work.good.runs:,} of {work.runs:,} runs that succeeded.",
        )
    elif work.unjudged.runs >= LEAST_RUNS:
        sample = work.unjudged
        why = f"From {sample.runs:,} imported runs, taken as good: they record no outcome."
    else:
        succeeded = f"{work.good.runs} of {work.runs:,} succeeded"
        return f"Too little history: {succeeded}, and advice needs {LEAST_RUNS}.", []
    cap = _output_cap(sample)
    cost = _cost(sample, targets.cost_multiple, cap)
    return why, [_steps(sample, targets.latency), _active_time(targets.latency), cost, cap]


def _steps(sample: Sample, latency: timedelta | None) -> ProposedLimit:
    longest = max(sample.steps)
    roomy = max(1, ceil(longest * 1.5))
    by_history = f"1.5 x the longest good run ({longest:,})"
    if latency is None:
        return ProposedLimit("max_steps", roomy, by_history)
    step_ms = median_low(sample.step_times_ms) if len(sample.step_times_ms) >= LEAST_RUNS else 0
    if not step_ms:
        return ProposedLimit(
            "max_steps", roomy, f"{by_history}; too few steps have a measured time"
        )
    latency_ms = latency // MILLISECOND
    fitting = latency_ms // step_ms
    sum_ = f"{format_duration(latency_ms)} / {format_duration(step_ms)}, the median step"
    # Quick steps are no reason to let a runaway go on for thousands.
    if fitting > (most := max(roomy, Limits().max_steps)):
        source = by_history if most == roomy else "the built-in default"
        return ProposedLimit("max_steps", most, f"{source}; {sum_}, would allow {fitting:,}")
    return ProposedLimit("max_steps", max(1, fitting), sum_ if fitting else f"{sum_}, is under one")


def _active_time(latency: timedelta | None) -> ProposedLimit:
    if latency is None:
        return ProposedLimit("max_active_time", None, "give a target, such as --latency 30s")
    return ProposedLimit(
        "max_active_time", format_duration(latency // MILLISECOND), "the latency target"
    )


def _output_cap(sample: Sample) -> ProposedLimit:
    limit, longest = "max_output_tokens_per_call", sample.longest_reply
    if longest is None:
        return ProposedLimit(limit, None, "no reply has its usage recorded")
    cap = saturate(_LEAST_CAP * max(1, ceil(Fraction(2 * longest, _LEAST_CAP))))
    return ProposedLimit(limit, cap, f"2 x the longest reply ({longest:,}), rounded up")


def _cost(sample: Sample, multiple: Decimal, cap: ProposedLimit) -> ProposedLimit:
    if unpriced := sample.runs - len(sample.costs_micros):
        cause = f"{unpriced:,} of the {sample.runs:,} runs made a call of unknown cost"
        return ProposedLimit("max_cost", None, f"{cause}; it takes usage and a price for each call")
    if not (median := median_low(sample.costs_micros)):
        return ProposedLimit("max_cost", None, "the median run cost nothing")
    if cap.value is None:
        return ProposedLimit("max_cost", None, "it needs an output cap")
    capped = Limits(max_output_tokens_per_call=cap.value)
    holds = (project(request, capped).cost_micros or 0 for request in sample.requests.values())
    held, recorded = max(holds, default=0), sample.dearest_unprojected_micros
    room = max(held, recorded)
    micros = min(_rounded_up(ceil(Fraction(multiple) * median) + room), MAX_TOTAL)
    return ProposedLimit(
        "max_cost",
        format_dollars(micros).removeprefix("$").replace(",", ""),
        f"{multiple:f} x the median run ({format_dollars(median)}) + room for the last call "
        f"({format_dollars(room)}, the "
        f"{'largest projection' if held >= recorded else 'dearest recorded'}), "
        "rounded up",
    )


def _rounded_up(number: int) -> int:
    """Round up to two significant digits."""
    unit: int = 10 ** max(0, len(str(number)) - 2)
    return ceil(Fraction(number, unit)) * unit
