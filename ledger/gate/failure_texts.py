"""Whether a result that was read from traffic says that its tool failed."""

import json
import re

# How plain agents, the Agents SDK and LangChain begin a failure, and pydantic-ai ends one.
_FAILURE_START = re.compile(
    r"\s*(?:[\w.]{0,60}(?:error|exception)\s?[:(]|error\s*$|traceback \(most recent call last\)"
    r"|error (?:calling|executing|invoking|running|while)\b|an error occurred|<tool_use_error>"
    r"|tool '[^']*' failed after \d+ attempt)",
    re.IGNORECASE,
)
_FAILURE_END = "Fix the errors and try again."


def reads_as_failure(content: object) -> bool:
    """Most formats have no flag for a failed tool, so its result has to say so."""
    if isinstance(content, str):
        if _FAILURE_START.match(content) or content.endswith(_FAILURE_END):
            return True
        try:
            content = json.loads(content)
        except (ValueError, RecursionError):
            return False
    return isinstance(content, dict) and any(map(content.get, ("error", "is_error", "isError")))
