from datetime import UTC, datetime, timedelta
from random import Random

from projections.shared.events import SpendCorrected, SpendSettled
from projections.shared.meter import Meter

START, MINUTE = datetime(2026, 11, 2, tzinfo=UTC), timedelta(minutes=1)


def test_a_window_holds_its_calls_at_their_latest_cost():
    random, events, window = Random(7), [], 40 * MINUTE
    meter, now, calls = Meter(lambda version: events[version - 1]), START, {}
    for _ in range(600):
        micros = random.randrange(1_000)
        if not calls or random.random() < 0.4:
            now += random.randrange(3) * MINUTE
            event = SpendSettled(at=now, call=meter.version + 1, micros=micros)
            calls[event.call] = now, micros
        else:
            version = random.choice(list(calls)[-60:])
            at, was = calls[version]
            calls[version] = at, micros
            event = SpendCorrected(
                at=now + 99 * window,
                call=version,
                change_micros=micros - was,
                settled_version=version,
            )
        events.append(meter.stamped(event, window))
        meter = meter.after(events[-1])

        def inside(end):
            return sum(cost for at, cost in calls.values() if at > end - window)

        later = now + random.randrange(45) * MINUTE
        assert meter.reading(later, window).settled_micros == inside(later)
        room_at = meter.room_at(window, lambda reading: reading.settled_micros <= 2_000)
        if inside(now) > 2_000:
            assert inside(room_at) <= 2_000 < inside(room_at - MINUTE)
