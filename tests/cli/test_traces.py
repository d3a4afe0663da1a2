"""Runs as spans of the real SDK, and those spans imported again."""

import asyncio
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import openai
import pytest
from google.protobuf.json_format import MessageToJson
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from ledger import Call, Complete, Driver, Halted, Ledger, Limits, Usage, tool
from ledger.background import span_ends
from tests.conftest import PRICES
from tests.support.provider import Response, chat_reply


class Traces(SpanProcessor):
    def __init__(self):
        self.provider, self.exporter = (
            TracerProvider(shutdown_on_exit=False),
            InMemorySpanExporter(),
        )
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.provider.add_span_processor(self)
        self.span, self.started = self.provider.get_tracer("app").start_as_current_span, 0

    def on_start(self, span, parent_context=None):
        self.started += 1

    @property
    def spans(self):
        spans = self.exporter.get_finished_spans()
        assert len(spans) == self.started
        return spans

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    @property
    def paths(self):
        """Each span as the last words of the names above it."""
        by_id = {span.context.span_id: span for span in self.spans}

        def path(span):
            above = f"{path(by_id[span.parent.span_id])}/" if span.parent else ""
            return above + span.name.split()[-1]

        return sorted(map(path, by_id.values()))

    @property
    def otlp(self):
        return MessageToJson(encode_spans(self.spans))


@pytest.fixture
def traces(monkeypatch, caplog):
    traces = Traces()
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: traces.provider)
    monkeypatch.setattr(span_ends, "MAX_WAIT_SECONDS", 60)
    yield traces
    assert not [record for record in caplog.get_records("call") if "is lost" in record.message]
    assert not trace.get_current_span().get_span_context().is_valid


@pytest.fixture
def db(sqlite_db):
    return sqlite_db


@pytest.fixture
def book(db):
    with Ledger(db, prices=PRICES, tool_prices={"search": "0.01"}) as opened:
        yield opened


@pytest.fixture
def same_totals(traces, haltledger, db):
    def totals(ledger):
        sums = ("model_calls", "input_tokens", "cached_input_tokens", "output_tokens", "tool_calls")
        columns = ", ".join(f"SUM({name}) AS {name}" for name in (*sums, "cost_micros"))
        return haltledger("--db", ledger, "sql", f"SELECT {columns} FROM runs", "--json").json

    def check():
        Path("spans.json").write_text(traces.otlp)
        assert haltledger("--db", "imported.db", "import", "spans.json").code == 0
        assert totals("imported.db") == totals(db)

    return check


def call(run, model="house"):
    with run.model_call(model, "secret", max_output_tokens=50) as made:
        made.record("secret", Usage(input=100, output=10, cached_input=40, cache_write=5))


def test_a_run_is_a_tree_inside_the_applications_trace(book, traces, same_totals):
    with traces.span("request"):
        with book.run("outer", user="secret", tags={"a": "secret"}) as run:
            with traces.span("plan"), run.step():
                call(run)
            with run.tool_call("search", "secret"):
                with traces.span("query"), book.run("inner", parent=run) as inner:
                    call(inner, "free")
            with suppress(KeyError), run.tool_call("broken"):
                raise KeyError("secret")

    assert traces.paths == [
        "request",
        "request/outer",
        "request/outer/broken",
        "request/outer/plan",
        "request/outer/plan/house",
        "request/outer/search",
        "request/outer/search/query",
        "request/outer/search/query/inner",
        "request/outer/search/query/inner/free",
    ]
    (chat,), (broken,) = traces.named("chat house"), traces.named("execute_tool broken")
    assert chat.kind == trace.SpanKind.CLIENT
    assert dict(chat.attributes).items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.request.model", "house"),
        ("gen_ai.usage.input_tokens", 100),
        ("gen_ai.usage.cache_read.input_tokens", 40),
        ("gen_ai.usage.cache_write.input_tokens", 5),
        ("haltledger.cost_micros", 200),
    }
    assert not broken.status.is_ok and broken.attributes["error.type"] == "KeyError"
    assert "secret" not in traces.otlp
    same_totals()


def test_a_bare_thread_and_a_generator_find_their_runs_span(book, traces):
    def child(parent_id):
        with book.run("child", parent=parent_id) as run:
            call(run)

    def stream(name):
        with book.run(name) as run:
            yield
            call(run)

    with book.run("job") as run, ThreadPoolExecutor() as pool:
        pool.submit(call, run).result()
        pool.submit(child, run.id).result()
    for _ in zip(stream("a"), stream("b"), strict=True):
        with traces.span("reader"):
            pass

    expected = "a a/house b b/house job job/child job/child/house job/house reader"
    assert traces.paths == expected.split()


def test_tasks_keep_their_own_parents(book, traces):
    async def job(name):
        async with book.run(name) as run, run.tool_call(f"of-{name}"):
            await asyncio.sleep(0)
            async with run.model_call("house", ""):
                pass

    async def main():
        with traces.span("app"):
            await asyncio.gather(job("a"), job("b"))

    asyncio.run(main())

    below = [f"app/{n}{rest}" for n in "ab" for rest in ("", f"/of-{n}", f"/of-{n}/house")]
    assert traces.paths == ["app", *below]


def test_each_turn_is_a_span_and_a_halt_is_its_event(book, traces, same_totals):
    for request in "first", "second":
        with traces.span(request), suppress(Halted):
            with book.run("chat", Limits(max_model_calls=1), key="secret") as run:
                call(run)

    assert traces.paths == ["first", "first/chat", "first/chat/house", "second", "second/chat"]
    first, second = traces.named("invoke_agent chat")
    assert first.attributes["gen_ai.conversation.id"] == run.id and first.status.is_ok
    (halt,) = (event for event in second.events if event.name == "haltledger.halt")
    assert halt.attributes["haltledger.limit"] == "max_model_calls"
    assert second.attributes["error.type"] == "limit_model_calls"
    assert "secret" not in traces.otlp
    same_totals()


def test_a_refused_start_and_a_refused_turn_have_their_halts(book, traces, cli):
    assert cli("breaker", "set", "--max-cost-per-hour=1").code == 0
    with book.run("chat", key="k"):
        pass
    assert cli("breaker", "open").code == 0
    for key in None, "k":
        with suppress(Halted), book.run("chat", key=key):
            pass

    reasons = [[e.attributes["haltledger.reason"] for e in span.events] for span in traces.spans]
    assert reasons == [[], ["breaker_open"], ["breaker_open"]]


def test_a_driven_run_has_a_span_for_each_stretch(book, traces, cli):
    @tool(effect="remote_mutation")
    async def refund():
        with traces.span("bank"):
            return "done"

    decisions = iter([Call("refund", {}), Complete("done")])
    driver = Driver(book, lambda turn: next(decisions), [refund])
    with traces.span("ask"):
        run_id = asyncio.run(driver.arun("job", "goal")).run_id
    assert cli("approve", run_id, "--by=dana").code == 0
    with traces.span("resume"):
        driver.resume(run_id)

    expected = "ask ask/job resume resume/job resume/job/refund resume/job/refund/bank"
    assert traces.paths == expected.split()
    statuses = [span.attributes["haltledger.status"] for span in traces.named("invoke_agent job")]
    assert statuses == ["waiting", "completed"]


def test_spans_end_when_a_run_is_cancelled_interrupted_or_dropped(book, traces, cli):
    def interrupt(turn):
        raise KeyboardInterrupt

    with suppress(Halted), book.run("cancelled") as run, run.tool_call("slow"):
        assert cli("cancel", run.id).code == 0
    with pytest.raises(KeyboardInterrupt):
        Driver(book, interrupt).run("interrupted", "goal")
    book.run("dropped")._open()
    gc.collect()
    span_ends.span_ends.wait()

    assert traces.paths == ["cancelled", "cancelled/slow", "dropped", "interrupted"]


def test_an_outcome_after_the_runs_end_replaces_its_estimate(book, traces, same_totals):
    async def main():
        async def late(run):
            async with run.model_call("house", "", max_output_tokens=50) as made:
                began.set()
                await ended.wait()
                made.record("", Usage(input=7, output=1))

        began, ended = asyncio.Event(), asyncio.Event()
        async with book.run("job") as run:
            task = asyncio.create_task(late(run))
            await began.wait()
        ended.set()
        await task

    asyncio.run(main())

    same_totals()


@pytest.mark.parametrize(
    ("beside", "shape"),
    [(None, "turns"), ("apart", "plain"), ("around", "plain"), ("around", "generator")],
)
def test_an_sdks_calls_import_with_the_same_totals(
    book, traces, provider, same_totals, beside, shape
):
    """With a retry, a reply with no usage, tools that are only observed, and a refused call."""
    url = f"http://127.0.0.1:{provider.server_port}/v1"
    client = book.wrap(openai.OpenAI(base_url=url, api_key="fake"))
    tracer, messages = traces.provider.get_tracer("other"), [{"role": "user", "content": "secret"}]
    tools = [("c1", "search", {"q": "secret"}), ("c2", "look", {})]
    provider.answers(
        Response({"error": {"message": "secret"}}, status=429, headers={"retry-after-ms": "1"}),
        chat_reply(tools=tools),
        chat_reply(usage=None),
        chat_reply(tools=[("c3", "search", {})], usage=(300, 7)),
    )

    @contextmanager
    def other_span(operation, **more):
        start = tracer.start_as_current_span if beside == "around" else tracer.start_span
        said = {"gen_ai.operation.name": operation, **more}
        with start(operation, attributes=said) if beside else nullcontext() as span:
            yield span

    def ask():
        with other_span("chat", **{"gen_ai.request.model": "house"}) as span:
            reply = client.chat.completions.create(model="house", messages=messages, max_tokens=50)
            if span and reply.usage:
                span.set_attribute("gen_ai.usage.input_tokens", reply.usage.prompt_tokens)
                span.set_attribute("gen_ai.usage.output_tokens", reply.usage.completion_tokens)
        messages.append(reply.choices[0].message.model_dump(exclude_none=True))
        for asked in reply.choices[0].message.tool_calls or ():
            with other_span("execute_tool", **{"gen_ai.tool.name": asked.function.name}):
                messages.append({"role": "tool", "tool_call_id": asked.id, "content": "secret"})

    def stream():
        with book.run("job", limits):
            while True:
                yield ask()

    limits = Limits(max_model_calls=4)
    with pytest.raises(Halted):
        while shape != "generator":
            with book.run("job", limits, key="k" if shape == "turns" else None):
                ask()
                while shape == "plain":
                    ask()
        list(stream())

    assert len(provider.requests) == 4 and "secret" not in traces.otlp
    same_totals()


def test_a_stuck_or_broken_processor_harms_no_run(book, traces, monkeypatch, caplog):
    class Broken(SpanProcessor):
        def on_end(self, span):
            may_end.wait()
            raise RuntimeError

    may_end = threading.Event()
    traces.provider.add_span_processor(Broken())
    with monkeypatch.context() as patch:
        patch.setattr(span_ends, "MAX_WAIT_SECONDS", 0)
        with book.run("job") as run:
            call(run)
            patch.setattr(traces.provider.sampler, "should_sample", None)
            with run.tool_call("look"):
                pass
    may_end.set()
    span_ends.span_ends.wait()

    assert run.spent.cost_micros == 200
    assert traces.paths == ["job", "job/house"]
    assert f"a span of run {run.id} is lost" in caplog.text
    caplog.clear()


def test_without_an_sdk_nothing_is_imported():
    program = """
import sys, ledger
def run():
    with ledger.Ledger(":memory:") as book, book.run("job") as run, run.tool_call("look"):
        pass
run()
assert "opentelemetry" not in sys.modules
import opentelemetry.trace
run()
assert "ledger.gate.traces.run_spans" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2])

    assert done.returncode == 0
