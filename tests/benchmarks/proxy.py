"""What `exec` and a wrapped client add to a call as its conversation grows.

python -m tests.benchmarks.proxy [--litellm PROGRAM] [--rounds N]

LiteLLM calls out on its own, so `--litellm` needs a network with only loopback. The provider, each
proxy and the measuring command are processes of their own. Every way sends the same request in
turn, so that each meets the same load.
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext, suppress
from http.client import HTTPConnection
from itertools import product
from operator import attrgetter
from pathlib import Path
from secrets import token_hex
from statistics import median
from urllib.parse import urlsplit

from ledger import Ledger, Limits, Usage
from tests.support.provider import Response, chat_reply, serving, sse, streamed

_SIZES_KB = (50, 250, 850)
_WARM_UP_ROUNDS = 3
_KEY = "sk-not-a-real-key"
_GPT, _CLAUDE = "gpt-4o-mini", "claude-haiku-4-5"
_WORDS = ("def", "return", "value", "self", "import", "the", "file", '"name"', "=", "\n   ", "→")
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


def asked(task, turn):
    return f"call_{task}_{turn}", "read", {"path": f"file_{turn}.py"}


def tool_use(call):
    return {"type": "tool_use", **dict(zip(("id", "name", "input"), call, strict=True))}


def result(turn):
    """About 2 KB of a source file."""
    return " ".join(random.Random(turn).choices(_WORDS, k=350))


def chat_request(task, results):
    messages = [{"role": "user", "content": task}]
    for turn, text in enumerate(results):
        call = asked(task, turn)
        messages.append(chat_reply(tools=[call])["choices"][0]["message"])
        messages.append({"role": "tool", "tool_call_id": call[0], "content": text})
    tool = {"type": "function", "function": {"name": "read", "parameters": _SCHEMA}}
    return {"model": _GPT, "messages": messages, "tools": [tool], "max_tokens": 100}


def messages_request(task, results):
    """Its cache mark moves to the last message, as a coding agent's does."""
    messages = [{"role": "user", "content": task}]
    for turn, text in enumerate(results):
        call = asked(task, turn)
        block = {"type": "tool_result", "tool_use_id": call[0], "content": text}
        messages.append({"role": "assistant", "content": [tool_use(call)]})
        messages.append({"role": "user", "content": [block]})
    block["cache_control"] = {"type": "ephemeral"}
    tool = {"name": "read", "input_schema": _SCHEMA}
    return {"model": _CLAUDE, "messages": messages, "tools": [tool], "max_tokens": 100}


_FORMATS = {
    "Chat": ("/chat/completions", chat_request),
    "Chat, streamed": ("/chat/completions", lambda *said: chat_request(*said) | {"stream": True}),
    "Messages": ("/v1/messages", messages_request),
}


def answer(request):
    """Ask for the next file, at once."""
    if not request.content:  # LiteLLM asks about its models as it starts
        return Response({}, 404)
    messages, tokens = request.body["messages"], len(request.content) // 5
    call = asked(messages[0]["content"], len(messages) // 2)
    if "/messages" in request.path:
        head = {"id": "msg_1", "type": "message", "role": "assistant", "model": _CLAUDE}
        usage = {"input_tokens": tokens, "output_tokens": 10}
        return head | {"content": [tool_use(call)], "stop_reason": "tool_use", "usage": usage}
    reply = chat_reply(tools=[call], usage=(tokens, 10), model=_GPT)
    if not request.body.get("stream"):
        return reply
    usage, delta = reply.pop("usage"), reply["choices"][0]["message"]
    delta["tool_calls"][0]["index"] = 0
    choices = {"delta": delta}, {"delta": {}, "finish_reason": "tool_calls"}
    chunks = [reply | {"choices": [{"index": 0, **choice}]} for choice in choices]
    return streamed(sse(*chunks, reply | {"choices": [], "usage": usage}, "[DONE]"))


def growing(size_kb, request_of, rounds):
    """A conversation's requests, of which the middle one of those that are timed has this size."""
    task, results = token_hex(4), [result(turn) for turn in range(size_kb + rounds)]
    turn_bytes = len(encoded(request_of(task, results))) / len(results)
    first = max(1, round(size_kb * 1_000 / turn_bytes) - rounds // 2 - _WARM_UP_ROUNDS)
    return (request_of(task, results[: first + more]) for more in range(_WARM_UP_ROUNDS + rounds))


def encoded(body):
    return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()


def post_to(url):
    address = urlsplit(url)
    connection = HTTPConnection(address.netloc)
    headers = {"content-type": "application/json", "authorization": f"Bearer {_KEY}"}

    def seconds_for(body):
        content, began = encoded(body), time.perf_counter()
        connection.request("POST", address.path, content, headers)
        response = connection.getresponse()
        reply = response.read()
        seconds = time.perf_counter() - began
        assert response.status == 200 and b"call_" in reply, reply
        return seconds

    return seconds_for


def cpu_of(endpoint):
    def seconds_for(body):
        began = time.process_time()
        endpoint.create(**body)
        return time.process_time() - began

    return seconds_for


def added_ms(ways, requests):
    """The median time of the first way, and the median of what each other adds to it."""
    rounds = []
    for body in requests:
        seconds = {way: way(body) for way in random.sample(ways, len(ways))}
        first, *others = (seconds[way] for way in ways)
        rounds.append([first, *(other - first for other in others)])
    return [1_000 * median(column) for column in zip(*rounds[_WARM_UP_ROUNDS:], strict=True)]


def measure_proxies(rounds, direct_url, litellm_url):
    print("| Milliseconds added | KB | `exec` | LiteLLM | Ratio |\n|---|--:|--:|--:|--:|")
    for name, (path, request_of) in _FORMATS.items():
        ours = os.environ["ANTHROPIC_BASE_URL" if name == "Messages" else "OPENAI_BASE_URL"]
        for size_kb in _SIZES_KB:
            ways = [post_to(url + path) for url in (direct_url, ours, litellm_url) if url]
            _, own, *peer = added_ms(ways, growing(size_kb, request_of, rounds))
            beside = f"{peer[0]:.1f} | {peer[0] / own:.1f}" if peer else "|"
            print(f"| {name} | {size_kb} | {own:.1f} | {beside} |", flush=True)


def measure_floor(rounds, direct_url, folder):
    """`exec` records no request to count tokens, so that shows what relaying alone takes."""

    def commits(body):
        began = time.perf_counter()
        with run.model_call(_CLAUDE, body["messages"][-1], max_output_tokens=100) as call:
            call.record("Done.", Usage(input=500, output=2))
        return time.perf_counter() - began

    print("\n| Milliseconds | KB | Relaying alone | A call's two commits |\n|---|--:|--:|--:|")
    urls = direct_url, os.environ["ANTHROPIC_BASE_URL"]
    with Ledger(f"{folder}/beside.db") as book, book.run("floor", Limits(max_steps=10**6)) as run:
        for size_kb in _SIZES_KB:
            ways = [*(post_to(f"{url}/v1/messages/count_tokens") for url in urls), commits]
            direct, relay, stored = added_ms(ways, growing(size_kb, messages_request, rounds))
            print(f"| Messages | {size_kb} | {relay:.1f} | {stored + direct:.1f} |")


def measure_wrapped(rounds, url, folder):
    from anthropic import Anthropic
    from openai import OpenAI

    print("\n| Milliseconds of CPU | KB | The SDK alone | `book.wrap` adds |\n|---|--:|--:|--:|")
    sdks = (OpenAI, "chat.completions", chat_request), (Anthropic, "messages", messages_request)
    with Ledger(f"{folder}/wrapped.db") as book:
        for (sdk, endpoint, request_of), size_kb in product(sdks, _SIZES_KB):
            client = sdk(base_url=url, api_key=_KEY)
            with book.run("wrapped", Limits(max_steps=10**6)):
                ways = [cpu_of(attrgetter(endpoint)(each)) for each in (client, book.wrap(client))]
                own, added = added_ms(ways, growing(size_kb, request_of, rounds))
            print(f"| {sdk.__name__} | {size_kb} | {own:.1f} | {added:.1f} |")


@contextmanager
def litellm_proxy(program, provider_url, folder):
    """With no database, so it stores nothing and keeps to no budget."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("LiteLLM needs a network with only loopback; run `make bench-proxy`")
    reach = {"api_base": provider_url, "api_key": _KEY}
    models = [
        {"model_name": model, "litellm_params": {"model": f"{maker}/{model}", **reach}}
        for maker, model in (("openai", _GPT), ("anthropic", _CLAUDE))
    ]
    config, log = Path(folder, "litellm.yaml"), Path(folder, "litellm.log")
    config.write_text(json.dumps({"model_list": models, "general_settings": {"master_key": _KEY}}))
    settings = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR", "PYTHONPATH": ""}
    settings |= {"LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True", "LITELLM_MODE": "PRODUCTION"}
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    command = [program, "--config", config, "--host", host, "--port", str(port)]
    command += ["--telemetry", "False"]
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=os.environ | settings, stdout=output, stderr=output) as proxy,
    ):
        try:
            while proxy.poll() is None:
                with suppress(ConnectionError), socket.create_connection((host, port)):
                    break
                time.sleep(0.2)
            else:
                sys.exit(log.read_text())
            yield f"http://{host}:{port}"
        finally:
            proxy.terminate()


def main(litellm, rounds):
    with serving() as provider, tempfile.TemporaryDirectory() as folder:
        provider.script = lambda request: provider.requests.clear() or answer(request)
        names = ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "OLLAMA_HOST")
        os.environ.update(dict.fromkeys(names, provider.url), no_proxy="127.0.0.1")
        guard = ["-m", "cli", "--db", f"{folder}/runs.db", "exec", "--max-steps", "1000000", "--"]
        inner = [sys.executable, "-m", "tests.benchmarks.proxy", "--rounds", str(rounds)]
        with litellm_proxy(litellm, provider.url, folder) if litellm else nullcontext("") as peer:
            proxies = [*inner, "--proxies", provider.url, peer, folder]
            subprocess.run([sys.executable, *guard, *proxies], check=True)
        subprocess.run([*inner, "--wrapped", provider.url, folder], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--litellm", help="the program that starts LiteLLM's proxy")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--proxies", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--wrapped", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.proxies:
        direct_url, litellm_url, folder = options.proxies
        measure_proxies(options.rounds, direct_url, litellm_url)
        measure_floor(options.rounds, direct_url, folder)
    elif options.wrapped:
        measure_wrapped(options.rounds, *options.wrapped)
    else:
        main(options.litellm, options.rounds)
