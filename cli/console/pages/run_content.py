"""One recorded value of a run, whole, a page at a time."""

from collections.abc import Mapping
from math import ceil
from typing import cast

from aiohttp import web

from cli.console.pages.run import run_id_of
from cli.console.routes import Route
from cli.console.run_text import lines_of, whole_text
from cli.console.visit import Problem, Visit
from ledger.queries.content.requests import whole_request
from ledger.queries.rows import ShownContent
from ledger.queries.run.conversation import Conversation
from ledger.queries.run.history import History, read_history
from ledger.queries.run.imported import explain_import
from ledger.queries.run.summary import summarise

CHARS_PER_PAGE = 50_000


def show_content(visit: Visit) -> web.Response:
    history = read_history(visit.store, run_id_of(visit))
    number, part = visit.whole_number("item", 0, 0, 10**12), visit.query.get("part", "")
    found = _parts(history, number, part).get(part)
    if not (isinstance(found, dict) and "form" in found and "value" in found):
        raise Problem(404, "the run has no such value; follow a link from its page")
    content = cast(ShownContent, found)
    text = whole_text(content)
    pages = max(1, ceil(len(text) / CHARS_PER_PAGE))
    page = visit.whole_number("page", 1, 1, pages)
    return visit.page(
        "run_content.html",
        history=history,
        number=number,
        part=part,
        content=content,
        lines=lines_of(text[(page - 1) * CHARS_PER_PAGE : page * CHARS_PER_PAGE]),
        chars=len(text),
        page=page,
        pages=pages,
    )


def _parts(history: History, number: int, part: str) -> Mapping[str, object]:
    """The values of one item of the conversation, or with no number those of the run itself."""
    if not number and part == "request":
        return whole_request(history, None)
    if not number:
        source = history.state.started.source
        return explain_import(history, source) if source else summarise(history)
    conversation = Conversation(history)
    if number not in conversation.numbers:
        return {}
    ((_, item),) = conversation.items(conversation.numbers.index(number), 1)
    if item["kind"] == "model_call" and part == "request":
        return whole_request(history, item["call"])
    return item


ROUTES = [Route("GET", "/runs/{run_id}/content", "read_content", show_content)]
