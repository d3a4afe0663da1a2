"""The web application. Every request passes through the same checks here."""

import asyncio
import logging
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, tzinfo
from functools import partial
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from multidict import MultiDict

from cli.console.access import Access
from cli.console.jobs import Jobs
from cli.console.login import login_page, sign_in, sign_out
from cli.console.origins import check_host, check_same_site
from cli.console.reads import ReadRecorder
from cli.console.render import render_console
from cli.console.routes import Route, Workers, all_routes
from cli.console.visit import Problem, Visit, json_response
from cli.time_options import shown_in
from ledger.context import LedgerContext
from ledger.errors import LedgerError, StoreUnavailable
from ledger.log.actor import named_by
from ledger.log.content_access import ContentAccess, ContentWithheld
from ledger.log.deadline import within

MAX_FORM_BYTES = 2**20
_WORKER_THREADS: dict[Workers, int] = {"pages": 4, "json": 2, "long_json": 2, "health": 1}
_HEALTH_SECONDS = 2
# An agent waits out a database that is away. Requests that did so would pile up.
_REACH_SECONDS = 4
_STATIC = Path(__file__).parent / "static"
LOGIN_PAGE_FILES = ("console.css", "console.js", "icon.svg")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}

_Answer = Callable[[web.Request, MultiDict[str]], web.StreamResponse]


class Console:
    """`open_context` is called for each worker thread, so that one slow page holds up no other."""

    def __init__(
        self, open_context: Callable[[], LedgerContext], access: Access, zone: tzinfo = UTC
    ) -> None:
        self._open_whole, self._access, self._zone = open_context, access, zone
        self._workers = {
            kind: ThreadPoolExecutor(threads, f"haltledger-console-{kind}")
            for kind, threads in _WORKER_THREADS.items()
        }
        self._is_closing = False
        self._contexts: dict[int, LedgerContext] = {}
        self._jobs, self._reads = Jobs(self._open_context), ReadRecorder()

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_FORM_BYTES, middlewares=[self._screen])

        def add(method: str, path: str, answer: _Answer, workers: Workers = "pages") -> None:
            app.router.add_route(method, path, partial(self._handle, answer, workers=workers))

        for route in all_routes():
            add(route.method, route.path, partial(self._answer_route, route), route.workers)
        for file in _STATIC.iterdir():
            path = f"/static/{file.name}"
            if file.name in LOGIN_PAGE_FILES:
                app.router.add_get(path, partial(_send_login_file, file))
            else:
                route = Route("GET", path, "view", partial(_send_file, file))
                add("GET", path, partial(self._answer_route, route))
        add("GET", "/healthz", self._health, "health")
        add("HEAD", "/healthz", self._health, "health")
        add("GET", "/login", self._sign_in)
        add("POST", "/login", self._sign_in)
        add("POST", "/logout", self._sign_out)
        app.on_response_prepare.append(_add_headers)
        app.on_shutdown.append(self._begin_to_close)
        app.on_cleanup.append(self._close)
        return app

    @web.middleware
    async def _screen(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            check_host(request, self._access.hosts)
            if request.method not in ("GET", "HEAD"):
                check_same_site(request, self._access.hosts)
            if request.match_info.http_exception:
                return await self._handle(self._no_route, request)
            return await handler(request)
        except Problem as problem:
            with shown_in(self._zone):
                return _refusal(request, MultiDict(), problem)

    async def _handle(
        self, answer: _Answer, request: web.Request, workers: Workers = "pages"
    ) -> web.StreamResponse:
        form = await _read_form(request)

        def work() -> web.StreamResponse:
            with shown_in(self._zone):
                try:
                    return answer(request, form)
                except Problem as error:
                    problem = error
                except StoreUnavailable as error:  # its cause names the database
                    logging.getLogger("haltledger").error("%s", error)
                    problem = Problem(503, "the database is away; try again in a moment")
                except Exception:  # nobody is signed in, so the cause is not for them to see
                    logging.getLogger("haltledger").exception("cannot tell who is asking")
                    problem = Problem(503, "the ledger cannot be read; the console's log says why")
                return _refusal(request, form, problem)

        return await asyncio.get_running_loop().run_in_executor(self._workers[workers], work)

    def _answer_route(
        self, route: Route, request: web.Request, form: MultiDict[str]
    ) -> web.StreamResponse:
        visit = self._visit(route, request, form)
        try:
            _check_allowed(route, visit)
            with (
                named_by(visit.person.named_by),
                visit.content_in(visit.context),
                self._jobs.giving_way(),
            ):
                return route.answer(visit)
        except Problem as error:
            problem = error
        except ContentWithheld as error:
            problem = Problem(403, str(error))
        except LedgerError as error:
            problem = Problem(503 if isinstance(error, StoreUnavailable) else 400, str(error))
        except Exception:
            logging.getLogger("haltledger").exception("%s failed", route.path)
            problem = Problem(500, "the console failed; its log has the cause")
        return _refusal(request, form, problem, visit)

    def _no_route(self, request: web.Request, form: MultiDict[str]) -> web.StreamResponse:
        error = request.match_info.http_exception

        def refuse(visit: Visit) -> web.Response:
            if not isinstance(error, web.HTTPMethodNotAllowed):
                raise Problem(404, "there is no page at this address")
            methods = ", ".join(sorted(error.allowed_methods))
            problem = Problem(405, f"this address takes only {methods}; go back, and use its page")
            response = _refusal(request, form, problem, visit)
            response.headers["Allow"] = methods
            return response

        return self._answer_route(Route("GET", "", "view", refuse), request, form)

    def _health(self, request: web.Request, form: MultiDict[str]) -> web.Response:
        try:
            with within(_HEALTH_SECONDS):
                self._context().store.read_format()
        except LedgerError:
            return web.Response(status=503, text="the ledger cannot be read\n")
        return web.Response(text="ok\n")

    def _sign_in(self, request: web.Request, form: MultiDict[str]) -> web.Response:
        with within(_REACH_SECONDS):
            return sign_in(self._access, request, form, self._context())

    def _sign_out(self, request: web.Request, form: MultiDict[str]) -> web.StreamResponse:
        route = Route("POST", "/logout", "view", lambda visit: sign_out(self._access, request))
        return self._answer_route(route, request, form)

    def _visit(self, route: Route, request: web.Request, form: MultiDict[str]) -> Visit:
        with within(_REACH_SECONDS):
            context = self._context()
            if (person := self._access.identify(request, context)) is None:
                raise Problem(401, "sign in first, or send a token as Authorization: Bearer")
            if person.token_sha256 is None:  # or else the database has just answered
                context.store.read_format()
        is_allowed = person.may_read_content(route.needs)
        return Visit(
            context,
            person,
            self._zone,
            request.path,
            request.match_info,
            MultiDict((name, value) for name, value in request.query.items() if value),
            form,
            self._jobs,
            is_allowed,
            partial(self._reads.reading, person=person, page=route.path, is_allowed=is_allowed),
            empty_names=tuple(name for name, value in request.query.items() if not value),
            has_left=lambda: request.transport is None or self._is_closing,
        )

    def _open_context(self) -> LedgerContext:
        context = self._open_whole()
        context.store.content_access = ContentAccess(is_allowed=False)
        return context

    def _context(self) -> LedgerContext:
        if (thread := threading.get_ident()) not in self._contexts:
            self._contexts[thread] = self._open_context()
        return self._contexts[thread]

    async def _begin_to_close(self, app: web.Application) -> None:
        self._is_closing = True

    async def _close(self, app: web.Application) -> None:
        self._jobs.close()
        for workers in self._workers.values():
            workers.shutdown(cancel_futures=True)
        for context in self._contexts.values():
            context.close()


def _check_allowed(route: Route, visit: Visit) -> None:
    person = visit.person
    if not person.may(route.needs):
        raise Problem(403, f"the role {person.role} may not do this; ask an operator")
    if route.method == "POST" and person.form_token:
        sent = visit.form.get("form_token", "")
        if not (sent.isascii() and secrets.compare_digest(sent, person.form_token)):
            raise Problem(403, "this form is out of date, so nothing was changed; reload its page")


async def _read_form(request: web.Request) -> MultiDict[str]:
    if request.method != "POST" or not request.body_exists:
        return MultiDict()
    if request.content_type != "application/x-www-form-urlencoded":
        raise Problem(415, "send a form, as application/x-www-form-urlencoded")
    try:
        return MultiDict((name, str(value)) for name, value in (await request.post()).items())
    except web.HTTPRequestEntityTooLarge:
        raise Problem(413, f"a form holds at most {MAX_FORM_BYTES // 2**20} MiB") from None
    except (ValueError, LookupError, web.HTTPClientError, web.RequestPayloadError):
        raise Problem(400, "the form cannot be read; send it in UTF-8") from None


def _refusal(
    request: web.Request, form: MultiDict[str], problem: Problem, visit: Visit | None = None
) -> web.Response:
    if request.path.startswith(("/api/", "/metrics")):
        response = json_response({"error": str(problem)}, problem.status)
    elif visit is None and problem.status in (401, 429):
        response = login_page(request, form, problem)
    else:
        text = render_console("problem.html", visit=visit, problem=problem)
        response = web.Response(status=problem.status, text=text, content_type="text/html")
    if problem.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif problem.status == 429:
        response.headers["Retry-After"] = "60"
    return response


def _send_file(file: Path, visit: Visit) -> web.FileResponse:
    return web.FileResponse(file)


async def _send_login_file(file: Path, request: web.Request) -> web.FileResponse:
    return web.FileResponse(file)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
