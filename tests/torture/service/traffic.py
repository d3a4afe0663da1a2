"""The service's clients and its provider. Both note what they saw, outside the ledger."""

import json
import secrets
import threading
import time
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException

from tests.support.provider import Response, sse

INPUT_MICROS, OUTPUT_MICROS = 20, 200  # for one token; dear, so that a dollar is soon spent
GENERATORS = ("plain", "async")
AT_ONCE, UNANSWERED = "at once", "before the first word"
FIRST_WORD, HALFWAY, LAST_WORD = "at the first word", "halfway", "at the last word"
HANG_UPS = (AT_ONCE, UNANSWERED, FIRST_WORD, HALFWAY, LAST_WORD)
# Shorter than the long form's outage, so that to sit it out counts as a hang.
HUNG_SECONDS = 25
WORD_SECONDS = 0.05


@dataclass
class Call:
    """One line of the provider's bill. A reply is billed in full, whether or not it is read."""

    id: str
    micros: int
    sent_whole: bool = False


@dataclass
class Question:
    """One request to the service: first what is planned for it, and then what became of it."""

    id: str
    user: str
    generator: str
    hangs_up: str | None
    words: int
    usage: tuple[int, int]

    calls: list[Call] = field(default_factory=list)
    reached_provider: threading.Event = field(default_factory=threading.Event)
    status: int | None = None
    lines: list[dict] = field(default_factory=list)
    hung_up: bool = False
    trouble: str | None = None

    @property
    def is_endless(self):
        """Its reply goes on until it is closed, so only the hang-up can end its run."""
        return self.hangs_up not in (None, LAST_WORD)

    @property
    def is_done(self):
        return self.lines[-1:] == [{"done": True}]

    def word(self, number):
        return f"{self.id}.{number} "


class Barrier:
    """Holds back the ends of replies and hang-ups, so that they fall just after a fault."""

    def __init__(self):
        self._open, self.waiting = threading.Event(), set()
        self._open.set()

    def close(self):
        self.waiting = set()
        self._open.clear()

    def open(self):
        self._open.set()

    def wait(self, what):
        self.waiting.add(what)
        self._open.wait()


class Traffic:
    def __init__(self):
        self.questions, self.barrier = {}, Barrier()

    def provide(self, request):
        """The provider's script."""
        question = self.questions[request.body["messages"][0]["content"].split()[0]]
        tokens_in, tokens_out = question.usage
        call = Call(secrets.token_hex(8), tokens_in * INPUT_MICROS + tokens_out * OUTPUT_MICROS)
        question.calls.append(call)
        question.reached_provider.set()
        time.sleep(WORD_SECONDS)
        chunks = self._chunks(question, call)
        return Response(chunks, 200, "text/event-stream", {"x-request-id": call.id})

    def _chunks(self, question, call):
        words = int(2 * HUNG_SECONDS / WORD_SECONDS) if question.is_endless else question.words
        for number in range(words):
            yield from sse(_chunk({"content": question.word(number)}))
            time.sleep(WORD_SECONDS)
        if not question.hangs_up:
            self.barrier.wait("reply")
        usage = dict(zip(("prompt_tokens", "completion_tokens"), question.usage, strict=True))
        yield from sse(_chunk({}, "stop"), {**_chunk({}), "choices": [], "usage": usage}, "[DONE]")
        call.sent_whole = True

    def ask(self, port, question):
        """Be one client for one request."""
        self.questions[question.id] = question
        text = question.id + " why" * question.usage[0]
        body = json.dumps({"id": question.id, "user": question.user, "text": text})
        headers = {"content-type": "application/json"}
        try:
            with closing(HTTPConnection("127.0.0.1", port, timeout=HUNG_SECONDS)) as connection:
                connection.request("POST", f"/{question.generator}", body, headers)
                question.hung_up = self._listen(connection, question)
        except (OSError, HTTPException, ValueError) as error:
            question.trouble = repr(error)

    def _listen(self, connection, question):
        """Read the reply up to the planned hang-up. Return whether it came to that."""
        if question.hangs_up == AT_ONCE:
            return True
        if question.hangs_up == UNANSWERED and question.reached_provider.wait(2):
            return True
        last = {None: None, HALFWAY: question.words // 2, LAST_WORD: question.words}
        with connection.getresponse() as response:
            question.status = response.status
            for line in response:
                question.lines.append(json.loads(line))
                if response.status == 200 and len(question.lines) == last.get(question.hangs_up, 1):
                    if question.is_endless:
                        self.barrier.wait("hang-up")
                    return True
        return False


def _chunk(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {"id": "chat-1", "object": "chat.completion.chunk", "choices": [choice]}
