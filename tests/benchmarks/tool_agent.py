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

STEPS, PEER = 50, "DBOS, sending the same requests"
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
def tool_agent(db):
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

    with Ledger(db, prices={"house": Price(input="2.50", output="10")}) as book:
        driver = Driver(book, ToolAgent(), [search], model=model)
        yield go


@contextmanager
def dbos(store):
    """A process can hold only one DBOS, so this one runs with requests or without."""
    provider, is_sending = InstantProvider(), True
    client = httpx2.Client(transport=provider.transport)

    def model(history):
        if not is_sending:
            return workload.model(history)
        body = {"model": "house", "messages": history, "max_tokens": 512}
        message = client.post(f"{URL}/chat/completions", json=body).json()["choices"][0]["message"]
        [call] = message["tool_calls"]
        call["args"] = json.loads(call["function"]["arguments"])
        return message

    def go(steps, sends):
        nonlocal is_sending
        is_sending = sends
        provider.start(steps)
        assert run(steps) == 2 * steps + 1 and provider.asked == steps * sends

    with patch.object(contenders, "model", model), contenders.dbos(store, 1) as [run]:
        yield go


def step_ms(go):
    began = time.perf_counter()
    go(STEPS)
    return (time.perf_counter() - began) * 1_000 / STEPS


def measure(new_store, rounds):
    with (
        closing(new_store()) as our_store,
        closing(new_store()) as peers_store,
        tool_agent(our_store.db) as ours,
        tool_agent(":memory:") as ours_in_memory,
        dbos(peers_store) as peers,
    ):
        runs = {
            PEER: partial(peers, sends=True),
            "DBOS, sending no request": partial(peers, sends=False),
            "Driver with `ToolAgent`": ours,
            "The same, on a ledger in memory": ours_in_memory,
        }
        for go in runs.values():
            go(STEPS)
        gc.collect()
        gc.freeze()  # or whoever is running would pay for a search of everyone's libraries
        dice, times = random.Random(1), {name: [] for name in runs}
        for _ in range(rounds):
            for name in dice.sample(list(runs), len(runs)):
                times[name].append(step_ms(runs[name]))
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    for step in range(STEPS + 1):
        reply_at(step, False)
    with postgres_server() as url:
        stores = {"SQLite": SQLite} | ({"PostgreSQL": partial(Postgres, url)} if url else {})
        results = [measure(new_store, rounds) for new_store in stores.values()]
    print(f"| Milliseconds a step (speed over the first row) | {' | '.join(stores)} |")
    print(f"|---|{'--:|' * len(stores)}")
    for name in results[0]:
        cells = []
        for times in results:
            lead = median(peer / ms for ms, peer in zip(times[name], times[PEER], strict=True))
            cells.append(f"{median(times[name]):.2f}" + f" ({lead:.2f})" * (name != PEER))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
