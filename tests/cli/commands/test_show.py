import json
from functools import partial

import pytest

from ledger import Limits, Usage
from ledger.gate import operations
from ledger.gate.tool_tracker import AskedTool, ToolResult
from ledger.log.json_value import to_json
from ledger.log.request_parts import RequestSplitter
from projections.events import RetryScheduled
from projections.requests import ModelRequest, RetryRequest
from tests.cli.scenes import abandon, ask, execute, loop, one_store, play, use

pytestmark = one_store


def test_a_folded_loop_still_accounts_for_all_its_cost(book, cli):
    play(book, loop, Limits(loop_threshold=20))

    shown = cli("show", "last")
    assert shown.out.count("tool search") == 1
    assert "steps 2-20: the step above, 19 more times" in shown.words
    facts = cli("show", "last", "--json").json
    assert sum(item.get("cost_micros", 0) for item in facts["timeline"]) == facts["cost_micros"]


@pytest.mark.parametrize(("cap", "marks"), [(None, 0), (5, 3)])
def test_only_a_capped_call_is_marked_as_an_overrun_and_kept_out_of_a_fold(book, cli, cap, marks):
    def body(run):
        while True:
            with run.model_call("house", "hello", input_tokens=9, max_output_tokens=cap) as call:
                call.record("hi", Usage(input=9, output=10))
            use(run)

    play(book, body)

    shown = cli("show", "last").words
    assert (shown.count(", overrun"), "the step above, 2 more" in shown) == (marks, not marks)
    assert len(cli("show", "last", "--json").json["overruns"]) == 3


def test_cycles_fold_between_steps_and_inside_one(book, cli):
    def body(run):
        for name in "ababab":
            with run.step():
                use(run, name)
        with run.step():
            for name in "cdcde":
                use(run, name)

    play(book, body)

    words = cli("show", "last").words
    assert "steps 3-6: the 2 steps above, 2 more times" in words
    assert "tool calls 9-10: the 2 tool calls above, 1 more time" in words
    assert "tool e" in words


def test_steps_whose_results_differ_are_not_folded(book, cli):
    play(book, lambda run: [(ask(run), use(run, result=number)) for number in range(3)])

    assert cli("show", "last").out.count("tool search") == 3


def test_an_open_hold_has_its_age(book, db, clock, cli):
    clock.now = clock.now.now(clock.now.tzinfo)
    clock.advance(hours=-3)
    abandon(book, db)

    assert "1 3 120 $0.000300 3h00m house" in cli("show", "last").words


def test_chat_traffic_with_retries_and_observed_tools_reads_as_a_conversation(book, cli):
    request = ModelRequest(model="gpt", input_tokens=9, input_method="given", unbounded=True)
    body = RequestSplitter().take_apart(
        {"messages": [{"role": "user", "content": [{"text": "Weather?"}]}]}
    )
    message = {"content": None, "tool_calls": [{"function": {"name": "sky"}}]}
    retry = RetryRequest(call=1, retries=0, max_retry_after_ms=60_000, backoff_ms=2_000)
    reply = operations.ModelReply(
        to_json({"choices": [{"message": message}]}), Usage(input=9, output=0)
    )
    asked = [AskedTool("1", "sky", {"city": "Oslo"}), AskedTool("2", "note", None)]

    with book.run("wrapped") as run:
        for plan in (
            partial(operations.dispatch, request=request, body=body, callers_step=None),
            lambda d: operations.record_failure(
                d,
                1,
                operations.ModelFailure("refused", operations.RecordedError.of("slow down"), 429),
            ),
            lambda d: d.add(RetryScheduled(at=d.at, request=retry, wait_ms=2_000)),
            partial(operations.dispatch, request=request, body=body, callers_step=None, attempt=2),
            lambda d: operations.record_reply(d, 2, reply),
            lambda d: run._writer.tools.observe_calls(d, asked, 1),
            lambda d: run._writer.tools.observe_results(
                d, [ToolResult("1", "sky", None, "rain", False)]
            ),
        ):
            run._writer.commit(plan)
        use(run, "note")

    words = cli("show", "last").words
    for expected in (
        "model gpt: refused (HTTP 429), not charged prompt: Weather? error: slow down",
        "retry after a wait of 2s",
        "model gpt: attempt 2, 9 in, 0 out, unpriced reply: use sky",
        'tool sky (observed) {"city": "Oslo"} result: rain',
        "tool note result: nothing",
        "Unbounded requests",
    ):
        assert expected in words
    assert "max_retry_after 0s 1m 0%" in cli("why", "last").words


@pytest.mark.parametrize("manifest", [b'"x"', b"{}", b'{"shape":2,"base":null,"pieces":[]}'])
def test_a_damaged_request_does_not_hide_the_run(book, db, cli, manifest):
    play(book)
    execute(db, "UPDATE content SET data = ? WHERE form = 'pieces'", manifest)

    assert "reply: hi Completed" in cli("show", "last").words
    assert '"form": "unreadable"' in cli("show", "last", "--json").out


def test_damaged_content_does_not_hide_the_run(book, db, cli):
    play(book, loop)
    execute(db, "UPDATE content SET data = ?", b"{")

    assert "result: (content unreadable)" in cli("show", "last").words


def test_events_hold_every_field_including_defaults(book, cli):
    play(book)

    events = [json.loads(line) for line in cli("events", "last").out.splitlines()]
    assert [event["version"] for event in events] == [1, 2, 3, 4, 5]
    assert list(events[0])[:4] == ["version", "type", "at", "hash"]
    assert (events[2]["type"], events[2]["attempt"]) == ("model.dispatched", 1)
    assert (events[4]["status"], events[4]["reason"]) == ("completed", None)
