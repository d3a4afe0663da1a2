import csv
import gzip
import json
import re

import pytest

from ledger.importers.detect import read_file
from ledger.importers.source_run import BadFile, NotALog

TRACE = {"id": "t", "name": "shop", "timestamp": "2026-01-01T00:00:00Z", "bookmarked": False}
USAGE = {"input": 100, "output": 10, "total": 110}


def observation(second, kind="GENERATION", parent=None, **more):
    return {
        "id": f"o{second}",
        "traceId": "t",
        "type": kind,
        "parentObservationId": parent and f"o{parent}",
        "startTime": f"2026-01-01 00:00:0{second}.000000",
        "endTime": f"2026-01-01 00:00:0{second}.500000",
        **more,
    }


def generation(second, usage=USAGE, **more):
    return observation(second, model="gpt-5", usageDetails=usage, **more)


def snake_case(row):
    return {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in row.items()}


ASKS = '{"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look"}}]}'
ROWS = [
    generation(5, parent=1, costDetails={"total": 1.5e-05}),
    observation(1, "AGENT", usageDetails={"input": 200, "output": 20}),
    generation(2, parent=1),
    generation(3, parent=2, output=ASKS),
    observation(4, "SPAN", 1, name="look", input="{}", level="ERROR", statusMessage="gone"),
]
BARE = [row | {"output": None, "input": None} for row in ROWS]
LAYOUTS = {
    "download": [{"trace": TRACE | {"observations": BARE}, "observations": ROWS}],
    "trace API": [TRACE | {"observations": ROWS}],
    "pages": [{"data": ROWS[:3], "meta": {}}, {"data": ROWS[2:], "meta": {}}],
    "table": [ROWS],
    "scheduled": list(map(snake_case, ROWS)),
}


@pytest.mark.parametrize("records", LAYOUTS.values(), ids=LAYOUTS)
def test_every_export_gives_the_same_calls_without_their_wrappers(run_in, counts, records):
    run = run_in(*records)
    assert (run.format, counts(run)) == ("langfuse", [(100, 10, 1), (100, 10, 0)])
    (tool,) = run.steps[0].tools
    assert (tool.name, tool.failed, run.steps[1].cost_micros) == ("look", True, 15)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"input_cached_tokens": 40, "output_reasoning": 5, "total": 155}, (140, 40, 15)),
        ({"input_cache_read": 40, "output_reasoning": 5}, (100, 40, 10)),
        ({"cache_read_input_tokens": 40, "total": None}, (140, 40, 10)),
        ({"prompt_details.cache_read": 40}, (100, 40, 10)),
        ({"completion_details.reasoning": 5, "total": 115}, (100, 0, 15)),
    ],
)
def test_the_total_says_which_keys_are_parts_of_others(run_in, more, expected):
    run = run_in(generation(1, USAGE | more))
    (step,) = run.steps
    assert (step.input_tokens, step.cached_input_tokens, step.output_tokens) == expected
    assert run.warnings == []


def test_old_usage_is_read_only_if_it_is_in_tokens(run_in, counts):
    rows = (
        observation(n, usage=USAGE | {"unit": unit}) for n, unit in enumerate(["TOKENS", "SECONDS"])
    )
    assert counts(run_in(*rows)) == [(100, 10, 0), (None, None, 0)]


def test_a_total_that_nothing_explains_is_warned_of(run_in):
    assert "total" in run_in(generation(1, USAGE | {"total": 99})).warnings[0]


def test_like_calls_at_one_time_are_one_only_if_two_libraries_recorded_them(run_in):
    def recorded_by(*libraries):
        return [
            generation(1, id=f"g{n}", metadata={"scope": {"name": name}})
            for n, name in enumerate(libraries)
        ]

    assert len(run_in(*recorded_by("one", "other")).steps) == 1
    assert len(run_in(*recorded_by("one", "one")).steps) == 2


def test_traces_alone_are_refused(saved):
    with pytest.raises(NotALog, match="without their observations"):
        read_file(saved({"data": [TRACE | {"observations": ["o1"]}]}))


@pytest.mark.parametrize("name", ["o.csv", "o.csv.gz", "o.jsonl.gz"])
@pytest.mark.parametrize("quotes_text", [False, True])
def test_csv_and_gzip_give_the_same_steps_as_json(run_in, tmp_path, name, quotes_text):
    def cell(value):
        is_plain = value is None or (isinstance(value, str) and not quotes_text)
        return value if is_plain else json.dumps(value)

    with (gzip.open if name.endswith("gz") else open)(tmp_path / name, "wt") as file:
        if "csv" in name:
            writer = csv.DictWriter(file, sorted({key for row in ROWS for key in row}))
            writer.writeheader()
            writer.writerows({key: cell(value) for key, value in row.items()} for row in ROWS)
        else:
            file.writelines(json.dumps(row) + "\n" for row in ROWS)
    assert read_file(tmp_path / name)[0].steps == run_in(ROWS).steps
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
    with pytest.raises(BadFile, match=r"incomplete gzip|cells for"):
        read_file(tmp_path / name)


def test_another_table_is_no_log(tmp_path):
    (tmp_path / "prices.csv").write_bytes(b"id,price\n1,\x80\n")
    with pytest.raises(NotALog):
        read_file(tmp_path / "prices.csv")


def test_thoughts_that_only_the_total_has_are_output(run_in, counts):
    run = run_in(generation(1, {"input": 5, "output": 800, "total": 2005}))
    assert (counts(run), run.warnings) == ([(5, 2000, 0)], [])
