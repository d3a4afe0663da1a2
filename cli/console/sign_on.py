"""A sign-on proxy, which names the user in a header."""

from collections.abc import Mapping, Sequence
from ipaddress import IPv4Network, IPv6Network, ip_address
from typing import NamedTuple

from aiohttp import web

from cli.console.roles import Person
from cli.console.visit import Problem
from ledger.admin.access import is_persons_name


class SignOnProxy(NamedTuple):
    networks: Sequence[IPv4Network | IPv6Network]
    header: str
    roles: Mapping[str, str]  # by user, with "*" for all others

    def sent(self, request: web.Request) -> bool:
        """By the address of the connection itself, which no header can change."""
        peer = request.remote
        return bool(peer and any(ip_address(peer) in network for network in self.networks))

    def user_of(self, request: web.Request) -> Person | None:
        names = request.headers.getall(self.header, list[str]())
        if not any(names) or not self.sent(request):
            return None
        # A proxy that adds to the client's header, and does not replace it, gives two names.
        if len(names) > 1 or "," in names[0] or not is_persons_name(names[0]):
            raise Problem(400, f"the sign-on proxy must send one user's name in {self.header}")
        if (role := self.roles.get(names[0], self.roles.get("*"))) is None:
            raise Problem(403, f"{names[0]} has no role here; ask whoever runs this console")
        return Person(names[0], role, f"the sign-on proxy at {request.remote}")
