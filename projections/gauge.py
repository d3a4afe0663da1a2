"""What a limit has seen so far, what a request would add, and whether the limit then fires."""

from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from projections.halts import Cause, Halt, Unit
from projections.values import saturate


class Gauge(NamedTuple):
    """One limit at one moment. Most fields are those of the `Halt` that it would become."""

    reason: str
    limit: str
    unit: Unit
    value: int | None  # None is off
    settled: int = 0
    held: int = 0
    requested: int | None = 0
    scope: str = "run"
    cause: Cause | None = None
    period: int | None = None
    events: tuple[int, ...] = ()
    per: str | None = None
    window_ms: int | None = None
    room_at: datetime | None = None
    calendar: str | None = None
    overridden: bool = False
    # The rest is no part of a halt.
    enforced: bool = True
    warn_at: Decimal | None = None
    stream: str | None = None  # of a budget or an ancestor that warns

    @property
    def halt(self) -> Halt:
        totals = self._replace(
            settled=saturate(self.settled),
            held=saturate(self.held),
            requested=self.requested and saturate(self.requested),
        )
        return Halt(**{k: v for k, v in totals._asdict().items() if k in Halt.model_fields})

    @property
    def fires(self) -> bool:
        """Whether this limit refuses the request, or would if it were enforced."""
        if self.value is None:
            return False
        if self.requested is None:
            return True
        if self.unit in ("failures", "repeats", "ms"):
            return self.settled + self.requested >= self.value
        # Landing exactly on the limit is allowed.
        return self.settled + self.held + self.requested > self.value
