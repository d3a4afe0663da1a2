"""Signing in and out."""

import re

from aiohttp import web
from multidict import MultiDict

from cli.console.access import SESSION_SECONDS, Access, cookie_name
from cli.console.render import render_console
from cli.console.visit import Problem, see_other
from ledger.context import LedgerContext


def login_page(
    request: web.Request, form: MultiDict[str], problem: Problem | None = None
) -> web.Response:
    """It stands in for any page that needs a login, and then leads back there."""
    is_wanted_page = request.method == "GET" and request.path != "/login"
    after = request.raw_path if is_wanted_page else form.get("after", "")
    message = str(problem) if problem and request.path == "/login" else None
    text = render_console("login.html", visit=None, after=_own_address(after), message=message)
    return web.Response(
        status=problem.status if problem else 200, text=text, content_type="text/html"
    )


def sign_in(
    access: Access, request: web.Request, form: MultiDict[str], context: LedgerContext
) -> web.Response:
    if request.method == "POST":
        secret = access.sign_in_by_token(form.get("token", "").strip(), request, context)
    elif "link" in request.query:
        secret = access.sign_in_by_link(request.query["link"], request)
    else:
        return login_page(request, form)
    access.sign_out(request)
    response = see_other(_own_address(form.get("after", "")))
    is_https = request.headers.get("Origin", "").startswith("https:")
    response.set_cookie(
        cookie_name(request),
        secret,
        max_age=SESSION_SECONDS,
        httponly=True,
        samesite="Lax",  # so that a link in an alert opens signed in
        secure=is_https or request.headers.get("X-Forwarded-Proto") == "https",
    )
    return response


def sign_out(access: Access, request: web.Request) -> web.Response:
    access.sign_out(request)
    response = see_other("/login")
    response.del_cookie(cookie_name(request))
    return response


def _own_address(address: str) -> str:
    """A browser takes //name and /\\name for another site."""
    return address if re.fullmatch(r"/(?![/\\])[!-~]{0,8000}", address) else "/"
