"""What the agents of a made-up shop software firm say and do."""

from functools import partial
from random import Random
from typing import Literal

from ledger.api import Ledger
from ledger.demo.script import LARGE, MINI, SMALL, Conversation, ScriptedClock
from ledger.errors import ApprovalNeeded, Halted
from ledger.gate.run import Run
from projections.limits import Limits

MARK_TAG, MARK, TENANT_TAG = "demo", "history", "demo-tenant"
TENANTS = ("bike-shop", "book-store", "garden-centre", "tea-house")
# With `enforce`, so that a haltledger.toml which only observes cannot leave a loop running.
_USUAL = {"enforce": True, "max_output_tokens_per_call": 800, "warn_at": "0.8"}
_LIMITS = {
    "support-chat": Limits(**_USUAL, max_cost="0.50", max_steps=8, approval_ttl="7d"),
    "catalogue-search": Limits(**_USUAL, max_cost="0.25", max_steps=6),
    "invoice-sync": Limits(**_USUAL, max_cost="0.25", max_steps=12, max_active_time="2m"),
    "market-report": Limits(**_USUAL, max_cost="1.20", max_steps=20),
    "source-reader": Limits(**_USUAL, max_cost="0.30", max_steps=10),
    "ticket-triage": Limits(**_USUAL, max_steps=4),
}
_GOODS = ("rain jacket", "teapot", "bicycle lamp", "road atlas", "watering can", "desk lamp")
_FAULTS = ("arrived broken", "is the wrong size", "never came", "stopped working after a day")
_TOPICS = ("delivery prices", "gift cards", "return rates", "winter demand", "loyalty schemes")
_REFUND_WITHOUT_APPROVAL_CENTS = 5_000

Decision = Literal["approve", "reduce", "reject"]


class Agents:
    """Each public method is one piece of work, which raises `Halted` if it is stopped."""

    def __init__(self, book: Ledger, clock: ScriptedClock, dice: Random) -> None:
        self._book, self._clock, self._dice = book, clock, dice

        @book.tool(
            effect="remote_mutation",
            needs_approval=lambda call: call["cents"] > _REFUND_WITHOUT_APPROVAL_CENTS,
        )
        def refund(order: str, cents: int, reason: str) -> str:
            clock.wait(0.5, 2)
            return f"Refunded ${cents // 100}.{cents % 100:02} for order {order}."

        self._refund = refund

    def track_order(self) -> None:
        customer, order, item = self._customer(), self._order(), self._dice.choice(_GOODS)
        chat = Conversation(self._clock, SMALL, "You help the customers of a shop. Be brief.")
        chat.hear(f"Where is my {item}? The order is {order}.")
        with self._run("support-chat", *customer, key=order) as run:
            found = {"order": order, "item": item, "state": "shipped", "due": "in 2 days"}
            chat.use(run, "Let me look that up.", "find_order", {"order": order}, found)
            chat.answer(run, f"Your {item} has left our warehouse, and is due in two days.")
        if self._dice.random() < 0.4:
            self._clock.wait(20, 120)
            chat.hear("Can it be left with a neighbour if I am out?")
            with self._run("support-chat", *customer, key=order) as run:
                chat.answer(run, "Yes. Choose that on the tracking page, up to the day before.")
        self._book.finish(run.id, by="support-app")

    def refund_order(self, cents: int, decision: Decision | None = None) -> None:
        """Without a `decision`, a refund that needs one is left waiting."""
        customer, order = self._customer(), self._order()
        item, fault = self._dice.choice(_GOODS), self._dice.choice(_FAULTS)
        arguments = {"order": order, "cents": cents, "reason": f"The {item} {fault}."}
        chat = Conversation(self._clock, LARGE, "You help the customers of a shop. Be fair.")
        chat.hear(f"The {item} from order {order} {fault}. I would like my money back.")
        try:
            with self._run("support-chat", *customer, key=order) as run:
                found = {"order": order, "item": item, "paid_cents": cents, "earlier_refunds": 0}
                chat.use(run, "I am sorry. Let me check.", "find_order", {"order": order}, found)
                with chat.step_that_asks(run, "That qualifies for a refund.", "refund", arguments):
                    chat.add_result(self._refund(order, cents, str(arguments["reason"])))
                chat.answer(run, "I have refunded it in full. It will reach you within five days.")
        except ApprovalNeeded:
            if decision is None:
                raise
            self._clock.wait(240, 900)
            said = self._decide(run.id, decision, {**arguments, "cents": cents // 2})
            with self._run("support-chat", *customer, key=order) as run:
                if done := self._book.run_approved(run, [self._refund]):
                    chat.add_result(done.result)
                chat.answer(run, said)
        self._book.finish(run.id, by="support-app")

    def _decide(self, run_id: str, decision: Decision, halved: dict[str, object]) -> str:
        """Return what the customer is then told."""
        if decision == "reject":
            self._book.reject(run_id, by="support-lead", note="Offer a replacement.", go_on=True)
            return "I cannot refund this one, but I can send you a replacement today."
        if decision == "reduce":
            self._book.approve(run_id, by="support-lead", note="Half is usable.", arguments=halved)
            return "A colleague has approved a refund of half the price."
        self._book.approve(run_id, by="support-lead")
        return "A colleague has approved your refund. It will reach you within five days."

    def search_catalogue(self, trouble: Literal["loop", "wander"] | None = None) -> None:
        item = self._dice.choice(_GOODS)
        chat = Conversation(self._clock, SMALL, "You find products in a shop's catalogue.")
        chat.hear(f"Do you have a {item} in dark green for under $40?")
        with self._run("catalogue-search", *self._customer()) as run:
            while trouble == "loop":
                query = {"query": f"{item} dark green"}
                chat.use(run, "Let me search for that.", "search_catalogue", query, "No results.")
            for page in range(1, 10 if trouble else self._dice.choice((2, 2, 2, 3, 5))):
                hits = f"Page {page}: {self._dice.randint(3, 20)} products, from ${20 + page}."
                thought = "Let me search for that." if page == 1 else "Not yet. Next page."
                chat.use(run, thought, "search_catalogue", {"query": item, "page": page}, hits)
            chat.answer(run, f"Yes, there is a dark green {item} for $34.90, and it is in stock.")

    def sync_invoices(self, trouble: Literal["down", "slow"] | None = None) -> None:
        chat = Conversation(self._clock, SMALL, "You copy invoices into the accounts system.")
        chat.hear("Copy yesterday's invoices, and tell me of any that do not match.")
        with self._run("invoice-sync", self._dice.choice(TENANTS)) as run:
            for batch in range(1, 9 if trouble else self._dice.randint(2, 3)):
                result: object = {"batch": batch, "copied": self._dice.randint(8, 50)}
                if trouble == "down":
                    result = ConnectionError(f"the accounts system answered 503 to batch {batch}")
                elif trouble == "slow":
                    result = partial(self._after_a_long_wait, result)
                chat.use(run, f"Copying batch {batch}.", "post_invoices", {"batch": batch}, result)
            chat.answer(run, "All invoices are copied, and the totals match.")

    def _after_a_long_wait(self, result: object) -> object:
        self._clock.wait(35, 50)
        return result

    def triage_ticket(self) -> None:
        chat = Conversation(self._clock, MINI, "You sort tickets into queues.")
        chat.hear(f"Ticket: my {self._dice.choice(_GOODS)} {self._dice.choice(_FAULTS)}.")
        with self._run("ticket-triage", None) as run:
            chat.answer(run, "Queue: returns. Priority: normal.")

    def write_report(
        self, sources: int, *, tenant: str | None = None, more: Literal["amend", "reopen", ""] = ""
    ) -> None:
        """`more` is how an operator gives it more money, if they do."""
        topic, tenant = self._dice.choice(_TOPICS), tenant or self._dice.choice(TENANTS)
        chat = Conversation(self._clock, LARGE, "You write short market reports, with sources.")
        chat.hear(f"Write a report on {topic} among shops like ours.")
        ending = f"Report on {topic}: most shops changed theirs this year. I suggest a trial."
        run = self._run("market-report", tenant, f"analyst-{self._dice.randint(1, 3)}")
        try:
            with run:
                for source in range(1, sources + 1):
                    if source == 3 and more == "amend":
                        note = "The yearly report needs more sources."
                        self._book.amend(run.id, Limits(max_cost="4"), by="on-call", note=note)
                    chat.use(
                        run,
                        f"I will have source {source} read.",
                        "ask_reader",
                        {"topic": topic, "source": source},
                        partial(self._read_source, run, tenant, topic, source),
                        more_tokens=self._dice.randint(2_500, 4_500),
                    )
                chat.answer(run, ending)
        except Halted:
            if more != "reopen":
                raise
            self._clock.wait(600, 1_200)
            note = "It was nearly done, and the customer is waiting."
            self._book.reopen(run.id, Limits(max_cost="2.50"), by="on-call", note=note)
            with self._book.resume(run.id) as resumed:
                chat.answer(resumed, ending)

    def _read_source(self, parent: Run, tenant: str, topic: str, source: int) -> str:
        chat = Conversation(self._clock, SMALL, "You read one source, and sum it up in a line.")
        chat.hear(f"What does source {source} say of {topic}?")
        finding = f"{self._dice.randint(20, 80)}% of the shops asked have changed their {topic}."
        with self._run("source-reader", tenant, parent=parent) as run:
            chat.answer(run, finding)
        return finding

    def _run(
        self,
        name: str,
        tenant: str | None,
        user: str | None = None,
        *,
        key: str | None = None,
        parent: Run | None = None,
    ) -> Run:
        tags = {MARK_TAG: MARK} | ({TENANT_TAG: tenant} if tenant else {})
        return self._book.run(name, _LIMITS[name], key=key, user=user, tags=tags, parent=parent)

    def _customer(self) -> tuple[str, str]:
        """A tenant, and one of its users."""
        number = self._dice.randint(100, 139)
        return TENANTS[number % len(TENANTS)], f"customer-{number}"

    def _order(self) -> str:
        return f"A-{self._dice.randint(10_000, 99_999)}"
