"""What a run knows of earlier requests: its own, and what it has read of other runs'."""

from datetime import timedelta

from ledger.context import LedgerContext
from ledger.log.prompt_sizes import read_sizes
from ledger.log.statements import sql_time
from ledger.providers.request_parser import RequestParser
from ledger.providers.token_estimate import Estimator, Prompt, Source
from projections.excess import REMEMBERED_EXCESSES, Excess

_EXCESS_LIFETIME = timedelta(days=1)


class RequestHistory:
    """It belongs to one run and starts empty, so no estimate depends on what else a process did."""

    def __init__(self, context: LedgerContext) -> None:
        self._context = context
        self.parser = RequestParser()
        self.estimator = Estimator()
        self.refused_keys: dict[Source, frozenset[str]] = {}  # of those that we add
        self._excesses: dict[str, list[Excess]] = {}

    def read_sizes(self, prompt: Prompt) -> None:
        """Ask the ledger what providers have reported for any start of this prompt."""
        self.estimator.add_sizes(read_sizes(self._context.store, prompt.hashes_to_look_up()))

    def earlier_excesses(self, model: str) -> list[Excess]:
        """A model's latest excesses in any run, as of this run's first call to it."""
        if model not in self._excesses:
            sql = (
                f"SELECT {', '.join(Excess._fields)} FROM model_excesses "
                "WHERE model = ? AND finished_at > ? "
                f"ORDER BY finished_at DESC, run_id DESC, call DESC LIMIT {REMEMBERED_EXCESSES}"
            )
            since = sql_time(self._context.now() - _EXCESS_LIFETIME)
            rows = self._context.store.select(sql, (model, since))
            self._excesses[model] = [Excess(*row) for row in rows]
        return self._excesses[model]
