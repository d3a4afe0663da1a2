"""Real exchanges, sent through the real SDKs, give the tokens and tools that they are known to."""

import asyncio
import json
from contextlib import suppress

import anthropic
import ollama
import openai
import pytest

from ledger import Ledger, Limits
from tests.ledger.providers.dialects import client_of
from tests.support.ledger_reader import events_of, findings, rows
from tests.support.provider import Response

SDK_ERRORS = (openai.APIError, anthropic.APIError)


def method_for(book, url, endpoint, is_async):
    if endpoint == "/api/chat":
        return book.wrap(client_of(ollama, url, is_async)).chat
    settings = {"max_retries": 0, "timeout": 30}
    if endpoint.startswith("/v1/messages"):
        return book.wrap(client_of(anthropic, url, is_async, **settings)).messages.create
    base = url + endpoint.removesuffix("/chat/completions").removesuffix("/responses")
    client = book.wrap(client_of(openai, base, is_async, **settings))
    return (client.responses if endpoint.endswith("/responses") else client.chat.completions).create


def arguments_for(exchange):
    request = exchange["request"]
    if exchange["endpoint"] == "/api/chat":
        return request
    named = {key: request[key] for key in ("model", "messages", "max_tokens") if key in request}
    return {**named, "stream": request.get("stream", False), "extra_body": request}


def send(book, provider, exchange, is_async):
    body = exchange["body"]
    body = (body if isinstance(body, str) else json.dumps(body)).encode()
    chunks = (body[start : start + 257] for start in range(0, len(body), 257))
    content_type = exchange["content_type"] or "application/json"
    provider.answers(Response(chunks, exchange["status"], content_type))
    create = method_for(book, provider.url, exchange["endpoint"], is_async)
    arguments = arguments_for(exchange)

    async def read_async():
        reply = await create(**arguments)
        return [part async for part in reply] if arguments["stream"] else reply

    with book.run("exchange", Limits()) as run, suppress(*SDK_ERRORS):
        asyncio.run(read_async()) if is_async else list(create(**arguments))
    return run


@pytest.mark.parametrize("is_async", [False, True])
def test_every_exchange_gives_its_known_figures(corpus, provider, sqlite_db, is_async):
    known = json.loads((corpus / "expected.json").read_text())["responses"]
    with Ledger(sqlite_db) as book:
        for name, expected in known.items():
            run = send(book, provider, json.loads((corpus / name).read_text()), is_async)
            _, _, dispatched, outcome, *_ = events_of(sqlite_db, run.id)
            usage = getattr(outcome, "usage", None)
            tokens = usage and (usage.input, usage.cached_input, usage.cache_write, usage.output)
            parts = ("input", "cached_read", "cache_write", "output")
            wanted = tuple(expected[f"{part}_tokens"] or 0 for part in parts)

            assert tokens == (None if expected["input_tokens"] is None else wanted), name
            assert (outcome.error is not None) == expected["error"], name
            tools = rows(sqlite_db, "SELECT tool_calls FROM runs WHERE id = ?", run.id)
            assert tools == [(expected["tool_calls"],)], name
            if usage and not dispatched.request.unbounded:
                assert dispatched.request.input_tokens >= usage.input, name
    assert known and findings(sqlite_db) == []
