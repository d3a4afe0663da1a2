"""Whatever our own parsers are given, they return a sound value or raise their one clear error."""

import json
from datetime import timedelta
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ledger import LedgerError
from ledger.config import DEFAULT_NAME, load_config, merged
from ledger.evidence.files import read_checkpoint
from ledger.http.stream_parser import StreamParser
from ledger.importers.detect import read_file
from ledger.importers.source_run import BadFile
from ledger.providers.registry import format_for
from projections.durations import LONGEST, MILLISECOND, format_duration, parse_duration
from projections.evidence.checkpoint import Checkpoint, Note, Signature
from projections.money import format_dollars, parse_dollars, to_micros
from projections.values import MAX_TOTAL
from tests.ledger.importers.test_formats import SAMPLES
from tests.ledger.providers.dialects import DIALECTS
from tests.ledger.providers.test_any_input import PATHS, TOOL

NUMERALS = st.builds(
    "{}{}{}{}".format,
    st.sampled_from(["", "", " ", "$", "-", "+", "."]),
    st.integers(0, 10**22) | st.sampled_from(["0.4", "1_0", "\u0663", "nan", "sNaN", "inf"]),
    st.sampled_from(["", "", ".", ".0000001", "e9", "e-999999", "e999999999999999999999"]),
    st.sampled_from(["", "", "ms", "s", " m", "h", "d", "w", "\0"]),
)
QUANTITIES = st.one_of(
    NUMERALS,
    st.text(max_size=5),
    st.integers(),
    st.floats(),
    st.decimals(),
    st.timedeltas(),
    st.sampled_from([None, True, b"1", [1], Decimal("1e-999999999"), Decimal("0e999999999")]),
)
SPLICES = st.binary(max_size=3) | st.sampled_from(
    [b"\n", b"\n\n", b"\r", b'"', b"\\", b"[", b"{", b"]", b"}", b",", b".", b"=", b"-", b"e999"]
)
CONFIG = {
    "db": '"runs.db"',
    "limits.max_cost": "0.40",
    "limits.max_steps": "5",
    "limits.max_active_time": '"15m"',
    "limits.tools.poll.ignore_keys": '["pid"]',
    "routes.chat.why": '"short"',
    "routes.chat.max_total_tokens": "900",
    "prices.house": '{ input = "2.50", output = 10 }',
    "messages.limit_cost": '"Sorry."',
}
TOML_VALUES = NUMERALS.map(json.dumps) | st.sampled_from(
    [
        *CONFIG.values(),
        *[
            "true",
            "-1",
            "0",
            "nan",
            "inf",
            "1e999",
            "1e-999",
            "1979-05-27",
            "07:32:00",
            "[]",
            "[[1]]",
            "{}",
            "{db=1}",
            '""',
            '"~x"',
        ],
        "9" * 5_000,
        "0x" + "f" * 5_000,
    ]
)


@st.composite
def spliced(draw, whole):
    """`whole`, with a few stretches of it replaced, and perhaps its end cut off."""
    places = st.integers(0, len(whole))
    for start, length, new in draw(
        st.lists(st.tuples(places, st.integers(0, 9), SPLICES), max_size=3)
    ):
        whole = whole[:start] + new + whole[start + length :]
    return whole[: draw(st.none() | places)]


@settings(max_examples=200)
@given(QUANTITIES)
def test_a_duration_is_whole_milliseconds_in_range_or_is_refused(written):
    try:
        length = parse_duration(written)
    except ValueError as error:
        assert "; give a" in str(error)
    else:
        assert timedelta() <= length <= LONGEST
        assert parse_duration(format_duration(length // MILLISECOND)) == length


@settings(max_examples=200)
@given(QUANTITIES)
def test_an_amount_fits_the_log_or_is_refused(written):
    try:
        micros = to_micros(parse_dollars(written))
    except ValueError as error:
        assert "; give dollars" in str(error)
    else:
        assert 0 <= micros <= MAX_TOTAL
        assert to_micros(parse_dollars(format_dollars(micros).replace(",", ""))) == micros


@pytest.mark.filterwarnings("ignore:.*turns that limit off")
@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from(list(CONFIG)), TOML_VALUES, max_size=2), st.data())
def test_a_config_file_gives_usable_limits_or_is_refused_by_name(changes, data):
    whole = "".join(f"{key} = {value}\n" for key, value in (CONFIG | changes).items()).encode()
    Path(DEFAULT_NAME).write_bytes(whole if changes else data.draw(spliced(whole)))
    try:
        config = load_config()
    except LedgerError as error:
        assert str(error).startswith(f"cannot use {DEFAULT_NAME}: ")
    else:
        limits, _ = merged(config.layers("chat"))
        assert limits.model_validate_json(limits.model_dump_json()) == limits


@settings(max_examples=150)
@given(st.sampled_from(SAMPLES), st.sampled_from([None, 1]), st.data())
def test_a_log_with_damaged_bytes_is_read_or_refused(records, indent, data):
    whole = "".join(json.dumps(record, indent=indent) + "\n" for record in records)
    Path("log").write_bytes(data.draw(spliced(whole.encode())))
    try:
        runs = read_file(Path("log"))
    except BadFile as error:
        assert str(error)
    else:
        assert all((step.output_tokens or 0) >= 0 for run in runs for step in run.steps)


@settings(max_examples=150)
@given(st.data())
def test_a_checkpoint_with_damaged_bytes_reads_back_or_is_refused(data):
    text = str(Checkpoint("haltledger/ab", 12, bytes(32)))
    whole = str(Note(text, (Signature("ops", b"\1\2\3\4", bytes(64)),)))
    Path("seal").write_bytes(data.draw(spliced(whole.encode())))
    try:
        note, checkpoint = read_checkpoint(Path("seal"))
    except LedgerError as error:
        assert str(error).startswith("seal is no checkpoint: ")
    else:
        assert Note.parse(str(note)) == note
        assert Checkpoint.parse(str(checkpoint)) == checkpoint and len(checkpoint.root) == 32


def comments_last(stream):
    lines = filter(None, stream.splitlines())
    return sorted(lines, key=lambda line: line if line.startswith(b":") else b"")


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
@settings(max_examples=40)
@given(data=st.data(), cuts=st.lists(st.integers(0, 2_000), max_size=4))
def test_a_stream_with_damaged_bytes_reaches_the_caller_as_it_came(dialect, data, cuts):
    wire = format_for(PATHS[dialect.name])
    body = data.draw(spliced(b"".join(dialect.frames(dialect.events([TOOL])))))
    asks_for_usage = {"stream": True, "stream_options": {"include_usage": True}}
    tap = StreamParser(wire.framing, wire.assembler(asks_for_usage))

    passed = b"".join(tap.feed(body[a:b]) for a, b in pairwise([0, *sorted(cuts), None]))
    tap.end()

    passed += tap.release()
    if any(line.startswith(b":") for line in body.splitlines()):
        # The damage made a comment, which may overtake held events as any keep-alive does.
        assert len(passed) == len(body) and comments_last(passed) == comments_last(body)
    else:
        assert passed == body
    usage = wire.read_reply(tap.body()).usage
    assert usage is None or type(usage.input) is type(usage.output) is int
