"""A request's place in its conversation, for telling conversations apart."""

from ledger.providers.base import Json
from ledger.providers.token_estimate import parts_of


class ConversationPosition:
    def __init__(self, body: Json) -> None:
        self._body = body
        self._known_parts: frozenset[object] | None = None
        self.follows: str | None = None  # the reply that it names, in place of repeating it
        self.reply_id: str | None = None

    @property  # Python 3.11's cached_property has a lock that a forked child can inherit held
    def _parts(self) -> frozenset[object]:
        """Worked out only where a provider reuses the ids of tool calls."""
        if self._known_parts is None:
            self._known_parts = frozenset(part for part, _ in parts_of(self._body))
        return self._known_parts

    def is_named_by(self, later: "ConversationPosition") -> bool:
        return self.reply_id is not None and later.follows == self.reply_id

    def is_extended_by(self, later: "ConversationPosition") -> bool:
        return self._parts < later._parts

    def shared_with(self, later: "ConversationPosition") -> int:
        return len(self._parts & later._parts)

    def nearness_to(self, later: "ConversationPosition") -> tuple[bool, bool, int]:
        """An agent may trim or rewrite its history, so the best match need not be a prefix."""
        return self.is_named_by(later), self.is_extended_by(later), self.shared_with(later)
