"""The transports are tested in every wire format, so they share the formats' fixtures."""

from tests.ledger.providers.conftest import _short_backoff, ask, db, dialect, is_async

__all__ = ["_short_backoff", "ask", "db", "dialect", "is_async"]
