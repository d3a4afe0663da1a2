"""A request's place in its conversation, for telling conversations apart."""


class ConversationPosition:
    """It lasts as long as a tool is awaited, so it holds hashes and never the request itself."""

    def __init__(self) -> None:
        self.parts: frozenset[object] = frozenset()  # one for each message or other item
        self.follows: str | None = None  # the reply that it names, in place of repeating it
        self.reply_id: str | None = None
        self.call: int | None = None  # the model call, where the rules count batches

    def is_named_by(self, later: "ConversationPosition") -> bool:
        return self.reply_id is not None and later.follows == self.reply_id

    def is_extended_by(self, later: "ConversationPosition") -> bool:
        return self.parts < later.parts

    def shared_with(self, later: "ConversationPosition") -> int:
        return len(self.parts & later.parts)

    def nearness_to(self, later: "ConversationPosition") -> tuple[bool, bool, int]:
        """An agent may trim or rewrite its history, so the best match need not be a prefix."""
        return self.is_named_by(later), self.is_extended_by(later), self.shared_with(later)
