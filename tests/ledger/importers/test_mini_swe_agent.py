from ledger.importers.detect import read_file

RESPONSE = {"model": "gpt-5", "usage": {"prompt_tokens": 100, "completion_tokens": 10}}
BLOCK = "```bash\nls\n```"


def trajectory(*messages, calls=0, status="Submitted", **agent):
    info = {"exit_status": status, "model_stats": {"api_calls": calls}, "config": {"agent": agent}}
    return {"info": info, "messages": [{"role": "user", "content": "Go"}, *messages]}


def message(role, content="", **extra):
    return {"role": role, "content": content, "extra": extra}


def reply(content="", **extra):
    return message("assistant", content, response=RESPONSE, **extra)


def test_version_1_runs_only_a_reply_with_one_block(run_in, counts):
    whole = trajectory(
        *(reply(BLOCK * 2), message("user", "Exactly one action, please")),
        *(reply(BLOCK), message("user", "The last command timed out and has been killed.")),
    )
    run = run_in(whole)
    assert (counts(run), run.stop_reason) == ([(100, 10, 0), (100, 10, 1)], "Submitted")
    (tool,) = run.steps[1].tools
    assert (tool.arguments.value(), tool.failed) == ({"command": "ls"}, True)
    assert run_in(whole["messages"]).steps == run.steps


def test_version_1_follows_its_own_pattern(run_in, counts):
    whole = trajectory(reply("<do>ls</do>"), reply(BLOCK), action_regex="<do>(.*?)</do>")
    assert counts(run_in(whole)) == [(100, 10, 1), (100, 10, 0)]


def test_version_2_bills_a_reply_in_the_wrong_form_and_reads_a_whole_response(run_in, counts):
    actions = [{"command": "make", "tool_call_id": id_} for id_ in "ab"]
    usage = {"input_tokens": 50, "output_tokens": 5, "input_tokens_details": {"cached_tokens": 20}}
    result = {"type": "function_call_output", "output": "text"}
    skipped = {"returncode": -1, "exception_info": "action was not executed"}
    run = run_in(
        trajectory(
            message("user", "No tool call found", response=RESPONSE, cost=0.25),
            {"object": "response", "output": [], "usage": usage, "extra": {"actions": actions}},
            result | {"call_id": "a", "extra": {"returncode": 2, "raw_output": "no"}},
            result | {"call_id": "b", "extra": skipped},
            message("exit"),
            calls=2,
        )
    )
    assert (counts(run), run.warnings) == ([(100, 10, 0), (50, 5, 2)], [])
    assert run.steps[0].cost_micros == 250_000
    assert [tool.failed for tool in run.steps[1].tools] == [True, None]


def test_a_dropped_reply_is_warned_of_but_not_a_request_that_raised(run_in):
    assert "2 model calls" in run_in(trajectory(reply(), calls=2)).warnings[0]
    assert run_in(trajectory(reply(), calls=2, status="RateLimitError")).warnings == []


def test_reading_it_as_a_message_list_is_warned_of(saved):
    (run,) = read_file(saved(trajectory(reply())), "openai-chat")
    assert "looks like mini-swe-agent" in run.warnings[0]
