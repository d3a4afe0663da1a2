"""Who a request comes from."""

import secrets

from aiohttp import web

from cli.console.roles import Person
from ledger.context import LedgerContext


class Access:
    def __init__(self) -> None:
        self._people: dict[str, Person] = {}

    def admit(self, person: Person) -> str:
        secret = secrets.token_urlsafe()
        self._people[secret] = person
        return secret

    def identify(self, request: web.Request, context: LedgerContext) -> Person | None:
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        return self._people.get(bearer or request.cookies.get("haltledger", ""))
