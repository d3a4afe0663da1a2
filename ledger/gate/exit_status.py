"""Whether a command failed, where a coding agent gives its exit status in the result."""

import json
import re
import shlex
from itertools import groupby
from typing import Any

from ledger.gate.harness_noise import SCRIPTED_COMMAND, script_output, unwrapped

_CODE = r"(?P<code>-?\d{1,10})"
_AT_THE_START = [
    # Codex
    re.compile(
        r"(?:Chunk ID: \w+\n)?Wall time: [\d.]+ seconds\n"
        rf"Process exited with code {_CODE}$(?:\n.*){{0,3}}?(?:\nOutput:|\Z)",
        re.MULTILINE,
    ),
    re.compile(rf"Exit code: {_CODE}\nWall time: .*(?:\n.*)??\nOutput:"),
    # mini-swe-agent
    re.compile(
        rf"\s*+(?:<exception>(?s:.*?)</exception>\s*)?<returncode>{_CODE}</returncode>"
        r"(?:\s*<output>\s*</output>)?"
    ),
]
# Gemini CLI
_AT_THE_END = re.compile(
    rf"\nExit Code: {_CODE}\n(?:Signal: .*\n)?(?:Background PIDs: .*\n)?Process Group PGID: .*"
    r"(?:\n</untrusted_context>)?\Z"
)
_NO_OUTPUT = "Output: (empty)"
# How a Unix program reports that a system call failed
_COMPLAINT = re.compile(
    r"(?P<program>\S+): .*(?:No such file or directory|Permission denied|Not a directory"
    r"|Is a directory|File exists|Directory not empty|Read-only file system)(?: \(os error \d+\))?"
)
_COMMAND_IN_A_SCRIPT = re.compile(r"""\bcmd["']?: ?(["'`])((?:\\.|(?!\1)[^\\])*+)\1""")
_END_CHARS, _COMMAND_CHARS = 400, 10_000
_SEPARATORS = "();|&\n"
_CODE_KEYS, _OUTPUT_KEYS = ("exit_code", "exitCode", "returncode"), ("output", "stdout", "stderr")
# With status 1, these answer a question with "no".
_QUESTION = re.compile(
    r"(?:\w+=\S* )*(?:\S*/)?(?:[efz]?grep|rg|ag|ack|pgrep|diff|cmp|test|\[\[?|which|command -v"
    r"|git (?:-C \S+ |--no-pager )*(?:grep|diff|check-ignore))(?: |$)"
)


def command_failed(result: object, arguments: object) -> bool | None:
    """None if the result gives no exit status."""
    if (printed := script_output(result)) is not None:
        return _script_failed(printed, str(arguments))
    statuses = _statuses(parsed(result))
    if not statuses:
        return None
    return any(
        code != 0 and not (code == 1 and _answers_no(arguments, is_silent=is_silent))
        for code, is_silent in statuses
    )


def only_complains(result: str, arguments: object) -> bool:
    """Whether all that came back is the last command's own complaint, for want of a status."""
    if len(result) > _COMMAND_CHARS:
        return False
    complaints = [_COMPLAINT.fullmatch(line) for line in result.strip().splitlines()]
    programs = {complaint and complaint["program"] for complaint in complaints}
    if len(programs) != 1 or None in programs:
        return False
    return any(last.partition(" ")[0] in programs for last in _commands(parsed(arguments))[-1:])


def parsed(value: object) -> Any:
    """The value, or the JSON that it holds as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _script_failed(printed: str, script: str) -> bool:
    """A script's commands are like a batch: it fails only if all that it tells of have failed."""
    lines = _COMMAND_IN_A_SCRIPT.findall(script[:_COMMAND_CHARS])
    commands = [{"cmd": re.sub(r"""\\(["'`])""", r"\1", line)} for _, line in lines]
    statuses = [(int(s["code"]), bool(s["silent"])) for s in SCRIPTED_COMMAND.finditer(printed)]
    if not statuses:
        return len(commands) == 1 and only_complains(printed, commands[0])
    return not any(
        code == 0 or (code == 1 and any(_answers_no(c, is_silent=is_silent) for c in commands))
        for code, is_silent in set(statuses)
    )


def _statuses(result: Any) -> list[tuple[int, bool]]:
    """Each command's exit status, and whether it printed nothing."""
    match result:
        case str():
            for pattern in _AT_THE_START:
                if found := pattern.match(result):
                    return [(int(found["code"]), not result[found.end() :].strip())]
            result = unwrapped(result)
            found = _AT_THE_END.search(result, max(0, len(result) - _END_CHARS))
            return [(int(found["code"]), result[: found.start()] == _NO_OUTPUT)] if found else []
        case [{"outcome": dict()}, *_]:  # OpenAI's shell tool
            return [s for part in result if isinstance(part, dict) for s in _statuses(part)]
        case dict() if any(key in result for key in (*_OUTPUT_KEYS, "output_head")):
            is_silent = not any(map(result.get, (*_OUTPUT_KEYS, "output_head")))
            places = (result, result.get("metadata"), result.get("outcome"))
            codes = (p.get(key) for p in places if isinstance(p, dict) for key in _CODE_KEYS)
            return [(code, is_silent) for code in codes if type(code) is int]
    return []


def _answers_no(arguments: object, *, is_silent: bool) -> bool:
    """Whether status 1 is that of a search or a test: the last command, or any if all is quiet."""
    commands = _commands(parsed(arguments))
    return any(map(_QUESTION.match, commands if is_silent else commands[-1:]))


def _commands(arguments: Any) -> list[str]:
    match arguments:
        case {"cmd": line} | {"command": line} | {"commands": [*_, line]}:
            pass
        case _:
            return []
    match line:
        case [_, "-c" | "-lc", str(script)] | str(script):
            pass
        case list():
            return [" ".join(map(str, line))]
        case _:
            return []
    words = shlex.shlex(script[:_COMMAND_CHARS].replace("\\\n", " "), None, True, _SEPARATORS)
    words.whitespace, words.whitespace_split, words.commenters = " \t\r", True, ""
    try:
        # The & of 2>&1 parts no commands.
        parts = groupby(
            words, key=lambda word: word not in ("", "&") and not word.strip(_SEPARATORS)
        )
        return [" ".join(part) for is_separator, part in parts if not is_separator]
    except ValueError:  # a quote is left open
        return [script]
