"""Each wire format as its SDK and its provider speak it. A tool is (id, name, arguments)."""

import asyncio
import json
import ssl

import anthropic
import ollama
import openai

from tests.support.ledger_reader import events_of, rows
from tests.support.provider import chat_reply, sse, streamed

HELLO = [{"role": "user", "content": "Hello"}]
# Loading the system's certificates would take longer than most of these tests.
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def client_of(sdk, url, is_async=False, **settings):
    kind = "Async" * is_async
    if sdk is ollama:
        return getattr(ollama, f"{kind}Client")(host=url, verify=NO_CERTIFICATES, **settings)
    http_client = getattr(sdk, f"Default{kind}HttpxClient")(verify=NO_CERTIFICATES)
    make = getattr(sdk, kind + ("OpenAI" if sdk is openai else "Anthropic"))
    return make(**{"base_url": url, "api_key": "test", "http_client": http_client, **settings})


class Chat:
    name, sdk, cap_path = "chat", openai, ("max_tokens",)

    def create(self, client, messages, cap, **more):
        cap = openai.omit if cap is None else cap
        return client.chat.completions.create(messages=messages, max_tokens=cap, **more)

    def reply(self, tools=(), usage=(100, 10)):
        return chat_reply(tools=tools, usage=usage)

    def events(self, tools=(), usage=(100, 10)):
        whole = self.reply(tools, usage)
        [choice] = whole.pop("choices")
        counts = whole.pop("usage", None)
        deltas = [{"role": "assistant", "content": "Dö"}, {"content": "ne."}]
        for index, call in enumerate(choice["message"].get("tool_calls", ())):
            arguments = call["function"]["arguments"]
            first = call | {"function": call["function"] | {"arguments": arguments[:3]}}
            for part in first, {"function": {"arguments": arguments[3:]}}:
                deltas.append({"tool_calls": [{"index": index, **part}]})
        choices = [{"index": 0, "delta": delta} for delta in deltas]
        choices.append({"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]})
        last = [whole | {"choices": [], "usage": counts}] if counts else []
        return [*(whole | {"choices": [each]} for each in choices), *last, "[DONE]"]

    def frames(self, events):
        return list(sse(*events))

    def stream(self, chunks):
        return streamed(chunks)

    def answer(self, stream, tools=(), usage=(100, 10)):
        if stream:
            return self.stream(self.frames(self.events(tools, usage)))
        return self.reply(tools, usage)

    def error_event(self):
        return {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}

    def turn(self, tool, result):
        """What an agent adds to its conversation once it has run a tool."""
        asked = chat_reply(tools=[tool])["choices"][0]["message"]
        return [asked, {"role": "tool", "tool_call_id": tool[0], "content": result}]


class Responses(Chat):
    name, cap_path = "responses", ("max_output_tokens",)

    def create(self, client, messages, cap, **more):
        cap = openai.omit if cap is None else cap
        return client.responses.create(input=messages, max_output_tokens=cap, **more)

    def reply(self, tools=(), usage=(100, 10)):
        output = [
            {"type": "function_call", "call_id": id_, "name": name, "arguments": json.dumps(args)}
            for id_, name, args in tools
        ]
        counts = usage and {"input_tokens": usage[0], "output_tokens": usage[1]}
        return {"id": "resp-1", "model": "house", "output": output, "usage": counts}

    def events(self, tools=(), usage=(100, 10)):
        whole = self.reply(tools, usage)
        return [
            {"type": "response.created", "response": self.reply(usage=None)},
            {"type": "response.output_text.delta", "delta": "Döne."},
            *({"type": "response.output_item.done", "item": item} for item in whole["output"]),
            {"type": "response.completed", "response": whole},
        ]

    def turn(self, tool, result):
        answer = {"type": "function_call_output", "call_id": tool[0], "output": result}
        return [*self.reply([tool])["output"], answer]


class Messages(Chat):
    name, sdk = "messages", anthropic

    def create(self, client, messages, cap, **more):
        return client.messages.create(messages=messages, max_tokens=cap or 4096, **more)

    def reply(self, tools=(), usage=(100, 10)):
        content = [{"type": "tool_use", "id": i, "name": n, "input": args} for i, n, args in tools]
        counts = usage and {"input_tokens": usage[0], "output_tokens": usage[1]}
        return {"id": "msg-1", "model": "house", "content": content, "usage": counts}

    def events(self, tools=(), usage=(100, 10)):
        events = [{"type": "message_start", "message": self.reply((), usage and (usage[0], 1))}]
        text = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Döne."}
        calls = [
            (
                b | {"input": {}},
                {"type": "input_json_delta", "partial_json": json.dumps(b["input"])},
            )
            for b in self.reply(tools)["content"]
        ]
        for index, (block, delta) in enumerate([text, *calls]):
            events += [
                {"type": "content_block_start", "index": index, "content_block": block},
                {"type": "content_block_delta", "index": index, "delta": delta},
                {"type": "content_block_stop", "index": index},
            ]
        counts = usage and {"output_tokens": usage[1]}
        last = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": counts}
        return [*events, last, {"type": "message_stop"}]

    def turn(self, tool, result):
        answer = {"type": "tool_result", "tool_use_id": tool[0], "content": result}
        return [
            {"role": "assistant", "content": self.reply([tool])["content"]},
            {"role": "user", "content": [answer]},
        ]


class Ollama(Chat):
    name, sdk, cap_path = "ollama", ollama, ("options", "num_predict")

    def create(self, client, messages, cap, **more):
        return client.chat(messages=messages, options=cap and {"num_predict": cap}, **more)

    def reply(self, tools=(), usage=(100, 10)):
        calls = [{"function": {"name": name, "arguments": args}} for _, name, args in tools]
        message = {"role": "assistant", "content": "Döne.", "tool_calls": calls}
        counts = {"prompt_eval_count": usage[0], "eval_count": usage[1]} if usage else {}
        return {"model": "house", "message": message, "done": True, **counts}

    def events(self, tools=(), usage=(100, 10)):
        parts = [self.reply(each, None) | {"done": False} for each in ((), tools)]
        return [*parts, self.reply((), usage)]

    def frames(self, events):
        return [json.dumps(event, ensure_ascii=False).encode() + b"\n" for event in events]

    def stream(self, chunks):
        return streamed(chunks, "application/x-ndjson")

    def error_event(self):
        return {"error": "Overloaded"}

    def turn(self, tool, result):
        return [self.reply([tool])["message"], {"role": "tool", "content": result}]


CHAT, RESPONSES, MESSAGES, OLLAMA = DIALECTS = Chat(), Responses(), Messages(), Ollama()


class Caller:
    """Calls one wrapped client in the same way, whether it is blocking or async."""

    def __init__(self, book, provider, dialect, is_async=False, **settings):
        self.dialect, self._is_async, self._loop = dialect, is_async, asyncio.new_event_loop()
        self.client = book.wrap(client_of(dialect.sdk, provider.url, is_async, **settings))

    def __call__(self, messages=HELLO, *, cap=50, stream=False, model="house", **more):
        reply = self.wait(
            self.dialect.create(self.client, messages, cap, model=model, stream=stream, **more)
        )
        return self._parts(reply) if stream and self._is_async else reply

    def whole(self, *arguments, stream=False, **more):
        reply = self(*arguments, stream=stream, **more)
        return list(reply) if stream else reply

    def wait(self, work):
        async def awaited():
            return await work

        return self._loop.run_until_complete(awaited()) if self._is_async else work

    def _parts(self, reply):
        while (part := self.wait(anext(reply, None))) is not None:
            yield part

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        http = self.client._client  # an older ollama client has no `close`
        self.wait(http.aclose() if self._is_async else http.close())
        self._loop.close()


def column(db, *names, table="model_calls"):
    found = rows(db, f"SELECT {', '.join(names)} FROM {table} ORDER BY run_id, call")
    return [row[0] for row in found] if len(names) == 1 else found


def logged(db, run, kind):
    return [event for event in events_of(db, run.id) if event.type == kind]
