import json
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from cli.main import main
from ledger import Budget, Ledger, LedgerError, Limits
from ledger.importers import writer
from ledger.log.schema import READ_MODELS
from tests.cli.transcripts import START, chat, save, transcript
from tests.support.ledger_reader import events_of, findings, rows, types_of
from tests.support.processes import run_children
from tests.support.raw_sql import execute, writes_failing

PRICED = '[prices.house]\ninput = "1"\noutput = "10"\n'
DEFAULT_DB = "haltledger.db"


@pytest.fixture(autouse=True)
def _prices(_no_ambient_settings):
    Path("haltledger.toml").write_text(PRICED)


def changes(result):
    assert (result.code, result.err) == (0, "")
    return [run["change"] for run in result.json["runs"]]


def tables(db, names=(*READ_MODELS, "events", "content", "secrets")):
    return {table: sorted(rows(db, f"SELECT * FROM {table}"), key=repr) for table in names}


def test_each_public_log_gives_its_known_counts_once(haltledger, corpus):
    first = haltledger("import", str(corpus / "runs"), "--json")
    assert set(changes(first)) == {"new"}
    listed = {run["id"]: run for run in haltledger("runs", "--limit", "0", "--json").json}
    names = ("model_calls", "tool_calls", "failed_tool_calls", "input_tokens", "output_tokens")
    for name, file in json.loads((corpus / "expected.json").read_text())["runs"].items():
        ours = [listed[r["id"]] for r in first.json["runs"] if r["path"] == str(corpus / name)]
        got = [[run[n] for n in (*names, "cached_input_tokens", "reason")] for run in ours]
        want = [
            [run[n] for n in (*names, "cached_read_tokens", "stop_reason")]
            for run in file["per_run"]
        ]
        assert sorted(got, key=repr) == sorted(want, key=repr), name
        whys = [haltledger("why", run["id"], "--json").json for run in ours]
        assert max(why["longest_loop"]["length"] for why in whys) == file["longest_streak"], name
        assert haltledger("show", ours[0]["id"]).code == 0

    before = tables(DEFAULT_DB)
    assert set(changes(haltledger("import", str(corpus / "runs"), "--json"))) == {"unchanged"}
    assert haltledger("rebuild").code == haltledger("audit").code == 0
    assert tables(DEFAULT_DB) == before


def test_a_growing_file_adds_only_its_news_and_other_copies_add_nothing(cli, db):
    whole = list(transcript(3))
    partial = [*whole[:3], list(transcript(2, output=1))[3]]
    labels = "--user", "u1", "--tag", "a=b", "--name", "ci", "--route", "night"
    assert changes(cli("import", save("a.jsonl", partial), *labels, "--json")) == ["new"]
    assert rows(db, "SELECT outcome FROM tool_calls ORDER BY call") == [("tool_error",), (None,)]
    assert changes(cli("import", save("a.jsonl", whole[:5]), "--json")) == ["corrected"]
    assert changes(cli("import", save("old.jsonl", partial), "--json")) == ["unchanged"]
    assert changes(cli("import", save("a.jsonl", whole), "--json")) == ["grown"]

    (run,) = cli("runs", *labels, "--json").json
    assert (run["steps"], run["output_tokens"], run["cost_micros"]) == (3, 30, 600)
    assert (run["started_at"], run["elapsed_ms"]) == ("2026-03-02T09:00:00Z", 6_000)
    steps = [getattr(event, "step", None) for event in events_of(db, run["id"])]
    assert steps == [None, 1, 2, None, 2, 3]

    before = tables(db)
    copies = "a.jsonl", "old.jsonl", save("saved.jsonl", whole, sort_keys=True)
    assert changes(cli("import", *copies, "--json")) == ["unchanged"] * 3
    execute(db, *(f"DELETE FROM {table}" for table in READ_MODELS))
    assert cli("rebuild").code == 0
    assert tables(db) == before


def test_history_is_billed_once_and_spends_no_live_budget(cli, book, db):
    book.set_budget(Budget("day", max_cost="1", max_runs=1, window="1d"))
    spent = {"start": datetime.now(UTC) - timedelta(minutes=1), "output": 99_990}  # $1 a step
    save("a.jsonl", transcript(3, **spent))
    for _ in range(2):
        cli("import", "a.jsonl")
    assert rows(db, "SELECT SUM(cost_micros) FROM runs") == [(3_000_000,)]

    fork = save("fork.jsonl", transcript(4, session="s2", **spent))
    assert changes(cli("import", fork, fork, "a.jsonl", "--json")) == ["new", "unchanged"]
    assert changes(cli("import", fork, "--json")) == ["unchanged"]
    assert sorted(rows(db, "SELECT steps, cost_micros FROM runs")) == [(3, 3 * 10**6), (4, 10**6)]
    assert rows(db, "SELECT * FROM leases") == []

    with (
        book.run("live", Limits(max_output_tokens_per_call=90_000)) as run,
        run.model_call("house", "hello") as call,
    ):
        assert call.max_output_tokens == 90_000


def test_a_span_that_arrives_late_bills_no_other_span_again(haltledger):
    def export(second):
        usage = [{"key": "gen_ai.usage.input_tokens", "value": {"intValue": 100}}]
        start_ns = (int(START.timestamp()) + second) * 10**9
        span = {"traceId": "ab" * 16, "spanId": f"{second:016}", "startTimeUnixNano": start_ns}
        return {"resourceSpans": [{"scopeSpans": [{"spans": [span | {"attributes": usage}]}]}]}

    for arrived in [2], [2, 4], [2, 4, 3], [2, 4, 3, 1]:
        assert haltledger("import", save("t.jsonl", map(export, arrived))).code == 0
        runs = haltledger("runs", "--json").json
        assert sum(run["input_tokens"] for run in runs) == 100 * len(arrived)


def test_processes_that_import_at_once_write_each_reply_once(db):
    Ledger(db).close()
    files = [save(f"{name}.jsonl", transcript(30, session=name)) for name in "ab"]
    assert run_children(lambda: sys.exit(main(["--db", db, "import", *files])), 3) == [0] * 3
    assert rows(db, "SELECT COUNT(*), SUM(cost_micros) FROM runs") == [(2, 6_000)]
    assert rows(db, "SELECT COUNT(*) FROM events") == [(64,)]


def test_a_write_that_fails_in_its_last_batch_leaves_nothing(cli, db, monkeypatch):
    monkeypatch.setattr(writer, "_BATCH", 2)
    Ledger(db).close()
    with writes_failing(db):
        assert cli("import", save("a.jsonl", transcript(5))).code == 2
    assert not any(tables(db).values())
    assert changes(cli("import", "a.jsonl", "--json")) == ["new"]
    assert cli("runs", "--json").json[0]["steps"] == 5


def test_runs_that_begin_alike_are_told_apart_by_their_steps(haltledger):
    def imported(*chats):
        return changes(haltledger("import", save("c.jsonl", chats), "--json"))

    assert imported(chat("hi", "x"), chat("hi", "y")) == ["new", "new"]
    assert imported(chat("hi", "y", "z")) == ["grown"]
    assert imported(chat("hi")) == ["unchanged"]
    assert imported(chat("hi", "y"), chat("hi", "x"), chat("hi", "w")) == [
        *["unchanged"] * 2,
        "new",
    ]
    unknown = "input_tokens", "cost_micros", "started_at", "elapsed_ms", "failed_tool_calls"
    assert {run[n] for run in haltledger("runs", "--json").json for n in unknown} == {None}
    assert set(rows(DEFAULT_DB, "SELECT basis FROM model_calls")) == {(None,)}


def test_transcripts_joined_into_one_file_stay_apart_and_a_resumed_one_stays_whole(haltledger):
    def linked(steps, session, parent=None, **more):
        for line in transcript(steps, session=session):
            if line["type"] == "assistant":
                line["message"]["id"] = line["uuid"]
            yield line | {"parentUuid": parent, **more}
            parent = line["uuid"]

    files = [
        [*linked(1, "a"), *linked(1, "resumed", parent="a-2")],
        [*linked(3, "a", parent="a-1", agentId="helper")],
        [{"type": "queue-operation", "sessionId": "b"}, *linked(4, "b")],
    ]
    joined = save("all.jsonl", [line for lines in files for line in lines])
    assert changes(haltledger("import", joined, "--json")) == ["new"] * 3
    assert sorted(run["steps"] for run in haltledger("runs", "--json").json) == [2, 3, 4]
    for lines in files:
        assert changes(haltledger("import", save("one.jsonl", lines), "--json")) == ["unchanged"]


def test_a_bad_file_is_named_and_does_not_stop_the_others(haltledger):
    assert haltledger("import", "absent.jsonl").code == 2
    assert not Path(DEFAULT_DB).exists()
    lines = Path(save("logs/bad.jsonl", transcript(2, session="bad"))).read_text().splitlines()
    Path("logs/bad.jsonl").write_text("\n".join([*lines[:3], *["{oops"] * 9]))
    save("logs/more/good.jsonl", transcript(1))
    save("logs/package.json", [{"name": "no log"}])
    Path("logs/notes.txt").write_text("no log")

    result = haltledger("import", "logs")
    assert result.code == 2
    assert result.err.startswith("haltledger: logs/bad.jsonl, line 4: not valid JSON")
    for words in "1 run in 1 file: 1 new", "Skipped 2 files", "whatif --set":
        assert words in result.words
    assert rows(DEFAULT_DB, "SELECT source_id FROM runs") == [("s1",)]
    named = haltledger("import", "logs/package.json", "--json")
    assert (named.code, named.json["errors"][0]["path"]) == (2, "logs/package.json")


def test_a_folder_with_no_run_is_no_success(haltledger):
    save("logs/package.json", [{"name": "no log"}])
    assert haltledger("import", "logs").code == 2


def test_a_warning_is_shown_and_kept_until_the_damage_is_mended(haltledger):
    path = Path(save("s.jsonl", transcript(2)))
    *before, last = path.read_text().splitlines(keepends=True)
    path.write_text("".join([*before, "{oops\n"]))
    cause = f"line {len(before) + 1} is damaged"
    assert f"Warning: s.jsonl: {cause}" in haltledger("import", "s.jsonl").words
    again = haltledger("import", "s.jsonl", "--json")
    assert (changes(again), again.json["warnings"][0]["cause"][: len(cause)]) == (
        ["unchanged"],
        cause,
    )
    assert cause in haltledger("show", "last").words
    path.write_text("".join([*before, last]))
    assert changes(haltledger("import", "s.jsonl", "--json")) == ["corrected"]
    assert haltledger("show", "last", "--json").json["import_warnings"] == []


def test_last_stays_the_live_run_whatever_times_a_source_has(haltledger):
    with Ledger() as book, book.run("live") as run:
        pass
    ahead = transcript(1, session="ahead", start=datetime(2200, 1, 1, tzinfo=UTC))
    files = save("a.jsonl", transcript(1)), save("b.jsonl", ahead), save("c.json", [chat("hi")])
    ids = [each["id"] for each in haltledger("import", *files, "--json").json["runs"]]
    assert [len(run_id) for run_id in ids] == [len(run.id)] * 3
    assert haltledger("show", "last", "--json").json["id"] == run.id
    assert changes(haltledger("import", *files, "--json")) == ["unchanged"] * 3


def test_a_cost_is_the_sources_own_or_priced_once_or_unknown(haltledger):
    lines = list(transcript(3, model="mine"))
    lines[1]["costUSD"] = 0.25
    lines[3]["message"]["model"] = "claude-sonnet-4-5"
    lines[3]["message"]["usage"] |= {
        "cache_read_input_tokens": 1_000,
        "cache_creation_input_tokens": 300,
        "cache_creation": {"ephemeral_1h_input_tokens": 100},
    }
    listed = 100 * 3 + 1_000 * 0.3 + 200 * 3.75 + 100 * 6 + 10 * 15

    def imported(prices):
        Path("haltledger.toml").write_text(prices)
        (change,) = changes(haltledger("import", save("a.jsonl", lines), "--json"))
        costs = rows(DEFAULT_DB, "SELECT cost_micros FROM model_calls ORDER BY call")
        return change, [cost for (cost,) in costs]

    assert imported("") == ("new", [250_000, listed, None])
    assert haltledger("runs", "--json").json[0]["cost_micros"] is None
    mine = PRICED.replace("house", "mine")
    assert imported(mine) == ("corrected", [250_000, listed, 200])
    assert imported(mine.replace("10", "99")) == ("unchanged", [250_000, listed, 200])


@pytest.mark.parametrize(("output", "known"), [(0, None), (7, 7)])
def test_a_gateways_zero_usage_is_unknown_and_not_free(haltledger, output, known):
    haltledger("import", save("a.jsonl", transcript(1, output=output, input_tokens=0)))
    (run,) = haltledger("runs", "--json").json
    assert (run["input_tokens"], run["output_tokens"], run["cost_micros"]) == (None, known, None)


def test_one_step_without_usage_makes_the_runs_tokens_unknown(haltledger):
    lines = list(transcript(3))
    del lines[3]["message"]["usage"]
    haltledger("import", save("a.jsonl", lines))
    (run,) = haltledger("runs", "--json").json
    assert (run["input_tokens"], run["output_tokens"]) == (None, None)


def test_a_fast_reply_or_a_priority_span_costs_more_than_a_standard_one(haltledger):
    for session, speed in ("a", "standard"), ("b", "fast"):
        lines = list(transcript(1, session=session, model="claude-opus-4-8", speed=speed))
        del lines[1]["message"]["id"]
        save(f"logs/{session}.jsonl", lines)
    for trace, tier in ("c", "default"), ("d", "priority"):
        facts = {
            "gen_ai.request.model": "gpt-4.1",
            "gen_ai.usage.input_tokens": "100",
            "gen_ai.usage.output_tokens": "10",
            "openai.response.service_tier": tier,
        }
        pairs = [{"key": key, "value": {"stringValue": value}} for key, value in facts.items()]
        spans = [{"traceId": trace, "spanId": "1", "attributes": pairs}]
        save(f"logs/{trace}.jsonl", [{"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}])
    haltledger("import", "logs")
    costs = dict(rows(DEFAULT_DB, "SELECT source_id, cost_micros FROM runs"))
    assert costs["a"] < costs["b"] and costs["c"] < costs["d"]


@pytest.mark.parametrize(("advisor", "cost"), [("claude-opus-4-8", 350 + 7_500), ("unknown", None)])
def test_an_advisors_work_is_counted_at_its_own_price(haltledger, advisor, cost):
    turn = {"type": "message", "input_tokens": 100, "output_tokens": 50}
    advice = {"type": "advisor_message", "input_tokens": 1_000, "output_tokens": 100}
    work = [turn, advice | {"model": advisor}]
    lines = transcript(1, model="claude-haiku-4-5", output=50, iterations=work)

    haltledger("import", save("logs/advised.jsonl", lines))

    totals = rows(DEFAULT_DB, "SELECT input_tokens, output_tokens, cost_micros FROM runs")
    assert totals == [(1_100, 150, cost)]


def test_a_spans_reply_is_shown_as_what_it_says(haltledger):
    def span(id, **part):
        facts = {"operation.name": "chat", "output.messages": json.dumps([{"parts": [part]}])}
        pairs = [{"key": f"gen_ai.{k}", "value": {"stringValue": v}} for k, v in facts.items()]
        return {"traceId": "ab", "spanId": id, "attributes": pairs}

    spans = [span("1", type="tool_call", name="find"), span("2", type="text", content="Done")]
    haltledger("import", save("t.json", [{"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}]))
    shown = haltledger("show", "last").words
    assert "reply: use find tool find null outcome unknown step 2 reply: Done" in shown


def test_a_call_with_only_the_time_of_its_reply_belongs_to_that_day(cli):
    cli("import", save("a.jsonl", list(transcript(1))[1:]))
    (group,) = cli("cost", "--by", "day", "--since", "2026-03-02", "--json").json["groups"]
    assert (group["day"], group["calls"]) == ("2026-03-02", 1)


def test_content_that_was_withheld_or_erased_stays_out(haltledger):
    haltledger("import", save("a.jsonl", transcript(1)), "--no-content", "--user", "u1")
    assert "(content not kept)" in haltledger("show", "last").out
    execute(DEFAULT_DB, "DELETE FROM secrets")
    before = tables(DEFAULT_DB)
    assert changes(haltledger("import", save("a.jsonl", transcript(2)), "--json")) == ["erased"]
    assert (tables(DEFAULT_DB), before["content"]) == (before, [])


def test_an_erased_run_neither_comes_back_nor_hides_one_that_began_alike(haltledger):
    def imported(*chats):
        return changes(haltledger("import", save("c.jsonl", chats), "--json"))

    def using(tool, *replies):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": tool, "arguments": ""}}]}
        return [*chat("hi"), call, *chat(*replies)]

    short, private = using("find", "x"), using("find", "x", "my address")
    runs = haltledger("import", save("c.jsonl", [short, private]), "--json").json["runs"]
    assert haltledger("erase", runs[1]["id"], "--yes").code == 0
    before = tables(DEFAULT_DB)
    assert imported(private) == ["erased"]
    assert imported(using("find", "y"), private, short) == ["erased", "erased", "unchanged"]
    assert tables(DEFAULT_DB) == before
    assert imported(using("refund", "x"), private) == ["new", "erased"]


def test_show_why_and_audit_claim_no_more_than_was_recorded(haltledger):
    haltledger("import", save("a.jsonl", transcript(5, result="\x1b[2Jno")))
    show, why, audit = haltledger("show", "last"), haltledger("why", "last"), haltledger("audit")
    assert (show.code, why.code, audit.code) == (0, 0, 0)
    assert "error: \\x1b[2Jno" in show.words
    assert "steps 2-5: the step above, 4 more times, 400 in, 40 out, $0.0008" in show.words
    assert "recorded, not enforced" in why.words
    assert why.words.count("5 in a row, up to make in step 5") == 2
    assert "For 1 imported run, only integrity was checked" in audit.words

    execute(
        DEFAULT_DB,
        "DROP TRIGGER events_no_update",
        "UPDATE events SET state = replace(state, ':200,', ':1,') WHERE originator_version = 3",
    )
    found = haltledger("audit", "--json").json["findings"]
    assert [(finding["version"], finding["kind"]) for finding in found] == [(3, "broken_chain")]
    assert haltledger("show", "last").code == haltledger("why", "last").code == 1
    assert "the log was altered" in haltledger("import", "a.jsonl").err


@pytest.fixture
def run_id(haltledger):
    return haltledger("import", save("a.json", [chat("hi")]), "--json").json["runs"][0]["id"]


def test_cancel_and_recover_write_nothing_to_an_imported_run(haltledger, run_id):
    before = tables(DEFAULT_DB)
    for words in ["cancel", run_id], ["recover"], ["recover", run_id]:
        assert haltledger(*words).code == 0
    assert tables(DEFAULT_DB) == before
    assert types_of(DEFAULT_DB, run_id) == ["run.started", "import.step", "import.end"]


def test_cancel_says_that_the_run_was_imported(haltledger, run_id):
    assert haltledger("cancel", run_id, "--json").json[0]["status"] == "imported"


def test_the_pure_audit_misses_no_ending_in_an_imported_run(run_id):
    assert findings(DEFAULT_DB) == []


def test_an_imported_run_is_refused_as_a_parent(run_id):
    with (
        Ledger() as book,
        pytest.raises(LedgerError, match="was imported"),
        book.run("child", parent=run_id),
    ):
        pass


def test_a_cost_that_the_provider_stated_is_no_news_the_second_time(haltledger):
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "cost": 0.004}
    reply = {"role": "assistant", "content": "Hi", "model": "vendor/other", "usage": usage}
    Path("chat.json").write_text(json.dumps([reply]))
    seen = [changes(haltledger("import", "chat.json", "--json")) for _ in range(2)]
    assert seen == [["new"], ["unchanged"]]
    assert rows(DEFAULT_DB, "SELECT cost_micros FROM runs") == [(4000,)]
