"""One request, as a page's code sees it, and the ways to answer it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import tzinfo
from urllib.parse import urlencode

from aiohttp import web
from multidict import MultiDict

from cli.console.jobs import Jobs
from cli.console.render import render_console
from cli.console.roles import Person
from cli.terminal import to_json
from ledger.context import LedgerContext
from ledger.log.store import Store


class Problem(Exception):
    """A request that cannot be met. The message names the cause and the fix."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Visit:
    context: LedgerContext
    person: Person
    zone: tzinfo
    path: str
    path_values: Mapping[str, str]  # what stands for each {name} of the route
    query: MultiDict[str]  # without the empty values that a form sends
    form: MultiDict[str]
    jobs: Jobs
    may_read_content: bool  # if not, content has the form "withheld"
    # Reads as this person, and records it at the block's end. Every request runs in one; a job's
    # context gives no content outside one.
    content_in: Callable[[LedgerContext], AbstractContextManager[None]]
    empty_names: tuple[str, ...]  # which `query` leaves out
    has_left: Callable[[], bool]  # whether the connection is closed, or about to be

    @property
    def store(self) -> Store:
        return self.context.store

    def whole_number(self, name: str, default: int, least: int, most: int) -> int:
        text = self.query.get(name, str(default))
        if not (
            text.isascii() and text.isdigit() and len(text) < 19 and least <= int(text) <= most
        ):
            raise Problem(400, f"{name} is {text!r:.40}; give a number from {least} to {most:,}")
        return int(text)

    def link(self, path: str | None = None, /, **changes: object) -> str:
        """This address, or another with the same query, less the changes that are None."""
        pairs = [(name, value) for name, value in self.query.items() if name not in changes]
        pairs += [(name, str(value)) for name, value in changes.items() if value is not None]
        query = urlencode(pairs, errors="backslashreplace")
        return (path or self.path) + (f"?{query}" if query else "")

    def page(self, template: str, status: int = 200, /, **values: object) -> web.Response:
        text = render_console(template, visit=self, **values)
        return web.Response(status=status, text=text, content_type="text/html")


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(status=status, text=to_json(value), content_type="application/json")


def see_other(path: str) -> web.Response:
    """The answer to a form that worked, so that reloading repeats nothing."""
    return web.Response(status=303, headers={"Location": path})
