"""Work that is too long for one request."""

from collections.abc import Callable

from ledger.context import LedgerContext


class Jobs:
    def __init__(self, open_context: Callable[[], LedgerContext]) -> None:
        self._open_context = open_context

    def close(self) -> None:
        pass
