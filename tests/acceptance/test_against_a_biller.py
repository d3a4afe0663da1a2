"""Random runs, through the real SDKs, are booked what a provider's own account says they cost."""

from collections import Counter, defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass
from random import Random

import anthropic
import openai
import pytest

from ledger import Budget, Halted, Ledger, Limits, Price
from ledger.log.connect import open_store
from ledger.log.streams import read_events
from tests.ledger.providers.dialects import client_of
from tests.support.biller import RATES, Bill, Biller
from tests.support.ledger_reader import findings

RUNS, ACTIONS_A_RUN, TOOL_MICROS = 90, 8, 4000
OWN_PRICES = {
    model: Price(input=RATES[model][0], cached_input=RATES[model][1], output=RATES[model][2])
    for model in ("house", "dear", "free")
}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 3}

# What the agent asks for, to meet each habit of the biller.
CHAT = {
    "plain": {"model": "house"},
    "free_model": {"model": "free"},
    "stated_cost": {"model": "gpt-5"},
    "cost_billed_upstream": {"model": "gpt-5"},
    "fallback_model": {"model": "house", "extra_body": {"models": ["house", "dear"]}},
    "zeros_in_a_reply": {"model": "house"},
    "zeros_late_in_a_stream": {"model": "house", "stream": True},
    "image_output": {"model": "gemini-3-pro-image-preview"},
    "reasoning_outside_the_output": {"model": "house"},
    "gateway_timeout": {"model": "house"},
    "ignored_cap_key": {"model": "house", "max_completion_tokens": 4096},
    "refused_added_key": {"model": "gpt-4.1", "prediction": {"type": "content", "content": "x"}},
    "enlarged_request": {"model": "house", "extra_body": {"plugins": [{"id": "web"}]}},
    "odd_usage": {"model": "gpt-5"},
}
MESSAGES = {
    "shrinking_counts": {},
    "searches": {"tools": [WEB_SEARCH]},
    "cut_stream": {},
    "error_before_output": {},
}
OTHERS = ("usage_in_a_later_poll", "compaction", "paid_tool", "tool_that_states_its_cost")
HABITS = (*CHAT, *MESSAGES, *OTHERS)
# No request shows that these will cost more than its model's rates say.
SURPRISES = {"stated_cost", "cost_billed_upstream", "image_output", "tool_that_states_its_cost"}


@dataclass
class Entry:
    """One action, as the biller and the ledger each have it."""

    bill: Bill
    booked_micros: int
    overrun_micros: int
    is_unbounded: bool


class Agent:
    def __init__(self, book, url, biller, random):
        self.biller, self.random = biller, random
        self.openai = book.wrap(client_of(openai, url, max_retries=0))
        self.deepseek = book.wrap(client_of(openai, url, max_retries=0), provider="deepseek")
        self.anthropic = book.wrap(client_of(anthropic, url, max_retries=0))

        @book.tool
        def search(query):
            biller.tool("paid_tool", TOOL_MICROS)
            return query

        self.search = search

    def act(self, run, habit):
        text = f"{self.random.random()} " * self.random.randint(1, 60)
        messages, header = [{"role": "user", "content": text}], {"x-habit": habit}
        if habit in CHAT:
            self.chat(habit, messages=messages, extra_headers=header)
        elif habit in MESSAGES:
            self.message(habit, messages=messages, extra_headers=header)
        elif habit == "usage_in_a_later_poll":
            self.background(input=text, extra_headers=header)
        elif habit == "compaction":
            self.openai.responses.compact(model="gpt-5", input=text, extra_headers=header)
        elif habit == "paid_tool":
            self.search(text)
        else:
            with run.tool_call("search", {"query": text}) as call:
                micros = self.random.randint(0, self.random.choice([1, 30]) * TOOL_MICROS)
                self.biller.tool(habit, micros)
                call.record(text, cost=micros / 1e6)

    def chat(self, habit, **request):
        client = self.deepseek if habit == "ignored_cap_key" else self.openai
        request = {"stream": self.random.random() < 0.5, **CHAT[habit], **request}
        with suppress(*[openai.APIStatusError] * (habit == "gateway_timeout")):
            list(client.chat.completions.create(**request))

    def message(self, habit, **request):
        request |= {"model": "claude-sonnet-4-5", "max_tokens": 2000, **MESSAGES[habit]}
        with (
            suppress(*[anthropic.APIStatusError] * (habit == "error_before_output")),
            self.anthropic.messages.create(stream=True, **request) as stream,
        ):
            if habit == "cut_stream" and self.random.random() < 0.5:
                next(stream)  # the user presses stop
            else:
                list(stream)

    def background(self, **request):
        tools = self.random.choice([[], [{"type": "web_search"}]])
        job = self.openai.responses.create(model="gpt-5", background=True, tools=tools, **request)
        for _ in range(self.random.randint(1, 2)):
            self.openai.responses.retrieve(job.id)


def play(book, store, agent, limits, user):
    """Make one run of random actions. Gives its entries, and its halt's reason if it has one."""
    entries, bills, seen = [], agent.biller.bills, 0
    try:
        with book.run("random", limits, user=user) as run:
            for habit in agent.random.choices(HABITS, k=ACTIONS_A_RUN):
                bills.clear()
                agent.act(run, habit)
                [bill] = bills
                bills.clear()
                [(total,)] = store.select("SELECT cost_micros FROM runs WHERE id = ?", [run.id])
                events = [event for _, event in read_events(store, run.id)][seen:]
                seen += len(events)
                booked = total - sum(entry.booked_micros for entry in entries)
                overrun = max(getattr(event, "overrun_micros", 0) for event in events)
                if "tool" in habit:
                    overrun = max(0, booked - TOOL_MICROS)
                sent = [event for event in events if event.type == "model.dispatched"]
                entries.append(Entry(bill, booked, overrun, any(e.request.unbounded for e in sent)))
    except Halted as halt:
        assert not bills, "a call that was refused reached the biller"
        return entries, halt.reason
    return entries, None


def check_charge(entry):
    bill = entry.bill
    assert entry.booked_micros >= bill.micros, entry
    if bill.is_reported:
        assert entry.booked_micros == bill.micros, entry
    if bill.habit in ("enlarged_request", "searches"):
        assert entry.is_unbounded, entry
    if entry.overrun_micros:
        assert entry.is_unbounded or bill.habit in SURPRISES, entry


def check_limit(entries, limit_micros):
    """Whether the biller's total passed the limit, which only a recorded overrun may cause."""
    billed = 0
    for entry in entries:
        billed += entry.bill.micros
        if entry.bill.micros:
            assert billed - entry.overrun_micros <= limit_micros, entry
    return billed > limit_micros


@pytest.mark.parametrize(("store_name", "seed"), [("sqlite", 1), ("postgres", 2)])
@pytest.mark.filterwarnings("ignore:.*turns that limit off")
def test_what_is_booked_is_what_was_billed(request, provider, store_name, seed):
    db, random = request.getfixturevalue(f"{store_name}_db"), Random(seed)
    provider.script = biller = Biller(random)
    budget_micros = random.randint(500_000, 700_000)
    by_user, reasons, limits_passed = defaultdict(list), Counter(), 0

    with (
        Ledger(db, prices=OWN_PRICES, tool_prices={"search": TOOL_MICROS / 1e6}) as book,
        closing(open_store(db, "read")) as store,
    ):
        book.set_budget(Budget("each", max_cost=budget_micros / 1e6, window="1d", per="user"))
        agent = Agent(book, provider.url, biller, random)
        for _ in range(RUNS):
            limit_micros = random.choice([0, random.randint(10_000, 150_000)])
            limits = Limits(
                max_cost=limit_micros / 1e6, max_output_tokens_per_call=random.randint(300, 900)
            )
            user = random.choice([None, "ann", "bob", "cy"])
            entries, reason = play(book, store, agent, limits, user)

            for entry in entries:
                check_charge(entry)
            if limit_micros:
                limits_passed += check_limit(entries, limit_micros)
            assert reason in (None, limit_micros and "limit_cost", user and "limit_shared_cost")
            reasons[reason] += 1
            by_user[user] += entries

    for user in ("ann", "bob", "cy"):
        limits_passed += check_limit(by_user[user], budget_micros)
    assert findings(db) == []
    assert {entry.bill.habit for entries in by_user.values() for entry in entries} == set(HABITS)
    assert set(reasons) == {None, "limit_cost", "limit_shared_cost"}
    assert limits_passed
