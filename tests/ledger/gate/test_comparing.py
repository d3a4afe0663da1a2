"""What is left out when observations are compared, and which results read as failures."""

import json

import pytest

from ledger import Halted, Limits
from ledger.gate.failure_texts import reads_as_failure


def codex(code, output="", n=0):
    return (
        f"Chunk ID: ab{n}\nWall time: 0.{n} seconds\nProcess exited with code {code}\n"
        f"Original token count: 3\nOutput:\n{output}"
    )


def ran(code, output="", n=0):
    ending = {"session_id": 7} if code is None else {"exit_code": code}
    timing = {"chunk_id": f"ab{n}", "wall_time_seconds": n / 1e6}
    return {**timing, **ending, "original_token_count": 3, "output": output}


def script(*printed):
    texts = (p if isinstance(p, str) else json.dumps(p, separators=(",", ":")) for p in printed)
    return "Script completed\nWall time 0.2 seconds\nOutput:\n\n" + "\n".join(texts)


def gemini(output, n=7, source=""):
    text = f"Output: {output}\nProcess Group PGID: {n}"
    return f"<untrusted_context{source}>\n{text}\n</untrusted_context>"


def reminder(text):
    return f"<system-reminder>\n{text}\n</system-reminder>"


def loops(book, result, arguments=lambda n: {}, **limits):
    try:
        with book.run("task", Limits(**limits)) as run:
            for n in range(1, 5):
                with run.step(), run.tool_call("shell", arguments(n)) as call:
                    call.record(result(n))
    except Halted as halt:
        return halt.reason == "loop_detected"
    return False


NOISY = [
    lambda n: codex(0, "same", n),
    lambda n: f"Exit code: 0\nWall time: {n} seconds\nOutput:\nsame",
    lambda n: json.dumps({"output": "a", "metadata": {"exit_code": 0, "duration_seconds": n}}),
    lambda n: {"output": "a", "exit_code": 0, "chunk_id": str(n), "wall_time_seconds": n},
    lambda n: reminder(f"<total_tokens>{n} tokens left</total_tokens>"),
    lambda n: "same\n" + f"\n{reminder(n)}" * (n % 3),
    lambda n: [{"type": "text", "text": t} for t in ("same", reminder(n))][: 1 + n % 2],
    lambda n: f"ok\nagentId: a{n} (for resuming)\n<usage>tool_uses: 3\nduration_ms: {n}</usage>",
    lambda n: f"Output too large (55KB). Full output saved to: /a b/tool-results/t{n}.txt\nsame",
    lambda n: {"output": f"Output: same\nProcess Group PGID: {n}"},
    lambda n: script(ran(0, "same", n), [{"status": "fulfilled", "value": ran(1, "", n)}]),
    lambda n: script(json.dumps(ran(0, "same", n), indent=2)),
    lambda n: gemini("same", n),
    lambda n: gemini("same", n, ' source="shell"'),
]
PROGRESSING = [
    lambda n: codex(0, f"{n} passed", n),
    lambda n: codex(0, f"Wall time: {n} seconds\nOutput:\n", n),
    lambda n: codex(n),
    lambda n: script(ran(0, f"{n} passed", n)),
    lambda n: script(ran(None, "", n)),
    lambda n: script(ran(0, json.dumps(ran(0, "", n)))),
    lambda n: gemini(f"{n} passed", n),
    lambda n: codex(0, "", n).replace("exited with code 0", "running with session ID 7"),
    lambda n: f"Wall time: {n} seconds",
    lambda n: {"output": "benchmark", "exit_code": 0, "duration_seconds": n},
    lambda n: reminder(f"The file has {n} lines."),
    lambda n: f"a file that holds {reminder(n)} and more",
    lambda n: f"{n} left\n" + reminder("<total_tokens>9 tokens left</total_tokens>"),
    lambda n: [{"type": "text", "text": "same"}, {"type": "image", "data": n}],
]


def test_a_harness_hides_no_loop_and_progress_is_none(book):
    assert [loops(book, result) for result in NOISY] == [True] * len(NOISY)
    assert [loops(book, result) for result in PROGRESSING] == [False] * len(PROGRESSING)


def test_the_patterns_of_the_run_and_of_the_tool_add_up(book):
    def result(n):
        return {"log": [f"took {n}ms\nid={n}"]}

    own = {"shell": {"ignore_patterns": [r"(?<=^id=)\d+"]}}
    assert loops(book, result, ignore_patterns=[r"\d+ms"], tools=own)
    assert not loops(book, result, tools=own)
    assert not loops(book, result, tools={"other": {"ignore_patterns": [r"\d"]}})
    assert loops(book, lambda n: json.dumps({"took": n}), ignore_patterns=[r'"took": \d+'])


def test_argument_keys_are_left_out_of_the_arguments_alone(book):
    def noted(n):
        return {"note": n}

    assert loops(book, lambda n: "same", noted, ignore_argument_keys=["note"])
    assert not loops(book, noted, noted, ignore_argument_keys=["note"])


def test_a_slow_pattern_is_given_up(book, monkeypatch):
    monkeypatch.setattr("ledger.gate.fingerprints.PATTERN_SECONDS", 0.02)
    assert loops(book, lambda n: "a" * 200 + "!", ignore_patterns=["(a|aa)+$"])


@pytest.mark.parametrize(
    ("patterns", "said"),
    [
        (["("], "is no regular expression"),
        ([""], "is empty"),
        (["((a{999}){999}){999}"], "repeats over"),
        (["a" * 1001], "over 1,000 characters"),
        ("pid", "valid tuple"),
    ],
)
def test_a_bad_pattern_is_refused(patterns, said):
    with pytest.raises(ValueError, match=said):
        Limits(ignore_patterns=patterns)


@pytest.mark.parametrize(
    ("result", "command", "failed"),
    [
        (codex(2, "no such file"), "ls x", True),
        (codex(0, "Error: in the log\n" + codex(1)), "cat log", False),
        (codex(1), "false", True),
        (codex(1), "cd src && grep -rn 'a|b; c' . 2>&1", False),
        (codex(1), "rg x && echo found", False),
        (codex(1, "< a"), ["bash", "-lc", "ls\ndiff a b"], False),
        (codex(2, "grep: no such file"), "grep a b", True),
        (codex(1, "FAIL"), "grep a b | head && go test", True),
        ("Exit code: 1\nWall time: 0.1 seconds\nOutput:\nno", "make", True),
        ('{"output": "", "metadata": {"exit_code": 3}}', "make", True),
        ([{"stdout": "", "outcome": {"type": "exit", "exit_code": 2}}], "make", True),
        ("<returncode>1</returncode>\n<output>\nno</output>", "make", True),
        ("<returncode>0</returncode>\n<output>\nError: x</output>", "cat log", False),
        ("<exception>timed out</exception>\n<returncode>-1</returncode>", "make", True),
        ('{"returncode": 127, "output": "no"}', "mk", True),
        ('{"job": 4, "exit_code": 1}', "", False),
        ("Output: no\nExit Code: 2\nProcess Group PGID: 7", "make", True),
        (gemini("no\nExit Code: 2"), "make", True),
        (gemini("(empty)\nExit Code: 1"), "rg x && echo found", False),
        (gemini("Error: in the log"), "cat log", False),
        ("cat: a: No such file or directory\n", "cd src; cat a", True),
        ("ls: cannot access 'a': Permission denied\nls: b: Not a directory", "ls a b", True),
        ("cat: a: No such file or directory\ntext of b", "cat a b", False),
        ("rm: cannot remove 'a': No such file or directory", "rm a || true", False),
        ("make: a: No such file or directory", "tail -1 log", False),
        ("File not found: /a.py", "", True),
        ("/bin/bash: line 1: mk: command not found\n", "mk", True),
        (
            "<shell_metadata>\nshell tool terminated command after exceeding timeout 9 ms.\n"
            "</shell_metadata>",
            "make",
            True,
        ),
        ("Model tried to call unavailable tool 'ls'.", "", True),
        ("Invalid input for tool find: Type validation failed", "", True),
        ("ERROR: disk full", "cat log", False),
        ("ERROR:root:disk full\nINFO:root:retrying", "cat log", False),
        ("ERROR while connecting", "cat log", False),
        ("Error executing tool find: down", "", True),
    ],
)
def test_failures_in_each_agents_words(result, command, failed):
    assert reads_as_failure(result, json.dumps({"command": command})) is failed


@pytest.mark.parametrize(
    ("result", "commands", "failed"),
    [
        (script(ran(2, "no")), ["make"], True),
        (script(ran(2, "no"), ran(1)), ["make", "false"], True),
        (script(ran(2, "no"), ran(0, "yes")), ["make", "ls"], False),
        (script(ran(1)), ['rg "a; b" && echo found'], False),
        (script(ran(0, json.dumps(ran(2)))), ["cat log"], False),
        (script(ran(None)), ["make"], False),
        (script("cat: a: No such file or directory\n"), ["cat a"], True),
        (script("cat: a: No such file or directory\n"), ["tail log"], False),
    ],
)
def test_a_script_of_codex_fails_if_all_its_commands_do(result, commands, failed):
    calls = (f"text(await tools.exec_command({{cmd: {json.dumps(line)}}}));" for line in commands)
    assert reads_as_failure(result, "\n".join(calls)) is failed
