"""What the writers do, and the provider that bills them. Both note it all in the tally."""

import asyncio
import json
import os
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from http.client import HTTPConnection
from pathlib import Path
from unittest.mock import patch

import httpx
import httpx2
import openai

from ledger import Call, Complete, Driver, Halted, LedgerError, Limits, Model, RunBusy, Usage, tool
from ledger.gate.writer import RunWriter
from ledger.proxy.child import Command
from ledger.proxy.exec import guard_command
from projections.approvals import approval_digest
from tests.ledger.providers.dialects import client_of
from tests.support.provider import Response, chat_reply, sse, streamed

OUTPUT_CAP = 1_000
CALL_MICROS = 10 * OUTPUT_CAP  # about the most that one call costs
LIMITS = Limits(
    max_cost="0.045",
    max_model_calls=5,
    max_tool_calls=5,
    max_active_time="1d",
    max_consecutive_tool_failures=9,
    max_output_tokens_per_call=OUTPUT_CAP,
)
EFFECTS = {"look": "read_only", "write": "local_mutation", "refund": "remote_mutation"}
JOBS = (
    *("gate", "crowd", "wrapped", "family", "driven"),
    *("resume", "streamed", "proxied", "keyed", "concurrent"),
)
PROJECT = Path(__file__).parents[2]
TURNS_PER_KEY = 4
# An SDK lets its HTTP library's errors through while it reads a stream.
_SDK_ERRORS = (openai.OpenAIError, httpx.TransportError, httpx2.TransportError)
UNFINISHED = "SELECT id FROM runs WHERE name = 'driven' AND status IN ('waiting', 'interrupted')"


def billing(dice, tally):
    """A provider's script. A request names its run, and is billed even if its answer is a 502."""

    def script(request):
        output_tokens = dice.randint(OUTPUT_CAP // 4, OUTPUT_CAP)
        tally.note("billed", request.body["messages"][0]["content"], 1 + 10 * output_tokens)
        if "x-stainless-retry-count" in request.headers and dice.random() < 0.15:
            return Response({}, status=502, headers={"retry-after-ms": "1"})
        reply = chat_reply(usage=(1, output_tokens))
        if request.body.get("stream"):
            return streamed(_chunks(reply, is_cut=dice.random() < 0.15))
        return reply

    return script


def _chunks(reply, is_cut):
    def chunk(delta, finish_reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return {**reply, "object": "chat.completion.chunk", "choices": [choice], "usage": None}

    yield from sse(chunk({"role": "assistant", "content": "Do"}), chunk({"content": "ne."}))
    if is_cut:
        raise ConnectionError
    yield from sse(
        chunk({}, "stop"), chunk({}) | {"choices": [], "usage": reply["usage"]}, "[DONE]"
    )


def _asking(run_id):
    return [{"role": "user", "content": run_id}]


class Writer:
    """`fate` is told wherever a fault may fall outside the ledger's own code."""

    def __init__(self, book, provider, dice, tally, fate=None):
        self.book, self.provider, self.dice, self.tally = book, provider, dice, tally
        self.fate, self.user = fate, None
        self.moment = fate.moment if fate else lambda: None

    def attempt(self, job):
        """Do one job, and say whether the ledger failed it."""
        self.user = "heavy" if self.dice.random() < 0.5 else f"light-{self.dice.randrange(20)}"
        try:
            getattr(self, job)()
        except (Halted, LedgerError, *_SDK_ERRORS) as error:
            # None of these faults damages the log, so no error may say so.
            if isinstance(error, LedgerError) and "haltledger audit" in str(error):
                self.tally.note("unexpected", str(error))
            return isinstance(error, LedgerError)
        except Exception:
            self.tally.note("unexpected", traceback.format_exc())
        return False

    def gate(self, parent=None):
        with self._run("gate", parent) as run:
            for number in range(self.dice.randint(1, 4)):
                with run.step():
                    self._model_call(run)
                    with run.tool_call(f"send-{number}") as call:
                        call.record(self._effect(run.id, f"send-{number}"))
                    self.tally.note("returned", run.id, f"send-{number}")

    def concurrent(self):
        async def ask(run):
            async with run.model_call("house", "hi") as call:
                usage = await asyncio.to_thread(self._post, run.id)
                call.record("yo", usage)
            self._answered(run.id, usage.output)

        async def ask_together(run):
            for result in await asyncio.gather(*map(ask, [run] * 3), return_exceptions=True):
                if result is not None:
                    raise result

        with self._run("concurrent") as run:
            asyncio.run(ask_together(run))

    def wrapped(self, parent=None):
        with self._run("wrapped", parent) as run:
            for _ in range(self.dice.randint(1, 6)):
                reply = self._client.chat.completions.create(
                    model="house", messages=_asking(run.id)
                )
                self._answered(run.id, reply.usage.completion_tokens)

    def streamed(self):
        with self._run("streamed") as run:
            for number in range(self.dice.randint(1, 4)):
                self._read_stream(run.id, hangs_up=number > 0 and self.dice.random() < 0.3)

    def proxied(self):
        """This is what `haltledger exec` calls, here with the writer's clock and so its faults."""
        run = self._launch("proxied")
        kinds = self.dice.choices(["plain", "stream"], k=self.dice.randint(0, 3))
        words = [sys.executable, "-S", "-m", "tests.torture.proxied_agent", str(self.tally.path)]
        command = Command([*words, run.id, "plain", *kinds], grace_seconds=1)
        # A killed `exec` leaves its folder behind, so that goes beside the tally.
        with (
            patch.dict(os.environ, OPENAI_BASE_URL=self.provider.url, PYTHONPATH=str(PROJECT)),
            patch("tempfile.tempdir", str(self.tally.path.parent)),
        ):
            ending = guard_command(self.book, lambda parent: run, command, lambda warning: None)
        if ending.returncode is not None:
            self.tally.note("began", run.id)
        if ending.halted:
            self._ended(run.id, ending.halted.reason, ending.halted.detail)

    def keyed(self):
        """All writers use one key until it has had its turns, so they race to start and enter."""
        number = len(self.tally.notes("turn")) // TURNS_PER_KEY
        key, turn = f"chat-{number}", self.dice.random()
        with suppress(RunBusy), self.book.run("keyed", LIMITS, key=key, user=key) as run:
            self.tally.note("turn", key, run.id, turn)
            try:
                with run.step():
                    self._model_call(run)
            finally:
                self.tally.note("in turn", key, run.id, turn)

    def crowd(self):
        """Runs on several threads, whose writes share commits."""
        jobs = [
            "gate",
            "family",
            "keyed",
            *self.dice.choices(["gate", "concurrent", "driven"], k=2),
        ]
        others = (self.book, self.provider, self.dice, self.tally, self.fate)
        with ThreadPoolExecutor(len(jobs)) as threads:
            if any(list(threads.map(lambda job: Writer(*others).attempt(job), jobs))):
                raise LedgerError("the ledger failed a job of the crowd")

    def family(self):
        with self._run("family") as run:
            self.gate(run)
            self.wrapped(run)

    def driven(self):
        self._see_through(self._driver.run("driven", "goal", LIMITS, user=self.user))

    def paused(self):
        """Leave a refund for others to approve, which needs no more of the budget."""
        self._driver.run("driven", "goal", LIMITS, user=self.user)

    def resume(self):
        """Writers all pick the oldest runs, so that resumes race."""
        for (run_id,) in self.book._context.store.select(f"{UNFINISHED} ORDER BY id LIMIT 3"):
            self._see_through(self._driver.resume(run_id))

    def _launch(self, name, parent=None):
        run = self.book.run(name, LIMITS, user=self.user, parent=parent)
        self.tally.note("launched", run.id, self.user, parent.id if parent else run.id)
        return run

    @contextmanager
    def _run(self, name, parent=None):
        run = self._launch(name, parent)
        try:
            with run:
                self.tally.note("began", run.id)
                yield run
        except Halted as halt:
            self._ended(halt.run_id, halt.reason, halt.detail)
            raise
        self._ended(run.id, None, None)

    def _ended(self, run_id, reason, detail):
        self.tally.note("ended", run_id, reason)
        if reason == "limit_shared_cost":
            self.tally.note("refused", "everyone" if "everyone" in detail else "each")
        elif reason == "breaker_open":
            self.tally.note("refused", "breaker")

    def _read_stream(self, run_id, hangs_up):
        with self._stream_client.chat.completions.create(
            model="house",
            messages=_asking(run_id),
            stream=True,
            stream_options={"include_usage": True},
        ) as stream:
            for chunk in stream:
                self.moment()
                if hangs_up:
                    return
                usage = chunk.usage
        self._answered(run_id, usage.completion_tokens)
        self.tally.note("got", "whole streams")

    def _model_call(self, run):
        with run.model_call("house", "hi") as call:
            usage = self._post(run.id)
            call.record("yo", usage)
        self._answered(run.id, usage.output)

    def _post(self, run_id):
        self.moment()
        with closing(HTTPConnection("127.0.0.1", self.provider.server_port)) as connection:
            connection.request("POST", "/", json.dumps({"messages": _asking(run_id)}))
            usage = json.load(connection.getresponse())["usage"]
        self.moment()
        return Usage(input=usage["prompt_tokens"], output=usage["completion_tokens"])

    def _answered(self, run_id, output_tokens):
        self.tally.note("answered", run_id, 1 + 10 * output_tokens)
        self.moment()

    def _effect(self, run_id, name):
        self.moment()
        self.tally.note("ran", run_id, name)
        self.moment()
        return "done"

    def plain_client(self):
        return client_of(openai, self.provider.url)

    @cached_property
    def _client(self):
        return self.book.wrap(self.plain_client())

    @property
    def _stream_client(self):
        return self._client

    @cached_property
    def _driver(self):
        def declared(name):
            def work(run_id: str) -> str:
                result = self._effect(run_id, name)
                if self.fate and EFFECTS[name] != "read_only":
                    self.fate.after_mutation()
                return result

            return tool(work, name=name, effect=EFFECTS[name])

        model = Model("house", base_url=self.provider.url, api_key="test")
        return Driver(self.book, self._agent, map(declared, EFFECTS), model=model)

    def _agent(self, turn):
        for seen in (seen for step in turn.steps for seen in step.observations):
            if seen.kind == "tool_result":
                self.tally.note("returned", turn.run_id, seen.tool)
        if len(turn.steps) == 2:
            return Complete("done")
        if not turn.steps:
            self.tally.note("driven", turn.run_id)
            answer = turn.model.ask(_asking(turn.run_id))
            self._answered(turn.run_id, answer.body["usage"]["completion_tokens"])
        names = ["refund"] if turn.steps else ["look", "write"]
        return [Call(name, {"run_id": turn.run_id}) for name in names]

    def _see_through(self, outcome):
        while outcome.status == "waiting":
            self._decide(outcome.run_id)
            outcome = self._driver.resume(outcome.run_id)
        if outcome.status == "failed":
            self.tally.note("unexpected", f"{outcome.run_id} failed: {outcome.detail}")
        elif outcome.status != "running":
            self._ended(outcome.run_id, outcome.reason, outcome.detail)

    def _decide(self, run_id):
        """Be the operator, who lets a tool in doubt run again only if the tally lacks it."""
        state = RunWriter.load(self.book._context, run_id).state
        if state.status != "waiting" or state.approval_state.approval.decided:
            return
        asked = state.approval_state.approval.requested
        skip = asked.repeats is not None and (run_id, asked.name) in self.tally.count("ran")
        if not skip:
            self.tally.note("granted", run_id, asked.name, asked.approval)
        self.book.approve(run_id, by="ops", skip=skip, digest=approval_digest(run_id, asked))
