"""A support chat for many tenants, with monthly plans, prepaid credit and refunds.

HALTLEDGER_DB=postgresql://... uvicorn --factory support_desk:create_app --workers 2
"""

import asyncio
import hashlib
import json
import logging
import os
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Body, Depends, FastAPI
from fastapi.responses import JSONResponse, StreamingResponse
from openai import APIError, AsyncOpenAI
from pydantic import BaseModel

from ledger import (
    ApprovalNeeded,
    ApprovalRejected,
    Budget,
    Halted,
    Ledger,
    LedgerError,
    Limits,
    RunBusy,
    StoreUnavailable,
    at_most,
    tool,
)

CREDIT = Decimal(os.environ.get("CREDIT", "1"))  # the dollars that each user has prepaid
CHAT_COST = Decimal("0.10")
PLAN = Budget(
    "plan",
    max_cost="0.50",
    period="month",
    timezone="Europe/Berlin",
    per="tag:tenant",
    warn_at=0.8,
    enforce=False,  # until an operator has seen what it would stop
)
IN_AN_OUTAGE = Limits(max_cost="0.03", max_model_calls=1)
FAILURES = (Halted, RunBusy, StoreUnavailable, APIError)
Text = Annotated[str, Body(pattern=r"\S")]
Dollars = Annotated[Decimal, Body(gt=0, lt=1_000_000, decimal_places=6)]
log = logging.getLogger("support_desk")


class Message(BaseModel):
    tenant: str  # a real service takes these two from its sign-in
    user: str
    chat: str
    text: str

    def history_file(self):
        """A real service keeps the history in its database."""
        name = hashlib.sha256(json.dumps([self.user, self.chat]).encode()).hexdigest()
        return Path(f"chat-{name}.json")


class Refund(BaseModel):
    """Pay back part of an order."""

    order: str
    cents: int


@tool(needs_approval=lambda call: call["cents"] > 5_000)
async def refund(order: str, cents: int) -> str:
    log.warning("refunded %d cents of %s", cents, order)  # call your payment provider here
    return f"Refunded {cents} cents."


def alert(event):
    if event.type in ("limit.observed", "limit.approached"):
        log.warning("%s: %s of %s in %s", event.type, event.limit, event.scope, event.run_id)


def tool_message(call_id, result):
    return {"role": "tool", "tool_call_id": call_id, "content": result}


class Desk:
    """Answers messages. Each answer is a series of JSON objects."""

    def __init__(self, book):
        self.book, self.client = book, book.wrap(AsyncOpenAI())

    def limits_for(self, user):
        """The limits of a new chat. They are enforced once the plan is."""
        spent = self.book.cost(user=user)["total"]["cost_micros"]
        return Limits(
            max_cost=at_most(min(CHAT_COST, CREDIT - Decimal(spent) / 1_000_000)),
            wrap_up_cost="0.02",
            max_steps=5,
            warn_at=0.8,
            enforce=all(budget["enforce"] for budget in self.book.budgets()),
        )

    async def ask_model(self, history, **options):
        """Stream one reply, and add it to the history."""
        async with self.client.chat.completions.stream(
            model="gpt-4o", messages=history, max_completion_tokens=1_000, **options
        ) as stream:
            async for event in stream:
                if event.type == "content.delta":
                    yield {"text": event.delta}
            reply = stream.current_completion_snapshot.choices[0].message
        call_fields = {"id": True, "type": True, "function": {"name", "arguments"}}
        fields = {"role": True, "content": True, "tool_calls": {"__all__": call_fields}}
        history.append(reply.model_dump(include=fields, exclude_none=True))

    async def close_open_call(self, run_id, history):
        """A provider refuses a history in which a halt has left a call with no result."""
        for call in history[-1].get("tool_calls", []) if history else []:
            asked = [("refund", call["function"]["arguments"])]
            (result,) = await asyncio.to_thread(self.book.tool_results, run_id, asked)
            history.append(tool_message(call["id"], result))

    async def turn(self, run, history, text):
        while done := await self.book.arun_approved(run, [refund]):
            history.append(tool_message(done.call_id, done.result))
        await self.close_open_call(run.id, history)
        history.append({"role": "user", "content": text})
        # Not a strict tool: with one, the SDK raises when a reply reaches its length limit.
        function = {"name": "refund", "parameters": Refund.model_json_schema()}
        tools = [{"type": "function", "function": function | {"description": Refund.__doc__}}]
        while history[-1]["role"] != "assistant":
            async for line in self.ask_model(history, tools=tools, parallel_tool_calls=False):
                yield line
            for call in history[-1].get("tool_calls", []):
                try:
                    result = await refund(**json.loads(call["function"]["arguments"]))
                except (ApprovalRejected, ValueError) as refusal:  # or the arguments do not fit
                    result = str(refusal)
                history.append(tool_message(call["id"], result))
        yield {"left_micros": await asyncio.to_thread(lambda: run.remaining.cost_micros)}

    async def answer(self, message):
        who = {"user": message.user, "tags": {"tenant": message.tenant}}
        file, history = message.history_file(), None
        try:
            limits = await asyncio.to_thread(self.limits_for, message.user)
            async with self.book.run("support", limits, key=message.chat, **who) as run:
                history = json.loads(file.read_text()) if file.exists() else []
                try:
                    async with aclosing(self.turn(run, history, message.text)) as lines:
                        async for line in lines:
                            yield line
                finally:
                    file.write_text(json.dumps(history))  # no other turn can be under way
        except ApprovalNeeded as waiting:
            yield {"waiting": waiting.message}
        except Halted as halt:
            if history:
                await self.close_open_call(halt.run_id, history)
                with suppress(Halted):  # not every halt has a wrap-up
                    async with self.book.wrap_up(halt):
                        async for line in self.ask_model(history):
                            yield line
            raise
        except StoreUnavailable:
            if history is not None:
                raise
            async with self.book.run("support", IN_AN_OUTAGE, **who):  # no key, so it can be local
                async for line in self.ask_model([{"role": "user", "content": message.text}]):
                    yield line


def explain(failure):
    """The HTTP status for a failure, and what to tell the user."""
    if isinstance(failure, Halted):
        status = 429 if failure.reason == "limit_shared_cost" else 422
        return status, {"error": failure.message, "reason": failure.reason}
    if isinstance(failure, RunBusy):
        return 409, {"error": "Please wait for the last answer."}
    return 503, {"error": "The service is unavailable. Please try again shortly."}


async def reply(lines):
    """Stream lines of JSON. The status waits for the first, so that a refusal can set it."""
    try:
        first = await anext(lines, {"text": ""})
    except FAILURES as failure:
        status, body = explain(failure)
        return JSONResponse(body, status)

    async def body():
        yield json.dumps(first) + "\n"
        try:
            async for line in lines:
                yield json.dumps(line) + "\n"
        except FAILURES as failure:
            yield json.dumps(explain(failure)[1]) + "\n"

    return StreamingResponse(body(), media_type="application/x-ndjson")


async def after_reply():
    async with AsyncExitStack() as callbacks:
        yield callbacks


def staff_routes(book):
    """Put these behind your staff's sign-in, and take `by` from it."""
    staff = APIRouter(prefix="/staff")

    @staff.get("/tenants/{tenant}")
    def overview(tenant: str):
        tags = {"tenant": tenant}
        return {"runs": book.runs(tags=tags, limit=50), "cost": book.cost(tags=tags)["total"]}

    @staff.post("/tenants/{tenant}/upgrade")
    def upgrade(tenant: str, max_cost: Dollars, by: Text, note: Text):
        book.override_budget("plan", tenant, max_cost=max_cost, by=by, note=note)

    @staff.get("/approvals")
    def approvals():
        return book.approvals()

    @staff.post("/runs/{run_id}/approve")
    def approve(run_id: str, digest: Text, by: Text):
        book.approve(run_id, digest=digest, by=by)

    @staff.post("/runs/{run_id}/raise")
    def raise_limit(run_id: str, max_cost: Dollars, by: Text, note: Text):
        change = book.reopen if book.why(run_id)["status"] == "halted" else book.amend
        change(run_id, Limits(max_cost=max_cost), by=by, note=note)

    return staff


def create_app(timeout="5s", **options):
    """One for each worker process. `options` are for its `Ledger`."""
    book = Ledger(fallback="local.db", on_event=alert, timeout=timeout, **options)
    book.set_budget(PLAN, if_missing=True)
    desk = Desk(book)

    @asynccontextmanager
    async def lifespan(app):
        yield
        await asyncio.to_thread(book.close)

    app = FastAPI(lifespan=lifespan)
    app.include_router(staff_routes(book))

    @app.exception_handler(LedgerError)
    def refuse(request, error):
        """Only staff see this text, since a chat handles its own failures."""
        if not request.url.path.startswith("/staff/"):
            raise error
        status = 503 if isinstance(error, StoreUnavailable) else 409
        return JSONResponse({"error": str(error)}, status)

    @app.post("/chat")
    async def chat(message: Message, afterwards: Annotated[AsyncExitStack, Depends(after_reply)]):
        lines = desk.answer(message)
        afterwards.push_async_callback(lines.aclose)
        return await reply(lines)

    return app
