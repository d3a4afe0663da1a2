"""What each role may do."""

from typing import Literal, NamedTuple

Right = Literal["view", "read_content", "review", "approve", "operate"]

ROLES: dict[str, frozenset[Right]] = {
    "viewer": frozenset({"view"}),
    "investigator": frozenset({"view", "read_content", "review"}),
    "approver": frozenset({"view", "approve"}),
    "operator": frozenset({"view", "read_content", "review", "approve", "operate"}),
}


class Person(NamedTuple):
    """Whoever makes a request."""

    name: str
    role: str
    named_by: str  # how the name was established, as their acts record it
    form_token: str = ""  # which their forms must send back; empty for a bearer token
    can_sign_out: bool = False
    token_sha256: str | None = None  # their sessions and jobs last only while it is valid

    def may(self, right: Right) -> bool:
        return right in ROLES[self.role]

    def may_read_content(self, route_needs: Right) -> bool:
        """An approver reads content only where they decide."""
        return self.may("read_content") or (route_needs == "approve" and self.may("approve"))
