from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from ledger.queries.periods import read_period

BERLIN = ZoneInfo("Europe/Berlin")
NOW = datetime(2026, 10, 25, 23, 30, tzinfo=UTC)  # Monday in Berlin, after a day of 25 hours


@pytest.mark.parametrize(
    ("text", "zone", "start", "end"),
    [
        ("2026-08-26", UTC, "2026-08-26", "2026-08-27"),
        ("20260826", UTC, "2026-08-26", "2026-08-27"),
        ("2026-08-26+02:00", UTC, "2026-08-25 22:00", "2026-08-26 22:00"),
        ("2026-08-26-05:00", BERLIN, "2026-08-26 05:00", "2026-08-27 05:00"),
        ("2026-08-26Z", BERLIN, "2026-08-26", "2026-08-27"),
        ("2026-W35", UTC, "2026-08-24", "2026-08-31"),
        ("2026-W35-3", UTC, "2026-08-26", "2026-08-27"),
        ("2026-W53", UTC, "2026-12-28", "2027-01-04"),
        ("2026-02", UTC, "2026-02-01", "2026-03-01"),
        ("2026-q4", BERLIN, "2026-09-30 22:00", "2026-12-31 23:00"),
        ("2026", UTC, "2026-01-01", "2027-01-01"),
        ("today", UTC, "2026-10-25", "2026-10-26"),
        ("Yesterday", BERLIN, "2026-10-24 22:00", "2026-10-25 23:00"),
        ("last week", BERLIN, "2026-10-18 22:00", "2026-10-25 23:00"),
        ("last quarter", UTC, "2026-07-01", "2026-10-01"),
        ("2026-09-06", ZoneInfo("America/Santiago"), "2026-09-06 04:00", "2026-09-07 03:00"),
        ("2026-08-26 9:30", BERLIN, "2026-08-26 07:30", None),
        ("2026-08-26 09:30:00 UTC", BERLIN, "2026-08-26 09:30", None),
        ("2026-10-25 02:30:00 +01:00", BERLIN, "2026-10-25 01:30", None),
        ("3m", UTC, "2026-10-25 23:27", None),
        ("1.5d", BERLIN, "2026-10-24 11:30", None),
        ("2w", UTC, "2026-10-11 23:30", None),
        ("3 months ago", UTC, "2026-07-25 23:30", None),
    ],
)
def test_a_period_is_read_as_it_is_meant(text, zone, start, end):
    edges = (datetime.fromisoformat(edge).replace(tzinfo=UTC) for edge in (start, end or start))

    assert read_period(text, zone, NOW) == tuple(edges)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("01/02/2026", "day or the month first"),
        ("1.2.26", "day or the month first"),
        ("2026-10-25 02:30", "add the offset"),
        ("2026-03-29T02:30", "add the offset"),
        *(
            (text, "is no time")
            for text in [
                *("", "3M", "90", "3600", "1.5mo", "9999999y", "2026-02-30", "2025-W53", "2026-Q5"),
                *("2026-08-26-05", "2026-08-26+25:00", "2026-08-26 09.30", "2026-08-26 09:30 CET"),
            ]
        ),
    ],
)
def test_an_unclear_time_is_refused(text, advice):
    with pytest.raises(ValueError, match=advice):
        read_period(text, BERLIN, NOW)
