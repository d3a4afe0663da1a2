"""Add up the verdicts of what-if, in constant space. Unknown stays apart from zero."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TypedDict

from projections.values import saturate
from projections.whatif.trial import WhatIf


class ReasonCounts(TypedDict):
    halts: int
    succeeded: int
    without_outcome: int


class WhatIfSummary(TypedDict):
    """The totals as they are shown. A saving is None if it is unknown for any run."""

    runs: int
    same: int
    halts: int
    unknown: int
    halts_succeeded: int
    halts_without_outcome: int
    unknown_succeeded: int
    steps_saved: int
    tokens_saved: int | None
    known_tokens_saved: int
    runs_with_unknown_tokens: int
    cost_saved_micros: int | None
    known_cost_saved_micros: int
    runs_with_unknown_cost: int
    reasons: dict[str, ReasonCounts]
    notes: dict[str, int]


@dataclass
class Saving:
    """A sum over runs, and how many of them have an unknown part in it."""

    known: int = 0
    unknown_runs: int = 0

    def add(self, amount: int | None) -> None:
        self.known = saturate(self.known + (amount or 0))
        self.unknown_runs += amount is None

    @property
    def total(self) -> int | None:
        return None if self.unknown_runs else self.known


@dataclass
class WhatIfTotals:
    """The verdicts on many runs, counted. Savings are those of the runs that would halt."""

    outcomes: Counter[tuple[str, bool | None]] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)
    reason_outcomes: Counter[tuple[str, bool | None]] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    steps_saved: int = 0
    tokens: Saving = field(default_factory=Saving)
    micros: Saving = field(default_factory=Saving)

    def add(self, result: WhatIf) -> None:
        self.outcomes[result.verdict, result.succeeded] += 1
        self.notes.update(result.notes)
        if result.verdict == "halts" and result.reason is not None:
            self.reasons[result.reason] += 1
            self.reason_outcomes[result.reason, result.succeeded] += 1
            self.steps_saved += result.steps_saved or 0
            self.tokens.add(result.tokens_saved)
            self.micros.add(result.cost_saved_micros)

    def summary(self) -> WhatIfSummary:
        outcomes = self.outcomes

        def runs_with(verdict: str) -> int:
            return sum(outcomes[verdict, succeeded] for succeeded in (True, False, None))

        return {
            "runs": outcomes.total(),
            "same": runs_with("same"),
            "halts": runs_with("halts"),
            "unknown": runs_with("unknown"),
            "halts_succeeded": outcomes["halts", True],
            "halts_without_outcome": outcomes["halts", None],
            "unknown_succeeded": outcomes["unknown", True],
            "steps_saved": self.steps_saved,
            "tokens_saved": self.tokens.total,
            "known_tokens_saved": self.tokens.known,
            "runs_with_unknown_tokens": self.tokens.unknown_runs,
            "cost_saved_micros": self.micros.total,
            "known_cost_saved_micros": self.micros.known,
            "runs_with_unknown_cost": self.micros.unknown_runs,
            "reasons": {
                reason: {
                    "halts": halts,
                    "succeeded": self.reason_outcomes[reason, True],
                    "without_outcome": self.reason_outcomes[reason, None],
                }
                for reason, halts in self.reasons.most_common()
            },
            "notes": dict(self.notes),
        }
