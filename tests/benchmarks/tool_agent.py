"""Time the driver's step with `ToolAgent` beside DBOS, on both stores.

python -m tests.benchmarks.tool_agent [--rounds N]

`ToolAgent` always speaks HTTP, so each contender sends its whole conversation through an HTTP
client, to a provider in memory that answers at once. DBOS is also timed with no request at all.
"""

import argparse
import gc
import json
import random
import time
from contextlib import closing, contextmanager
from functools import cache, partial
from statistics import median
from unittest.mock import patch

import httpx2

from ledger import Driver, Ledger, Limits, Model, Price, ToolAgent
from tests.benchmarks import contenders, workload
from tests.benchmarks.stores import Postgres, SQLite, postgres_server
from tests.support.provider import chat_reply

WARM_UP_STEPS, STEPS = 10, 50
URL = "http://127.0.0.1/v1"
LIMITS = Limits(max_steps=10_000, max_cost=10_000)


@cache
def reply_at(step, is_last):
    tools = [] if is_last else [(f"call_{step}", "search", {"page": step})]
    reply = chat_reply(tools=tools, usage=(100 + 450 * step, 150)) | {"id": f"chat-{step}"}
    reply["choices"][0]["message"]["content"] = workload.messages_of(step)[0]["content"]
    return json.dumps(reply).encode()


class InstantProvider:
    def __init__(self):
        self.transport = httpx2.MockTransport(self._answer)

    def start(self, steps):
        self._steps, self.asked = steps, 0

    def _answer(self, request):
        body = httpx2.ByteStream(reply_at(self.asked, self.asked == self._steps))
        self.asked += 1
        return httpx2.Response(200, headers={"content-type": "application/json"}, stream=body)


@contextmanager
def tool_agent(store):
    provider = InstantProvider()

    def search(page: int) -> str:
        return workload.search(page)["content"]

    class Client(httpx2.Client):
        def __init__(self, **options):
            super().__init__(transport=provider.transport, **options)

    with patch("httpx2.Client", Client):
        model = Model("house", base_url=URL, api_key="fake", max_output_tokens=512)

    def go(steps):
        provider.start(steps)
        outcome = driver.run("bench", workload.PROMPT["content"], LIMITS)
        assert outcome.status == "completed" and provider.asked == steps + 1, outcome

    with Ledger(store.db, prices={"house": Price(input="2.50", output="10")}) as book:
        driver = Driver(book, ToolAgent(), [search], model=model)
        yield go


@contextmanager
def dbos_over_http(store):
    provider = InstantProvider()
    client = httpx2.Client(transport=provider.transport)

    def model(history):
        body = {"model": "house", "messages": history, "max_completion_tokens": 512}
        message = client.post(f"{URL}/chat/completions", json=body).json()["choices"][0]["message"]
        [call] = message["tool_calls"]
        call["args"] = json.loads(call["function"]["arguments"])
        return message

    def go(steps):
        provider.start(steps)
        assert run(steps) == 2 * steps + 1 and provider.asked == steps

    with patch.object(contenders, "model", model), contenders.dbos(store, 1) as [run]:
        yield go


@contextmanager
def dbos_alone(store):
    with contenders.dbos(store, 1) as [go]:
        yield go


OURS = "Driver with `ToolAgent`"
CONTENDERS = {
    OURS: tool_agent,
    "DBOS, sending the same requests": dbos_over_http,
    "DBOS, sending no request": dbos_alone,
}


def step_ms(name, new_store):
    with closing(new_store()) as store, CONTENDERS[name](store) as go:
        go(WARM_UP_STEPS)
        gc.collect()
        began = time.perf_counter()
        go(STEPS)
        return (time.perf_counter() - began) * 1_000 / STEPS


def measure(new_store, rounds):
    dice, times = random.Random(1), {name: [] for name in CONTENDERS}
    for _ in range(rounds):
        for name in dice.sample(list(CONTENDERS), len(CONTENDERS)):
            times[name].append(step_ms(name, new_store))
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    for step in range(STEPS + 1):
        reply_at(step, False)
    with postgres_server() as url:
        stores = {"SQLite": SQLite} | ({"PostgreSQL": partial(Postgres, url)} if url else {})
        results = [measure(new_store, rounds) for new_store in stores.values()]
    print(f"| Milliseconds a step, and times the driver's | {' | '.join(stores)} |")
    print(f"|---|{'--:|' * len(stores)}")
    for name in CONTENDERS:
        cells = []
        for times in results:
            ratio = median(ms / ours for ms, ours in zip(times[name], times[OURS], strict=True))
            cells.append(f"{median(times[name]):.2f}" + f" ({ratio:.2f})" * (name != OURS))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
