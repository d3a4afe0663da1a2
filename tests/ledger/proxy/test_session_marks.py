"""A replay of a coding agent compares all but what is new in each session."""

import json
import sys

import pytest

from ledger.proxy.agents.session_marks import without_session_marks

_SENDS = (
    "import os, sys, urllib.request as web; "
    "web.urlopen(os.environ['OPENAI_BASE_URL'] + '/chat/completions', sys.argv[1].encode())"
)


def claude(n, output):
    result = {"type": "tool_result", "content": output}
    return {
        "metadata": {"user_id": json.dumps({"session_id": f"s{n}"})},
        "messages": [{"role": "user", "content": [result]}],
    }


def codex(n, output):
    text = f"Chunk ID: a{n}\nWall time: 0.{n} seconds\nOutput:\n{output}"
    return {
        "client_metadata": {"x-codex-window-id": f"w{n}"},
        "prompt_cache_key": f"s{n}",
        "input": [{"type": "function_call_output", "id": f"fco_{n}", "output": text}],
    }


def gemini(n, output):
    response = {"output": f"Output: {output}\nProcess Group PGID: {n}"}
    result = {"id": f"run_shell_command_179869946268{n}_0", "response": response}
    home = {"text": f"/tmp/haltledger-exec-a{n}/b{n}-home/.gemini/tmp"}
    return {"contents": [{"parts": [home, {"functionResponse": result}]}]}


@pytest.mark.parametrize("body", [claude, codex, gemini])
def test_sessions_differ_only_by_what_happened(body):
    first = without_session_marks(body(1, "ok"))
    assert first == without_session_marks(body(2, "ok")) != without_session_marks(body(2, "no"))


def test_another_programs_ids_are_compared():
    body = {"metadata": {"user_id": "u1"}, "prompt_cache_key": "k", "input": [{"id": "msg_1"}]}
    assert without_session_marks(body) == body


def test_a_new_session_replays_the_same(shell):
    def command(n, output):
        return sys.executable, "-c", _SENDS, json.dumps({"model": "house", **claude(n, output)})

    shell("exec", *command(1, "ok"))

    assert shell("replay last", *command(2, "ok")).code == 0
    assert shell("replay last", *command(2, "no")).code == 1
