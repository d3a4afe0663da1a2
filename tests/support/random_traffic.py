"""A seeded run of several conversations, whose agents edit their history as they go."""

import json
import random
from contextlib import suppress
from typing import NamedTuple
from unittest.mock import patch

import httpx2

from ledger import Halted, Ledger, Limits
from ledger.http.guard import Guard
from ledger.http.wrap import guard_http_client
from tests.support.clock import Clock
from tests.support.ledger_reader import events_of, rows
from tests.support.provider import chat_reply

_WORDS = ("ok", "Error: no", "Ä → 😀", "\ud800", "a SECRET", '"},{"', "input_audio", "x" * 300)
# Python takes the first three for equal, and the last two too.
_ARGUMENTS = ({"n": 1}, {"n": 1.0}, {"n": True}, {"n": 2**70}, {"a": 1, "b": 2}, {"b": 2, "a": 1})
_MARKS = ({"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"})
_STYLES = (
    *[{"separators": (",", ":"), "ensure_ascii": False}] * 3,
    {},
    {"indent": 1, "sort_keys": True},
)


class Format(NamedTuple):
    path: str
    key: str  # of the history
    words: object  # each of these three gives items of the history
    calls: object
    result: object
    reply: object  # takes the items of the model's turn, and the input tokens


def _blocks(role, blocks, key="content"):
    return [{"role": role, key: list(blocks)}]


FORMATS = {
    "chat": Format(
        "/chat/completions",
        "messages",
        lambda role, text: [{"role": role, "content": text}],
        lambda tools: [chat_reply(tools=tools)["choices"][0]["message"]],
        lambda id_, name, text: [{"role": "tool", "tool_call_id": id_, "content": text}],
        lambda said, tokens: chat_reply(usage=(tokens, 9)) | {"choices": [{"message": said[0]}]},
    ),
    "messages": Format(
        "/v1/messages",
        "messages",
        lambda role, text: _blocks(role, [{"type": "text", "text": text}]),
        lambda tools: _blocks(
            "assistant", ({"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a in tools)
        ),
        lambda id_, name, text: _blocks(
            "user", [{"type": "tool_result", "tool_use_id": id_, "content": text}]
        ),
        lambda said, tokens: said[0] | {"usage": {"input_tokens": tokens, "output_tokens": 9}},
    ),
    "responses": Format(
        "/responses",
        "input",
        lambda role, text: [{"type": "message", "role": role, "content": text}],
        lambda tools: [
            {"type": "function_call", "call_id": i, "name": n, "arguments": json.dumps(a)}
            for i, n, a in tools
        ],
        lambda id_, name, text: [{"type": "function_call_output", "call_id": id_, "output": text}],
        lambda said, tokens: {
            "output": said,
            "usage": {"input_tokens": tokens, "output_tokens": 9},
        },
    ),
    "ollama": Format(
        "/api/chat",
        "messages",
        lambda role, text: [{"role": role, "content": text}],
        lambda tools: _blocks(
            "assistant",
            ({"function": {"name": n, "arguments": a}} for _, n, a in tools),
            "tool_calls",
        ),
        lambda id_, name, text: [{"role": "tool", "tool_name": name, "content": text}],
        lambda said, tokens: {"message": said[0], "prompt_eval_count": tokens, "eval_count": 9},
    ),
    "converse": Format(
        "/model/anthropic.claude-haiku-4-5/converse",
        "messages",
        lambda role, text: _blocks(role, [{"text": text}]),
        lambda tools: _blocks(
            "assistant", ({"toolUse": {"toolUseId": i, "name": n, "input": a}} for i, n, a in tools)
        ),
        lambda id_, name, text: _blocks(
            "user", [{"toolResult": {"toolUseId": id_, "content": [{"text": text}]}}]
        ),
        lambda said, tokens: {
            "output": {"message": said[0]},
            "usage": {"inputTokens": tokens, "outputTokens": 9},
        },
    ),
    "gemini": Format(
        "/v1beta/models/gemini-2.5-flash:generateContent",
        "contents",
        lambda role, text: _blocks(role.replace("assistant", "model"), [{"text": text}], "parts"),
        lambda tools: _blocks(
            "model", ({"functionCall": {"name": n, "args": a}} for _, n, a in tools), "parts"
        ),
        lambda id_, name, text: _blocks(
            "user", [{"functionResponse": {"name": name, "response": {"result": text}}}], "parts"
        ),
        lambda said, tokens: {
            "candidates": [{"content": said[0], "finishReason": "STOP"}],
            "usageMetadata": {"promptTokenCount": tokens, "candidatesTokenCount": 9},
        },
    ),
}


def exchanges(wire, seed, count):
    """Each request's bytes, with its reply."""
    rng = random.Random(seed)
    lines = [wire.words("user", "Begin.")]
    for number in range(count):
        line = rng.choice(lines)
        place = rng.randrange(len(line))
        match rng.randrange(16):
            case 0 if seed % 2:
                lines.append(line := line[: place + 1])
            case 1:
                line[place : place + 1] = wire.words("user", rng.choice(_WORDS))
            case 2:
                del line[1:place]
            case 3:
                line.insert(place, line[rng.randrange(len(line))])
            case 4:
                line[:] = json.loads(json.dumps(line).replace('"n": 1}', '"n": 1.0}'))
            case 5:
                line[:0] = wire.words("system", rng.choice(_WORDS))
        history = json.loads(json.dumps(line))
        for item in history[len(history) - rng.randrange(3) :]:
            holder = item["content"][-1] if isinstance(item.get("content"), list) else item
            holder["cache_control"] = rng.choice(_MARKS)
        tools = [{"name": "find", "headers": rng.choice([None, {"key": "private"}])}]
        body = {"model": "claude-haiku-4-5", wire.key: history, "tools": tools, "stream": False}
        request = json.dumps(body, **rng.choice(_STYLES)).encode(errors="backslashreplace")

        ids = (f"call-{rng.choice([number, number, 0])}-{n}" for n in range(rng.randrange(4)))
        asked = [(id_, rng.choice(["find", "read"]), rng.choice(_ARGUMENTS)) for id_ in ids]
        said = wire.calls(asked) if asked else wire.words("assistant", rng.choice(_WORDS))
        yield request, wire.reply(said, len(request) // 4)
        line += said
        for id_, name, _ in rng.sample(asked, len(asked)):
            line += wire.result(id_, name, rng.choice(_WORDS)) if rng.randrange(30) else []
        for _ in range(rng.choice([0, 0, 0, 1, 6]) if asked else 1):
            line += wire.words("user", rng.choice(_WORDS))


def recorded(db, wire, seed, count):
    """All that such a run sends to its provider, and all that it stores."""
    sent, redact = [], (lambda text: text.replace("SECRET", "***")) if seed % 3 == 0 else None

    def answer(request):
        sent.append(request.read())
        return httpx2.Response(200, content=json.dumps(reply))

    plain = httpx2.Client(base_url="http://127.0.0.1", transport=httpx2.MockTransport(answer))
    with (
        patch("ledger.gate.run_start.new_secret", lambda: b"the same in each run"),
        Ledger(db, clock=Clock(), redact=redact) as book,
        suppress(Halted),
        book.run("traffic", Limits(max_output_tokens_per_call=500, enforce=False)) as run,
    ):
        client = guard_http_client(plain, Guard(httpx2, run))
        for request, reply in exchanges(wire, seed, count):  # noqa: B007
            client.post(wire.path, content=request)
    return {
        "sent": sent,
        "events": events_of(db, run.id)[1:],
        "content": rows(db, "SELECT digest, form, data FROM content ORDER BY 1"),
        "sizes": rows(db, "SELECT tokens FROM prompt_sizes ORDER BY 1"),
    }
