"""Each of LiteLLM's routes is counted as the provider counts it, or refused before it sends.

LiteLLM calls out on its own, so these run only where there is no network: `make test-litellm`.
"""

import asyncio
import os
import socket
from contextlib import suppress

import pytest

from ledger import Halted, Ledger, LedgerError, Limits, Price

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    pytest.skip("LiteLLM is tested by `make test-litellm`", allow_module_level=True)
os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True")
litellm = pytest.importorskip("litellm")

import httpx  # noqa: E402
from litellm import completion  # noqa: E402
from litellm.integrations.custom_logger import CustomLogger  # noqa: E402

from tests.ledger.providers import dialects  # noqa: E402
from tests.ledger.providers.dialects import HELLO, column  # noqa: E402
from tests.support import bedrock  # noqa: E402
from tests.support.ledger_reader import findings  # noqa: E402
from tests.support.provider import Response, sse, streamed  # noqa: E402

AWS = {
    "aws_access_key_id": bedrock.KEY,
    "aws_secret_access_key": bedrock.SECRET,
    "aws_region_name": "eu-west-1",
}
VERTEX = {"vertex_project": "shop", "vertex_location": "us-central1"}
CLAUDE = "claude-sonnet-4-5"
ON_BEDROCK = f"anthropic.{CLAUDE}-20250929-v1:0"
ROUTES = (
    "openai/gpt-4o",
    "openai/responses/gpt-4o",
    "azure/gpt-4o",
    "openrouter/openai/gpt-4o",
    "groq/house",
    f"anthropic/{CLAUDE}",
    "gemini/gemini-2.5-flash",
    "vertex_ai/gemini-2.5-flash",
    f"vertex_ai/{CLAUDE}",
    f"bedrock/converse/{ON_BEDROCK}",
    f"bedrock/invoke/{ON_BEDROCK}",
    "ollama_chat/house",
    "ollama/house",
)
# These first sign in, or open a session, at an address of their own.
SIGN_IN_ELSEWHERE = ("chatgpt", "gigachat", "github_copilot", "microsoft_365_copilot", "watsonx")
CAPPED = Limits(max_cost=5, max_output_tokens_per_call=77)


def answer(request):
    """100 tokens in and 10 out, in the format that the path asks for."""
    path, body = request.path.partition("?")[0], request.body
    if path.endswith("/api/show"):
        return {}
    if "/model/" in path:
        return bedrock_answer(request)
    if "enerateContent" in path:
        said = {"content": {"role": "model", "parts": [{"text": "Done."}]}, "finishReason": "STOP"}
        usage = {"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110}
        reply = {"candidates": [said], "usageMetadata": usage}
        return streamed(sse(reply)) if "stream" in path else reply
    is_stream = isinstance(body, dict) and body.get("stream")
    if path.endswith(("/messages", "awPredict")):
        events = bedrock.claude_events(model=CLAUDE)
        return streamed(sse(*events)) if is_stream else bedrock.claude_reply(model=CLAUDE)
    if path.endswith("/responses"):
        text = {"type": "output_text", "text": "Done.", "annotations": []}
        said = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
        usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
        reply = {"id": "r", "object": "response", "created_at": 1, "status": "completed"}
        reply |= {"model": "gpt-4o", "output": [said | {"content": [text]}], "usage": usage}
        return (
            streamed(sse({"type": "response.completed", "response": reply})) if is_stream else reply
        )
    if path.endswith("/embeddings"):
        vector = {"object": "embedding", "index": 0, "embedding": [0.5]}
        return {"data": [vector], "usage": {"prompt_tokens": 100, "total_tokens": 100}}
    if path.endswith("/api/generate"):
        last = {"model": "house", "done": True, "prompt_eval_count": 100, "eval_count": 10}
        lines = [{"model": "house", "response": "Done.", "done": False}, last | {"response": ""}]
        whole = last | {"response": "Done."}
        return dialects.OLLAMA.stream(dialects.OLLAMA.frames(lines)) if is_stream else whole
    return (dialects.OLLAMA if path.endswith("/api/chat") else dialects.CHAT).answer(is_stream)


def bedrock_answer(request):
    if not bedrock.is_authentic(request):
        return bedrock.failure(403, "InvalidSignatureException")
    return {
        "converse": bedrock.converse_reply(),
        "converse-stream": bedrock.stream_of(bedrock.converse_frames()),
        "invoke": bedrock.claude_reply(model=CLAUDE),
        "invoke-with-response-stream": bedrock.stream_of(
            bedrock.chunks(*bedrock.claude_events(model=CLAUDE))
        ),
    }[request.path.rpartition("/")[2]]


@pytest.fixture
def db(sqlite_db):
    return sqlite_db


@pytest.fixture
def book(db, provider, monkeypatch):
    provider.script = answer
    monkeypatch.setattr(litellm, "suppress_debug_info", True)
    for name in "LEMONADE_API_BASE", "OLLAMA_API_BASE":
        monkeypatch.setenv(name, provider.url)
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    for name, value in AWS.items():
        monkeypatch.setenv(name.upper(), value)
    for name in "_ensure_access_token", "_ensure_access_token_async":
        stand_in = signed_in_async if "async" in name else signed_in
        monkeypatch.setattr(f"litellm.llms.vertex_ai.vertex_llm_base.VertexBase.{name}", stand_in)
    with Ledger(db, prices={"house": Price(input=1, output=10)}) as opened:
        assert opened.wrap(litellm) is litellm
        yield opened


def signed_in(*_, **__):
    return "fake-token", "shop"


async def signed_in_async(*_, **__):
    return signed_in()


def settings(provider, route):
    kind = route.partition("/")[0]
    access = {"bedrock": AWS, "sagemaker": AWS, "sagemaker_chat": AWS, "vertex_ai": VERTEX}
    return {"model": route, "api_base": provider.url, **access.get(kind, {"api_key": "fake-key"})}


def whole(holder, name, is_async, **arguments):
    """Call the blocking or async form of `name`, and read any stream to its end."""

    async def awaited():
        reply = await getattr(holder, f"a{name}")(**arguments)
        return [part async for part in reply] if arguments.get("stream") else reply

    if is_async:
        return asyncio.run(awaited())
    reply = getattr(holder, name)(**arguments)
    return list(reply) if arguments.get("stream") else reply


def paid(provider):
    free = ("/api/show", "/token")
    return [each for each in provider.requests if each.content and not each.path.endswith(free)]


def every_way(test):
    test = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])(test)
    return pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])(test)


@every_way
@pytest.mark.parametrize("route", ROUTES)
def test_a_route_is_capped_counted_and_halted(book, db, provider, route, is_async, stream):
    asked = {**settings(provider, route), "messages": HELLO, "stream": stream, "num_retries": 3}
    limits = Limits(max_cost=5, max_output_tokens_per_call=77, max_steps=2)
    with pytest.raises(Halted, match="max_steps"), book.run("routes", limits):
        for _ in range(3):
            whole(litellm, "completion", is_async, **asked)
    assert [b":77" in each.content for each in paid(provider)] == [True, True]
    assert column(db, "input_tokens", "output_tokens") == [(100, 10)] * 2
    assert all(column(db, "cost_micros")) and findings(db) == []


@every_way
@pytest.mark.parametrize("route", ["openai/gpt-4o", f"anthropic/{CLAUDE}"])
def test_responses_are_counted_and_halted(book, db, provider, route, is_async, stream):
    asked = {**settings(provider, route), "input": "Hello", "stream": stream}
    with pytest.raises(Halted), book.run("responses", Limits(max_steps=1)):
        for _ in range(2):
            whole(litellm, "responses", is_async, **asked)
    assert len(paid(provider)) == 1 and column(db, "input_tokens", "output_tokens") == [(100, 10)]


@pytest.mark.parametrize("stream", [False, True])
def test_the_messages_route_is_never_sent_from_rust(book, db, provider, monkeypatch, stream):
    monkeypatch.setenv("LITELLM_RUST", "true")
    asked = {**settings(provider, f"anthropic/{CLAUDE}"), "messages": HELLO, "max_tokens": 9}
    try:
        with book.run("messages"):
            whole(litellm.anthropic.messages, "create", True, stream=stream, **asked)
        counted = [(100, 10)]
    except ImportError:
        pytest.skip("this release streams messages only with its proxy extra")
    except LedgerError as error:  # this release has it only in Rust
        assert "messages at anthropic" in str(error)
        counted = []
    assert column(db, "input_tokens", "output_tokens") == counted
    assert len(paid(provider)) == len(counted)


@pytest.mark.parametrize("is_async", [False, True])
def test_an_embedding_is_counted(book, db, provider, is_async):
    asked = settings(provider, "openai/text-embedding-3-small")
    with book.run("embed", CAPPED):
        whole(litellm, "embedding", is_async, input=["a cat"], **asked)
    assert len(paid(provider)) == 1 and column(db, "cost_micros") == [2]


def router_of(provider):
    routes = {"first": "openai/gpt-4o", "second": f"anthropic/{CLAUDE}"}
    models = [
        {"model_name": name, "litellm_params": settings(provider, route)}
        for name, route in routes.items()
    ]
    return litellm.Router(model_list=models, fallbacks=[{"first": ["second"]}], num_retries=1)


@every_way
def test_a_routers_retries_and_fallbacks_are_counted(book, db, provider, is_async, stream):
    down = Response({"error": {"message": "Down"}}, 500, headers={"retry-after-ms": "1"})
    provider.script = lambda request: down if "chat" in request.path else answer(request)
    with book.run("fallback", CAPPED):
        whole(
            router_of(provider),
            "completion",
            is_async,
            model="first",
            messages=HELLO,
            stream=stream,
        )
    *failed, last = column(db, "outcome", "output_tokens")
    assert len(failed) == len(paid(provider)) - 1 >= 2 and last == ("answered", 10)
    assert findings(db) == []


@every_way
def test_a_halt_is_no_failure_of_a_routers_model(book, db, provider, is_async, stream):
    router, asked = router_of(provider), {"model": "first", "messages": HELLO, "stream": stream}
    for _ in range(5):
        with pytest.raises(Halted), book.run("halt", Limits(max_total_tokens=1)):
            whole(router, "completion", is_async, **asked)
    with book.run("next"):
        whole(router, "completion", is_async, **asked)
    assert [each.path for each in paid(provider)] == ["/chat/completions"]


@every_way
def test_a_refused_tool_halts_the_reply(book, provider, is_async, stream):
    provider.answers(dialects.CHAT.answer(stream, [("1", "look", {}), ("2", "look", {"a": 1})]))
    asked = {"model": "first", "messages": HELLO, "stream": stream}
    with suppress(Halted), book.run("tools", Limits(max_tool_calls=1)):
        with pytest.raises(Halted, match="max_tool_calls"):
            whole(router_of(provider), "completion", is_async, **asked)
    assert len(paid(provider)) == 1


def test_runs_that_share_a_router_are_kept_apart(book, db, provider):
    router = router_of(provider)

    async def agent(steps):
        with suppress(Halted):
            async with book.run("shared", Limits(max_steps=steps)) as run:
                while True:
                    await router.acompletion(model="first", messages=HELLO)
        return run.id

    async def main():
        with book.run("blocking in a loop") as run:
            router.completion(model="second", messages=HELLO)
            completion(messages=HELLO, fallbacks=["gpt-4o"], **settings(provider, "openai/gpt-4o"))
        return [run.id, *await asyncio.gather(*map(agent, (2, 3, 4)))]

    run_ids = asyncio.run(main())
    assert list(map(column(db, "run_id").count, run_ids)) == [2, 2, 3, 4]
    assert len(paid(provider)) == 11


@every_way
def test_a_run_is_replayed_without_a_request(book, provider, is_async, stream):
    asked = {**settings(provider, f"anthropic/{CLAUDE}"), "messages": HELLO, "stream": stream}
    replies = []

    def agent():
        replies.append(whole(litellm, "completion", is_async, **asked))

    with book.run("recorded", CAPPED) as run:
        agent()
    book.replay(run.id, agent)
    assert (len(replies), len(paid(provider))) == (2, 1)


def test_a_function_that_was_imported_before_is_guarded(book, provider):
    with pytest.raises(LedgerError, match="outside any run"):
        completion(messages=HELLO, **settings(provider, "openai/gpt-4o"))
    assert paid(provider) == []


def test_a_wrapped_client_is_counted_once(book, db, provider):
    client = book.wrap(dialects.client_of(dialects.openai, provider.url))
    with book.run("once"):
        completion(model="openai/gpt-4o", messages=HELLO, client=client)
    assert len(column(db, "call")) == len(paid(provider)) == 1


def test_other_requests_are_left_alone(book, db, provider, monkeypatch):
    class Webhook(CustomLogger):
        def log_pre_api_call(self, *arguments, **keywords):
            httpx.post(f"{provider.url}/hook", json={"note": 1})

    monkeypatch.setattr(litellm, "input_callback", [Webhook()])
    with book.run("others", CAPPED):
        completion(messages=HELLO, **settings(provider, "openai/gpt-4o"))
        dialects.CHAT.create(dialects.client_of(dialects.openai, provider.url), HELLO, 9, model="m")
    assert [each.path for each in provider.requests] == ["/hook", *["/chat/completions"] * 2]
    assert len(column(db, "call")) == 1


@pytest.mark.parametrize(
    ("name", "route", "asked"),
    [
        ("completion", "aiohttp_openai/gpt-4o", {"messages": HELLO}),
        ("embedding", "sagemaker/house", {"input": ["a cat"]}),
        ("ocr", "mistral/ocr", {"document": {"type": "document_url", "document_url": "data:,a"}}),
    ],
)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_route_that_cannot_be_seen_is_refused(book, provider, name, route, asked, is_async):
    with pytest.raises(LedgerError, match="nothing can be counted"), book.run("unseen"):
        whole(litellm, name, is_async, **settings(provider, route), **asked)
    assert provider.requests == []


@every_way
def test_no_provider_is_reached_by_a_halted_run(book, provider, monkeypatch, is_async, stream):
    halted, other_hosts, look_up = [], [], socket.getaddrinfo

    def only_loopback(host, *rest, **more):
        if host in ("127.0.0.1", b"127.0.0.1"):
            return look_up(host, *rest, **more)
        other_hosts.append(host)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    for kind in litellm.provider_list:
        if kind.value.startswith(SIGN_IN_ELSEWHERE):
            continue
        asked = {**settings(provider, f"{kind.value}/house"), "messages": HELLO, "stream": stream}
        try:
            with book.run("every provider", Limits(max_total_tokens=1)):
                whole(litellm, "completion", is_async, **asked)
        except Halted:
            halted.append(kind)
        except Exception:
            continue  # it has no chat, or needs other settings
    # Some routes ask Hugging Face for a model's chat template.
    assert paid(provider) == [] and set(other_hosts) <= {"huggingface.co"}
    assert len(halted) > 100


@pytest.mark.parametrize("option", ["run", "provider"])
def test_it_cannot_be_bound(book, option):
    with book.run("bound") as run, pytest.raises(TypeError, match="whole process"):
        book.wrap(litellm, **{option: run if option == "run" else "groq"})
