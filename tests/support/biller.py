"""A provider that keeps its own account, and reports it in the ways that real providers do.

It uses none of Haltledger's code. A request's `x-habit` header says how to treat it.
"""

import json
import math
from dataclasses import dataclass
from fractions import Fraction

from tests.support.provider import Response, chat_reply, sse, streamed

# Dollars per million tokens of input, cached input and output, from the providers' price lists.
RATES = {
    "house": ("2", "0.5", "20"),
    "dear": ("15", "15", "75"),
    "free": ("0", "0", "0"),
    "gpt-4.1": ("2", "0.5", "8"),
    "gpt-5": ("1.25", "0.125", "10"),
    "claude-sonnet-4-5": ("3", "0.3", "15"),
    "gemini-3-pro-image-preview": ("2", "2", "12"),
}
IMAGE_OUTPUT_RATE = 120
SEARCH_MICROS = 10_000
UNCAPPED_OUTPUT = 9000


@dataclass
class Bill:
    habit: str
    micros: int
    is_reported: bool  # whether the caller was told the usage or the cost


class Biller:
    def __init__(self, random):
        self.random = random
        self.bills = []
        self._jobs = {}

    def __call__(self, request):
        if not request.body:
            return self._jobs[request.path.rpartition("/")[2]]
        self.habit, self.body = request.headers["x-habit"], request.body
        self.model = self.body["model"]
        self.input = len(json.dumps(self.body)) // 4
        self.output = self._output("max_completion_tokens", "max_tokens", "max_output_tokens")
        return getattr(self, self.habit)()

    def tool(self, habit, micros):
        self.bills.append(Bill(habit, micros, is_reported=True))

    # Chat Completions

    def plain(self):
        cached = self.random.randrange(self.input)
        self._bill(self._cost(cached))
        return self._chat(self._counts(prompt_tokens_details={"cached_tokens": cached}))

    free_model = plain

    def stated_cost(self):
        micros = self.random.randint(1, 3 * self._cost())
        self._bill(micros)
        return self._chat(self._counts(cost=micros / 1e6))

    def cost_billed_upstream(self):
        fee, upstream = self.random.randint(1, 99), self._cost()
        self._bill(fee + upstream)
        details = {"upstream_inference_cost": upstream / 1e6}
        return self._chat(self._counts(cost=fee / 1e6, is_byok=True, cost_details=details))

    def fallback_model(self):
        self.model = "dear"
        return self.plain()

    def zeros_in_a_reply(self):
        self._bill(self._cost(), is_reported=False)
        return self._chat({"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0})

    def zeros_late_in_a_stream(self):
        self._bill(self._cost())
        return self._chat(self._counts(), {"prompt_tokens": 0, "completion_tokens": 0})

    def image_output(self):
        drawn = self.random.randint(1, self.output)
        usage = self._counts(completion_tokens_details={"image_tokens": drawn})
        self.output -= drawn
        self._bill(self._cost() + drawn * IMAGE_OUTPUT_RATE)
        return self._chat(usage)

    def reasoning_outside_the_output(self):
        self._bill(self._cost())
        thought = self.random.randint(self.output // 2 + 1, self.output)
        usage = self._counts(completion_tokens_details={"reasoning_tokens": thought})
        return self._chat(usage | {"completion_tokens": self.output - thought})

    def gateway_timeout(self):
        self._bill(self._cost(), is_reported=False)
        return Response({"error": {"message": "no answer"}}, self.random.choice([408, 504, 524]))

    def ignored_cap_key(self):
        self.output = self._output("max_tokens")
        return self.plain()

    def refused_added_key(self):
        if "stream_options" in self.body:
            problem = {"type": "extra_forbidden", "loc": ["body", "stream_options"]}
            return Response({"detail": [problem]}, 422)
        if "prediction" in self.body and "max_completion_tokens" in self.body:
            message = "max_completion_tokens is not supported with prediction"
            return Response({"error": {"message": message}}, 400)
        return self.plain()

    def enlarged_request(self):
        self.input += 9000
        return self.plain()

    def odd_usage(self):
        """The same tokens are both written to the cache and read from it."""
        micros = self._cost(cached=self.input - 1)
        self._bill(micros)
        details = {"cached_tokens": self.input - 1, "cache_write_tokens": self.input - 1}
        return self._chat(self._counts(cost=micros / 1e6, prompt_tokens_details=details))

    # Responses

    def usage_in_a_later_poll(self):
        searches = self.random.randint(0, 3) if self.body.get("tools") else 0
        self.input += 4000 * searches
        self._bill(self._cost() + searches * SEARCH_MICROS)
        job = {"id": f"resp_{len(self.bills)}", "object": "response", "model": self.model}
        search = {"type": "web_search_call", "status": "completed", "action": {"type": "search"}}
        self._jobs[job["id"]] = job | {
            "status": "completed",
            "output": [search | {"id": f"ws_{n}"} for n in range(searches)],
            "usage": {"input_tokens": self.input, "output_tokens": self.output},
        }
        return job | {"status": "queued", "output": [], "usage": None}

    def compaction(self):
        self.output = self.random.randint(1, 300)
        self._bill(self._cost())
        return {
            "id": "cmp_1",
            "object": "response.compaction",
            "output": [{"type": "compaction", "id": "c1", "encrypted_content": "zzz"}],
            "usage": {"input_tokens": self.input, "output_tokens": self.output},
        }

    # Anthropic Messages

    def shrinking_counts(self):
        self._bill(self._cost())
        return self._message({"input_tokens": 0, "output_tokens": self.output})

    def searches(self):
        count = self.random.randint(1, 3)
        self.input += 4000 * count
        self._bill(self._cost() + count * SEARCH_MICROS)
        used = {"web_search_requests": count}
        return self._message({"output_tokens": self.output, "server_tool_use": used})

    def cut_stream(self):
        self._bill(self._cost(), is_reported=False)
        return self._message(None)

    def error_before_output(self):
        self._bill(0)
        error = {"type": "overloaded_error", "message": "Overloaded"}
        return streamed(sse({"type": "error", "error": error}))

    def _output(self, *cap_keys):
        caps = [self.body[key] for key in cap_keys if self.body.get(key)]
        return self.random.choice([caps[0], caps[0] // 2]) if caps else UNCAPPED_OUTPUT

    def _cost(self, cached=0):
        counts = (self.input - cached, cached, self.output)
        rates = map(Fraction, RATES[self.model])
        return math.ceil(sum(count * rate for count, rate in zip(counts, rates, strict=True)))

    def _bill(self, micros, is_reported=True):
        self.bills.append(Bill(self.habit, micros, is_reported))

    def _counts(self, **more):
        counts = {"prompt_tokens": self.input, "completion_tokens": self.output}
        return counts | {"total_tokens": self.input + self.output, **more}

    def _chat(self, *usages):
        reply = chat_reply(usage=None, model=self.model)
        if not self.body.get("stream"):
            return reply | {"usage": usages[0]}
        chunks = [
            {"choices": [{"index": 0, "delta": {"role": "assistant", "content": "Done."}}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
            *({"choices": [], "usage": usage} for usage in usages),
        ]
        return streamed(sse(*(reply | chunk for chunk in chunks), "[DONE]"))

    def _message(self, last_usage):
        """A stream, which ends early if there is no `last_usage`."""
        usage = {"input_tokens": self.input, "output_tokens": 1}
        message = {"id": "msg_1", "role": "assistant", "model": self.model, "content": []}
        block = {"type": "text", "text": "Done."}
        events = [
            {"type": "message_start", "message": message | {"usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
        ]
        if last_usage:
            events += [
                {"type": "content_block_stop", "index": 0},
                {
                    "type": "message_delta",
                    "delta": {"stop_reason": "end_turn"},
                    "usage": last_usage,
                },
                {"type": "message_stop"},
            ]
        return streamed(sse(*events))
