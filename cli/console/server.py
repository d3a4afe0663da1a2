"""The web application. Every route passes through the same checks here."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, tzinfo
from functools import partial
from pathlib import Path

from aiohttp import web
from multidict import MultiDict

from cli.console.access import Access
from cli.console.jobs import Jobs
from cli.console.routes import Route, all_routes
from cli.console.visit import Problem, Visit, json_response
from cli.pages.render import render
from cli.time_options import shown_in
from ledger.context import LedgerContext
from ledger.errors import LedgerError, StoreUnavailable
from ledger.log.actor import named_by
from ledger.log.content_access import ContentAccess

MAX_FORM_BYTES = 2**20
_WORKER_THREADS = 4
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Console:
    """`open_context` is called for each worker thread, so that one slow page holds up no other."""

    def __init__(
        self, open_context: Callable[[], LedgerContext], access: Access, zone: tzinfo = UTC
    ) -> None:
        self._open_whole, self._access, self._zone = open_context, access, zone
        self._workers = ThreadPoolExecutor(_WORKER_THREADS, "haltledger-console")
        self._contexts: dict[int, LedgerContext] = {}
        self._jobs = Jobs(self._open_context)

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_FORM_BYTES)
        for route in all_routes():
            app.router.add_route(route.method, route.path, partial(self._handle, route))
        app.router.add_static("/static", Path(__file__).parent / "static")
        app.on_response_prepare.append(_add_headers)
        app.on_cleanup.append(self._close)
        return app

    async def _handle(self, route: Route, request: web.Request) -> web.StreamResponse:
        form = MultiDict((k, v) for k, v in (await request.post()).items() if isinstance(v, str))
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._workers, self._answer, route, request, form)

    def _answer(
        self, route: Route, request: web.Request, form: MultiDict[str]
    ) -> web.StreamResponse:
        visit = None
        with shown_in(self._zone), self._jobs.giving_way():
            try:
                visit = self._visit(request, form)
                visit = replace(visit, may_read_content=visit.person.may_read_content(route.needs))
                if not visit.person.may(route.needs):
                    role = visit.person.role
                    raise Problem(403, f"the role {role} may not do this; ask an operator")
                with named_by(visit.person.named_by), visit.content_in(visit.context):
                    return route.answer(visit)
            except Problem as error:
                problem = error
            except LedgerError as error:
                problem = Problem(503 if isinstance(error, StoreUnavailable) else 400, str(error))
            except Exception:
                logging.getLogger("haltledger").exception("%s failed", route.path)
                problem = Problem(500, "the console failed; its log has the cause")
            if request.path.startswith("/api/"):
                return json_response({"error": str(problem)}, problem.status)
            text = render("console/problem.html", visit=visit, problem=problem)
            return web.Response(status=problem.status, text=text, content_type="text/html")

    def _visit(self, request: web.Request, form: MultiDict[str]) -> Visit:
        context = self._context()
        if (person := self._access.identify(request, context)) is None:
            raise Problem(401, "sign in first")
        query = MultiDict((name, value) for name, value in request.query.items() if value)
        return Visit(
            context, person, self._zone, request.path, request.match_info, query, form, self._jobs
        )

    def _open_context(self) -> LedgerContext:
        context = self._open_whole()
        context.store.content_access = ContentAccess(is_allowed=False)
        return context

    def _context(self) -> LedgerContext:
        if (thread := threading.get_ident()) not in self._contexts:
            self._contexts[thread] = self._open_context()
        return self._contexts[thread]

    async def _close(self, app: web.Application) -> None:
        self._jobs.close()
        self._workers.shutdown(cancel_futures=True)
        for context in self._contexts.values():
            context.close()


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
