"""Whether the person for whom a store is read may see content, and whose they have read."""

from dataclasses import dataclass, field

from ledger.errors import LedgerError
from projections.custody import CUSTODY_PREFIX


class ContentWithheld(LedgerError):
    """Something needs content that the reader may not see."""


@dataclass
class ContentAccess:
    is_allowed: bool
    run_ids: set[str] = field(default_factory=set)  # of the runs whose content was given out
    searched_runs: int = 0

    def grants(self, owner: str) -> bool:
        """Whether a run's content, or its custody's, may be given out. If so, it counts as read."""
        if self.is_allowed:
            self.run_ids.add(owner.removeprefix(CUSTODY_PREFIX))
        return self.is_allowed

    def require(self, owner: str) -> None:
        if not self.grants(owner):
            raise ContentWithheld("this needs content, which your role may not read here")
