"""A chat service that streams its replies, and gives each user a dollar a day.

HALTLEDGER_DB=postgresql://... uvicorn service:app --workers 2
"""

import json
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI
from fastapi.concurrency import iterate_in_threadpool, run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from openai import APIError, AsyncOpenAI, OpenAI
from pydantic import BaseModel

from ledger import Budget, Halted, Ledger, Limits, StoreUnavailable

LIMITS = Limits(max_cost="0.40", max_output_tokens_per_call=512, max_elapsed_time="2m")
FAILURES = (Halted, StoreUnavailable, APIError)

book = Ledger(timeout="5s")  # one for each worker process
book.set_budget(Budget("each", max_cost="1", window="1d", per="user"))
async_client, plain_client = book.wrap(AsyncOpenAI()), book.wrap(OpenAI())


class Question(BaseModel):
    id: str
    user: str  # a real service takes this from its sign-in, never from the request's body
    text: str

    def run(self):
        return book.run("chat", LIMITS, user=self.user, tags={"question": self.id})

    def request(self):
        messages = [{"role": "user", "content": self.text}]
        return {"model": "gpt-4o-mini", "messages": messages, "stream": True}


async def async_answer(question):
    async with question.run():
        async with await async_client.chat.completions.create(**question.request()) as stream:
            async for chunk in stream:
                if chunk.choices and (text := chunk.choices[0].delta.content):
                    yield text


def plain_answer(question):
    with question.run():
        with plain_client.chat.completions.create(**question.request()) as stream:
            for chunk in stream:
                if chunk.choices and (text := chunk.choices[0].delta.content):
                    yield text


def explain(failure):
    """The HTTP status for a failure, and what to tell the user."""
    if isinstance(failure, StoreUnavailable):
        return 503, "The service is unavailable. Please try again shortly."
    if isinstance(failure, APIError):
        return 502, "The model did not answer. Please try again."
    if failure.reason in ("limit_shared_cost", "limit_shared_runs"):
        return 429, failure.message
    if failure.retryable or failure.reason in ("breaker_open", "model_unavailable"):
        return 503, failure.message
    return 422, failure.message


async def reply(texts):
    """Stream lines of JSON. The status waits for the first text, so that a refusal can set it."""
    try:
        first = await anext(texts, "")
    except FAILURES as failure:
        status, message = explain(failure)
        return JSONResponse({"error": message}, status)

    async def lines():
        yield json.dumps({"text": first}) + "\n"
        try:
            async for text in texts:
                yield json.dumps({"text": text}) + "\n"
        except FAILURES as failure:
            yield json.dumps({"error": explain(failure)[1]}) + "\n"
        else:
            yield json.dumps({"done": True}) + "\n"

    return StreamingResponse(lines(), media_type="application/x-ndjson")


async def after_reply():
    """Callbacks for when the reply is over. Starlette closes no generator on a hang-up."""
    async with AsyncExitStack() as callbacks:
        yield callbacks


@asynccontextmanager
async def lifespan(app):
    yield
    await run_in_threadpool(book.close)  # books the outcomes that an outage held back


app = FastAPI(lifespan=lifespan)
AfterReply = Annotated[AsyncExitStack, Depends(after_reply)]


@app.post("/async")
async def ask_async(question: Question, afterwards: AfterReply):
    texts = async_answer(question)
    afterwards.push_async_callback(texts.aclose)
    return await reply(texts)


@app.post("/plain")
async def ask_plain(question: Question, afterwards: AfterReply):
    texts = plain_answer(question)
    afterwards.push_async_callback(run_in_threadpool, texts.close)
    return await reply(iterate_in_threadpool(texts))
