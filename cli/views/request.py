"""One whole request, laid out for a person. Nothing is cut."""

import json
from typing import Any

from cli.terminal import heading, paragraph, say
from cli.views.formats import recorded
from ledger.queries.content.requests import WholeRequest
from ledger.queries.rows import ShownContent


def say_request(shown: WholeRequest) -> None:
    what = "The refused request" if shown["call"] is None else f"Model call {shown['call']}"
    say(f"{what} of run {shown['run_id']}, at event {shown['version']}")
    if shown["findings"]:
        paragraph("This run fails its audit, so do not rely on what it holds.", colour="red")
    title = f"Arguments for {', '.join(shown['tools'])}" if shown["tools"] else "Request"
    _say_content(title, shown["request"])
    _say_content("Reply", shown["reply"])
    _say_content("Error", shown["error"])


def _say_content(title: str, content: ShownContent | None) -> None:
    if content is None:
        return
    if content["value"] is None:
        heading(title)
        say(f"  {recorded(content)}")
        return
    mark = content["form"] + ", cannot be checked" * ("checked" in content)
    heading(title if mark == "exact" else f"{title} ({mark})")
    _say_value("", content["value"], "  ")


def _say_value(label: str, value: Any, indent: str) -> None:
    """The lines of a long text are marked, so that none can pass for a field of the request."""
    inner = indent + "  " * bool(label)
    if isinstance(value, dict | list) and value:
        if label:
            say(indent + label)
        if isinstance(value, dict):
            for key, item in value.items():
                _say_value(f"{key}:", item, inner)
        else:
            for place, item in enumerate(value):
                _say_value(f"[{place}]", item, inner)
    elif isinstance(value, str) and "\n" in value:
        if label:
            say(indent + label)
        for line in value.split("\n"):
            say(f"{inner}| {line}")
    else:
        text = value if isinstance(value, str) and value.strip() else json.dumps(value)
        say(f"{indent}{label} {text}" if label else indent + text)
