"""Who a request comes from: a sign-on proxy's user, a token's holder, or a browser's session."""

import hmac
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from aiohttp import web

from cli.console.roles import Person
from cli.console.sign_on import SignOnProxy
from cli.console.tokens import has_lost_token, holder
from cli.console.visit import Problem
from ledger.context import LedgerContext
from ledger.queries.access import token_hash

SESSION_SECONDS = 12 * 3_600
LINK_SECONDS = 3_600
MAX_SESSIONS_PER_NAME = 100
MAX_FAILURES_PER_MINUTE = 10


def cookie_name(request: web.Request) -> str:
    """A host's ports share their cookies, so two consoles there would sign each other out."""
    return f"haltledger-{request.get_extra_info('sockname', ('', 0))[1]}"


class _Session(NamedTuple):
    person: Person
    ends_at_seconds: float


class Access:
    """Sessions are kept in memory, so a restart signs everybody out.

    A console that is read-only can record no read, so there everybody is a viewer.
    """

    def __init__(
        self,
        hosts: Collection[str] = (),
        proxy: SignOnProxy | None = None,
        *,
        is_read_only: bool = False,
        seconds: Callable[[], float] = time.time,
    ) -> None:
        self.hosts = hosts  # the names that it answers to, besides its own address
        self._proxy, self.is_read_only, self._seconds = proxy, is_read_only, seconds
        self._sessions: dict[str, _Session] = {}  # this and the links are by their secret's hash
        self._links: dict[str, _Session] = {}
        self._failures, self._failures_minute = Counter[str](), 0
        self._form_key, self._lock = secrets.token_bytes(), threading.Lock()

    def identify(self, request: web.Request, context: LedgerContext) -> Person | None:
        person = self._identify(request, context)
        return person._replace(role="viewer") if person and self.is_read_only else person

    def _identify(self, request: web.Request, context: LedgerContext) -> Person | None:
        # First, since such a proxy may pass on a bearer token of its own.
        if self._proxy and (person := self._proxy.user_of(request)):
            return person._replace(form_token=self._form_token(f"user {person.name}"))
        scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            secret = secret.strip()
            return self._in_session(secret, context) or self._check_token(secret, request, context)
        secret = request.cookies.get(cookie_name(request), "")
        person = self._in_session(secret, context)
        return person and person._replace(
            form_token=self._form_token(f"session {secret}"), can_sign_out=True
        )

    def admit(self, person: Person) -> str:
        """Start a session, and return the secret for its cookie."""
        secret, now = secrets.token_urlsafe(), self._seconds()
        with self._lock:
            live = {key: s for key, s in self._sessions.items() if now < s.ends_at_seconds}
            own = [key for key, session in live.items() if session.person.name == person.name]
            if len(own) >= MAX_SESSIONS_PER_NAME:
                del live[own[0]]
            live[token_hash(secret)] = _Session(person, now + SESSION_SECONDS)
            self._sessions = live
        return secret

    def new_link(self, person: Person) -> str:
        """A secret that `sign_in_by_link` takes once."""
        secret = secrets.token_urlsafe()
        self._links[token_hash(secret)] = _Session(person, self._seconds() + LINK_SECONDS)
        return secret

    def sign_in_by_link(self, secret: str, request: web.Request) -> str:
        link = self._links.pop(token_hash(secret), None)
        if link is None or self._seconds() >= link.ends_at_seconds:
            raise self._failure(
                request, "this link was used, or has expired; use a token, or start serve again"
            )
        return self.admit(link.person)

    def sign_in_by_token(self, secret: str, request: web.Request, context: LedgerContext) -> str:
        return self.admit(self._check_token(secret, request, context))

    def sign_out(self, request: web.Request) -> None:
        with self._lock:
            self._sessions.pop(token_hash(request.cookies.get(cookie_name(request), "")), None)

    def _in_session(self, secret: str, context: LedgerContext) -> Person | None:
        session = self._sessions.get(token_hash(secret))
        if session is None or self._seconds() >= session.ends_at_seconds:
            return None
        return None if has_lost_token(session.person, context) else session.person

    def _check_token(self, secret: str, request: web.Request, context: LedgerContext) -> Person:
        if (person := holder(token_hash(secret), context)) is None:
            raise self._failure(
                request, "this token is wrong, has expired or was revoked; ask for a new one"
            )
        return person

    def _failure(self, request: web.Request, message: str) -> Problem:
        """A valid secret is never refused: people share addresses, and none can be guessed."""
        address = self._client_address(request)
        with self._lock:
            if (minute := int(self._seconds() // 60)) != self._failures_minute:
                self._failures, self._failures_minute = Counter(), minute
            self._failures[address] += 1
            if self._failures[address] > MAX_FAILURES_PER_MINUTE:
                return Problem(429, f"too many sign-ins from your address failed; {message}")
        return Problem(401, message)

    def _client_address(self, request: web.Request) -> str:
        if self._proxy and self._proxy.sent(request):
            hops = ",".join(request.headers.getall("X-Forwarded-For", ()))
            return hops.rpartition(",")[2].strip()[:64]
        return request.remote or ""

    def _form_token(self, owner: str) -> str:
        return hmac.new(self._form_key, owner.encode(), "sha256").hexdigest()
