"""When the breaker trips, and when it is open."""

from datetime import datetime, timedelta
from fractions import Fraction
from math import ceil

from projections.durations import MILLISECOND
from projections.halts import Halt, Unit
from projections.money import to_micros
from projections.shared.events import BreakerOpened
from projections.shared.meter import Meter, Reading
from projections.shared.settings import Breaker
from projections.values import saturate

_HOUR_MS = timedelta(hours=1) // MILLISECOND


def average_millisteps(reading: Reading) -> int:
    """Steps taken in the window, finished run or not, over the runs that began in it."""
    return ceil(Fraction(reading.steps * 1_000, reading.runs)) if reading.runs else 0


def hourly_micros(reading: Reading, window: timedelta) -> int:
    return saturate(ceil(Fraction(reading.settled_micros * _HOUR_MS, window // MILLISECOND)))


def trip(breaker: Breaker, meter: Meter, at: datetime) -> Halt | None:
    """Why a closed breaker must open now, if it must."""
    if meter.opened is not None:
        return None
    reading = meter.reading(at, breaker.window)
    if reading.runs < (breaker.min_runs or 0):
        return None

    def halt(limit: str, unit: Unit, value: int, level: int) -> Halt | None:
        if not 0 < value < level:
            return None
        return Halt(
            reason="breaker_open",
            limit=limit,
            scope="breaker",
            unit=unit,
            value=value,
            settled=level,
            held=0,
            requested=0,
            window_ms=breaker.window // MILLISECOND,
        )

    most_millisteps = ceil(Fraction(breaker.max_average_steps or 0) * 1_000)
    most_micros = to_micros(breaker.max_cost_per_hour) if breaker.max_cost_per_hour else 0
    return halt(
        "max_average_steps", "millisteps", most_millisteps, average_millisteps(reading)
    ) or halt("max_cost_per_hour", "micros", most_micros, hourly_micros(reading, breaker.window))


def cool_down_end(breaker: Breaker, tripped_at: datetime) -> datetime | None:
    return tripped_at + breaker.cool_down if breaker.cool_down else None


def refusal(breaker: Breaker, meter: Meter, at: datetime) -> Halt | None:
    """The halt for a run that starts now. One that an operator opened never cools down."""
    opening = None if meter.opened is None else meter.event(meter.opened)
    if not isinstance(opening, BreakerOpened):
        return None
    if opening.trip is None:
        return Halt.without_numbers("breaker_open", "breaker")
    closes_at = cool_down_end(breaker, opening.at)
    if closes_at is not None and meter.now(at) >= closes_at:
        return None
    return opening.trip.model_copy(update={"room_at": closes_at})
