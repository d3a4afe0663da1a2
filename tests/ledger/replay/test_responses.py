import anthropic
import openai
import pytest

from ledger import Halted
from tests.frameworks import kits
from tests.frameworks.model import play
from tests.ledger.providers.dialects import DIALECTS, HELLO, Caller, client_of

WIRES = ("chat", "responses", "messages")


@pytest.mark.parametrize(
    ("kit", "wire"),
    [
        (kit, wire)
        for kit in (kits.pydantic_ai, kits.openai_agents, kits.langchain)
        for wire in WIRES
        if (kit, wire) != (kits.openai_agents, "messages")
    ],
)
def test_a_framework_streams_to_the_same_halt(book, provider, replay, kit, wire):
    ran = []

    @book.tool
    def find_order(order: str) -> str:
        """Look up an order."""
        ran.append(order)
        return "not found"

    play(provider, lambda n: [("find_order", {"order": "A1"})])
    ways = kit(book, provider.url, wire, [find_order])
    with pytest.raises(Halted), book.run("support"):
        ways.go("streamed")

    assert repr(replay(ways.streamed)) == "same: halted, loop_detected"
    assert len(ran) == 3


def test_the_stream_helpers_of_the_sdks_give_the_recorded_text(book, provider, replay):
    gpt, claude = (book.wrap(client_of(sdk, provider.url)) for sdk in (openai, anthropic))
    texts = []

    def agent():
        with gpt.chat.completions.stream(model="house", messages=HELLO) as stream:
            texts.append(stream.get_final_completion().choices[0].message.content)
        with claude.messages.stream(model="house", messages=HELLO, max_tokens=9) as stream:
            texts.append("".join(stream.text_stream))
        with gpt.responses.stream(model="house", input="Hello") as stream:
            texts.append("".join(e.delta for e in stream if e.type == "response.output_text.delta"))

    play(provider, lambda n: [])
    with book.run("helpers"):
        list(gpt.chat.completions.create(model="house", messages=HELLO, stream=True))
        list(claude.messages.create(model="house", messages=HELLO, max_tokens=9, stream=True))
        list(gpt.responses.create(model="house", input="Hello", stream=True))

    assert replay(agent).same
    assert texts == ["Done."] * 3


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
@pytest.mark.parametrize("fault", ["cut", "error", None])
def test_a_stream_ends_as_it_ended(book, provider, replay, dialect, fault):
    endings = []

    def chunks():
        events = dialect.events()
        yield from dialect.frames(events[:1] if fault else events)
        if fault == "cut":
            raise ConnectionError
        yield from dialect.frames([dialect.error_event()] if fault else [])

    def agent():
        try:
            endings.append(bool(ask.whole(stream=True)))
        except Exception as error:
            endings.append((type(error).__name__, str(error)))

    provider.script = lambda request: dialect.stream(chunks())
    with Caller(book, provider, dialect) as ask:
        with book.run("stream"):
            agent()
        assert replay(agent).same
    assert endings[0] == endings[1]
