"""Whether a result that was read from traffic says that its tool failed."""

import re

from ledger.gate.exit_status import command_failed, only_complains, parsed

_FAILURE_START = re.compile(
    # Plain agents, the Agents SDK and LangChain. ERROR in capitals is the level of a log line.
    r"\s*+(?:(?!ERROR)(?i:[\w.]{0,60}(?:error|exception)\s?[:(])"
    r"|(?i:error\s*$|traceback \(most recent call last\)|an error occurred|<tool_use_error>)"
    r"|[Ee]rror (?i:calling|executing|invoking|running|while)\b"
    r"|[Tt]ool '[^']*' failed after \d+ attempt"
    # Codex
    r"|failed to parse function arguments: |unsupported (?:custom tool )?call: "
    r"|apply_patch verification failed|(?:exec_command|write_stdin) failed|execution error: "
    r"|Script failed\nWall time"
    # The Vercel AI SDK
    r"|Model tried to call unavailable tool '|Invalid (?:input|arguments) for tool \S+: "
    # opencode
    r"|The \S+ tool was called with invalid arguments|The arguments provided to the tool are inv"
    r"|File not found: |File \S+ not found$|Could not find oldString|oldString not found"
    r"|Found multiple matches for oldString|You must read (?:the )?file |Tool execution aborted"
    # It gives no exit status, so only a complaint, such as the shell's, tells of a failed command.
    r"|(?:/\S*/)?(?:ba|z)?sh:.{0,200}(?:not found|No such file or directory).{0,200}\s*\Z)"
)
# pydantic-ai's request to try again, and opencode's timeout
_FAILURE_END = re.compile(
    r"(?:Fix the errors and try again\."
    r"|tool terminated command after exceeding timeout .*\n</(?:bash|shell)_metadata>)\Z"
)
_END_CHARS = 400


def reads_as_failure(content: object, arguments: object = None) -> bool:
    """Most formats have no flag for a failed tool, so its result has to say so."""
    if isinstance(content, str) and (
        _FAILURE_START.match(content) or _FAILURE_END.search(content[-_END_CHARS:])
    ):
        return True
    if (failed := command_failed(content, arguments)) is not None:
        return failed
    if isinstance(content, str) and only_complains(content, arguments):
        return True
    content = parsed(content)
    return isinstance(content, dict) and any(map(content.get, ("error", "is_error", "isError")))
