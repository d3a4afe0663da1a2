import asyncio

from google import genai
from google.adk.agents import Agent
from google.adk.models import Gemini
from google.adk.runners import InMemoryRunner

from ledger import Halted, Ledger, Limits

book = Ledger("runs.db")


@book.tool
def find_order(order: str) -> str:
    """Look up an order by its number."""
    return f"{order} was not found"


model = Gemini(model="gemini-2.5-flash", client=book.wrap(genai.Client()))
runner = InMemoryRunner(Agent(name="support", model=model, tools=[find_order]))


async def main() -> None:
    try:
        async with book.run("support", Limits(max_cost="0.40", max_output_tokens_per_call=1024)):
            await runner.run_debug("Where is order A1?")
    except Halted as halt:
        print(halt.message)


asyncio.run(main())
