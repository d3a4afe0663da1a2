"""Where an operator's act came from."""

from projections.values import Value


class Actor(Value):
    """What the process could tell about whoever acted. It stands beside their name, `by`."""

    login: str  # of the account that ran the process
    host: str
    database_role: str | None = None  # SQLite has none
    named_by: str | None = None  # what established `by`; None where they named themselves
