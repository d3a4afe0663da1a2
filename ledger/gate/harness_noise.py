"""What coding agents add to a tool's result that differs each time and tells of no progress.

Each rule knows the exact place where a harness puts its text, so that the same words in a
command's own output are still compared.
"""

import re
from typing import Any

# Codex puts these lines before a command's output. While the command is still running, its header
# has another line and does not match: waiting for a quiet build is no loop.
_CODEX_HEADER = re.compile(
    r"(?P<chunk>Chunk ID: \w+\n)?"
    r"(?P<before>Exit code: -?\d+\n|Script (?:completed|failed)\n)?"
    r"Wall time:? [\d.]+ seconds\n"
    r"(?=(?:(?:Process exited with code|Original token count:|Total output lines:) -?\d+\n"
    r"|Warning: truncated output.*\n)*Output:)"
)
_CODEX_KEYS = {"chunk_id": "chunk id", "wall_time_seconds": "wall time"}
# A script of Codex's prints a command's result as JSON, in any structure. Within the command's
# own output the quotes are escaped, and a command that is still running has no exit code.
SCRIPTED_COMMAND = re.compile(
    r'"chunk_id": ?"\w+",\s*"wall_time_seconds": ?[\d.e-]+,\s*'
    r'(?="exit_code": ?(?P<code>-?\d{1,10})'
    r'(?P<silent>,\s*(?:"original_token_count": ?\d+,\s*)?"output": ?"")?)'
)
_SCRIPT_HEADER = re.compile(r"Script completed\nWall time:? [\d.]+ seconds\nOutput:\s*")
# Gemini CLI wraps what came from outside, with its own last lines.
_UNTRUSTED = re.compile(
    r'<untrusted_context(?: source="[\w-]*")?>\n(.*)\n</untrusted_context>', re.DOTALL
)
_SAVED_OUTPUT = re.compile(
    r"(Full output saved to: |For full output see: )"
    r".{0,400}?[/\\]tool-(?:results|outputs?)[/\\]\S+"
)
_COUNTDOWN = (
    r"(?:<total_tokens>[\w,]+ tokens left</total_tokens>"
    r"|(?:<system_warning>)?Token usage: \d+/\d+; \d+ remaining(?:</system_warning>)?)"
)
_ENDINGS = {
    "token countdown": re.compile(
        rf"(?:{_COUNTDOWN}|<system-reminder>\s*{_COUNTDOWN}\s*</system-reminder>)\Z"
    ),
    "sub-agent's usage": re.compile(r"<usage>(?:[a-z_]+: \d+\s*)+</usage>\Z"),
    "sub-agent's id": re.compile(r"^agentId: \w+ \(.*\)\Z", re.MULTILINE),
    "process group id": re.compile(r"^Process Group PGID: \d+\Z", re.MULTILINE),
}
_ENDING_CHARS, _MOST_ENDINGS = 400, 32
_OPEN, _CLOSE = "<system-reminder>", "</system-reminder>"


def without_noise(result: Any, found: set[str]) -> Any:
    """The result without its harness's additions, whose names are added to `found`."""
    match result:
        case str():
            return _text(result, found)
        case [{"type": str()}, *_]:
            return _blocks(result, found)
        case {"output": str(), "metadata": {"exit_code": int(), "duration_seconds": _} as about}:
            found.add("wall time")
            return {**result, "metadata": {**about, "duration_seconds": None}}
        case {"output": str(), "exit_code": int(), "wall_time_seconds": _, "chunk_id": _}:
            found.update(_CODEX_KEYS.values())
            return {key: value for key, value in result.items() if key not in _CODEX_KEYS}
        case {"output": str(output)}:
            return {**result, "output": _text(output, found)}
    return result


def script_output(result: object) -> str | None:
    """What a script of Codex's printed, if this is the result of one that ran to its end."""
    if isinstance(result, str) and (header := _SCRIPT_HEADER.match(result)):
        return result[header.end() :]
    return None


def unwrapped(text: str) -> str:
    """The text without the tags that a harness put around all of it."""
    wrapped = _UNTRUSTED.fullmatch(text)
    return wrapped[1] if wrapped else text


def _blocks(blocks: list[Any], found: set[str]) -> Any:
    """A harness may add its text as a block of its own, so the texts are joined."""
    texts, others = [], []
    for block in blocks:
        match block:
            case {"type": "text" | "input_text", "text": str(text), **rest} if rest.keys() <= {
                "cache_control"
            }:
                texts.append(text)
            case _:
                others.append(block)
    joined = _text("\n".join(texts), found)
    return [joined, *others] if others else joined


def _text(text: str, found: set[str]) -> str:
    text = unwrapped(text)
    if header := _CODEX_HEADER.match(text):
        found.update(["wall time", "chunk id"] if header["chunk"] else ["wall time"])
        text = (header["before"] or "") + text[header.end() :]
        if text.startswith("Script ") and SCRIPTED_COMMAND.search(text):
            found.add("chunk id")
            text = SCRIPTED_COMMAND.sub("", text)
    text, paths = _SAVED_OUTPUT.subn(r"\1", text)
    if paths:
        found.add("path of the saved output")
    for _ in range(_MOST_ENDINGS):
        text = text.rstrip()
        if (ending := _ending(text)) is None:
            break
        name, start = ending
        found.add(name)
        text = text[:start]
    return text


def _ending(text: str) -> tuple[str, int] | None:
    """The name and the start of what a harness put at the very end of this text."""
    tail = max(0, len(text) - _ENDING_CHARS)
    for name, pattern in _ENDINGS.items():
        if match := pattern.search(text, tail):
            return name, match.start()
    # A reminder with nothing before it is the result itself, such as the length of a short file.
    if text.endswith(_CLOSE) and (start := text.rfind(_OPEN)) > 0 and text[:start].strip():
        return "system reminder", start
    return None
