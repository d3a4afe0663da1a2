import json

import pytest

from ledger.importers.detect import read_file
from ledger.importers.formats import inspect_archive, inspect_log
from ledger.importers.formats.inspect_archive import zipfile
from ledger.importers.source_run import BadFile, NotALog

HEADER = {"eval": {"task": "sums", "task_id": "t", "model": "openai/big"}}
USAGE = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}


def model(*call_ids, name="big", usage=USAGE, **more):
    calls = [{"id": id_, "function": "add", "arguments": {}} for id_ in call_ids]
    output = {"model": name, "usage": usage, "choices": [{"message": {"tool_calls": calls}}]}
    return {"event": "model", "output": output, **more}


def tool(id_, **more):
    return {"event": "tool", "id": id_, "function": "add", "result": "attachment://0", **more}


def sample(*events, epoch=1, **more):
    return {"id": 1, "epoch": epoch, "events": list(events), "attachments": {"0": "four"}, **more}


def log(*samples, **more):
    return HEADER | {"samples": list(samples), **more}


@pytest.fixture
def archive(tmp_path):
    def archive(entries, method=zipfile.ZIP_ZSTANDARD):
        with zipfile.ZipFile(tmp_path / "log.eval", "w", method) as file:
            for name, value in entries.items():
                file.writestr(name, json.dumps(value))
        return tmp_path / "log.eval"

    return archive


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"input_tokens_cache_read": 40}, (100, 10, 0)),
        ({"input_tokens_cache_read": 40, "total_tokens": 150}, (140, 10, 0)),
        ({"reasoning_tokens": 7}, (100, 10, 0)),
        ({"reasoning_tokens": 7, "total_tokens": 117}, (100, 17, 0)),
    ],
)
def test_the_total_says_what_the_counts_include(run_in, counts, more, expected):
    assert counts(run_in(log(sample(model(usage=USAGE | more))))) == [expected]


def test_a_sub_agents_calls_count_and_a_tool_goes_to_the_reply_that_asked(run_in, counts):
    inner = model("c", name="small")
    events = model("a", "b"), tool("a", events=[inner, tool("c")]), inner
    run = run_in(log(sample(*events, tool("b", error={"message": "no"}))))
    assert counts(run) == [(100, 10, 2), (100, 10, 1)]
    assert [step.model for step in run.steps] == ["big", "small"]
    results = [(tool.result.value(), tool.failed) for tool in run.steps[0].tools]
    assert results == [("four", False), ("no", True)]


def test_only_what_a_provider_answered_is_billed(run_in, counts):
    events = model(usage=None, error="429"), model(cache="read"), model()
    retried = [{"events": [model(name="earlier")]}]
    run = run_in(log(sample(*events, error_retries=retried, model_usage={"big": USAGE})))
    assert (counts(run), run.warnings) == ([(100, 10, 0), (0, 0, 0), (100, 10, 0)], [])


def test_a_bridged_agents_tools_are_read_from_its_next_prompt(run_in, counts):
    answer = {"role": "tool", "tool_call_id": "a", "content": "four"}
    run = run_in(log(sample(model("a"), model("never run", input=[answer]))))
    assert counts(run) == [(100, 10, 1), (100, 10, 0)]


def test_totals_that_the_events_do_not_reach_are_warned_of(run_in):
    totals = {"model_usage": {"big": USAGE, "small": USAGE}}
    for whole in log(sample(model(), **totals)), log(sample(model()), stats=totals):
        assert "200 input tokens, but its steps add up to 100" in run_in(whole).warnings[0]


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_ZSTANDARD])
def test_an_archive_gives_the_runs_of_the_same_log_in_json(archive, saved, method):
    first = sample(model("a"), tool("a"), scores={"match": {"value": "C"}})
    second = sample(model("a"), tool("a"), epoch=2, limit={"type": "token"})
    entries = {
        "_journal/start.json": HEADER,
        "samples/1_epoch_1.json": first,
        "samples/1_epoch_2/events/1.json": [tool("a")],
        "samples/1_epoch_2/events/0.json": [model("a")],
        "samples/1_epoch_2/attachments/0.json": ["four"],
        "samples/1_epoch_2/sample.json": second | {"events": None, "attachments": None},
    }
    runs = read_file(archive(entries, method))
    assert runs == read_file(saved(log(first, second)))
    endings = [(run.source_id, run.succeeded, run.stop_reason) for run in runs]
    assert endings == [("1/1", True, None), ("1/2", None, "token_limit")]


@pytest.mark.parametrize(
    ("module", "limit"),
    [
        (inspect_archive, "MAX_SAMPLE_BYTES"),
        (inspect_archive, "MAX_UNPACKED_BYTES"),
        (inspect_log, "MAX_ATTACHED_CHARS"),
    ],
)
def test_an_archive_past_a_limit_is_refused(archive, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 3)
    with pytest.raises(BadFile, match="to over"):
        read_file(archive({"header.json": HEADER, "samples/1_epoch_1.json": sample(tool("a"))}))


def test_an_archive_damaged_at_any_byte_is_refused_or_read_whole(archive):
    path = archive({"header.json": HEADER, "samples/1_epoch_1.json": sample(model())})
    data, whole, refused = path.read_bytes(), read_file(path), 0
    for at in range(len(data)):
        path.write_bytes(data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :])
        try:
            assert read_file(path) in (whole, [])
        except BadFile:
            refused += 1
    assert refused > len(data) / 2
    with pytest.raises(NotALog, match="not an Inspect log"):
        read_file(archive({"notes.json": {}}))
