"""Where an act came from, as every command and page words it."""

from projections.actor import Actor


def actor_words(actor: Actor | None) -> str:
    """Empty for an act from before this was recorded."""
    if actor is None:
        return ""
    role = f", database role {actor.database_role}" if actor.database_role else ""
    named = f", named by {actor.named_by}" if actor.named_by else ""
    return f"login {actor.login} on {actor.host}{role}{named}"


def beside(actor: Actor | None) -> str:
    """The same in brackets, to end a sentence."""
    return f" ({actor_words(actor)})" if actor else ""
