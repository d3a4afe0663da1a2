"""The addresses that the console answers, each with the right that it needs."""

import pkgutil
from collections.abc import Callable
from importlib import import_module
from typing import Literal, NamedTuple

from aiohttp import web

from cli.console.roles import Right
from cli.console.visit import Visit

# Each kind has threads of its own, so that no program's questions hold up a page.
Workers = Literal["pages", "json", "long_json", "health"]


class Route(NamedTuple):
    """`answer` runs on a worker thread, and only for a person who has the right."""

    method: Literal["GET", "POST"]
    path: str
    needs: Right
    answer: Callable[[Visit], web.StreamResponse]
    workers: Workers = "pages"


def all_routes() -> list[Route]:
    pages = import_module("cli.console.pages")  # by name, since each page imports this module
    names = sorted(module.name for module in pkgutil.iter_modules(pages.__path__))
    return [route for name in names for route in import_module(f"{pages.__name__}.{name}").ROUTES]
