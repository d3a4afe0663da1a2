"""Learn what an audit needs by watching it, so that no rule about that is written twice."""

from ledger.log.past_streams import PastStreams
from ledger.log.store import Store
from projections.events import Event
from projections.run_state import RunState
from projections.shared.definitions import DEFINITIONS_STREAM, Definitions
from projections.shared.meter import Meter


class ReachReader(PastStreams):
    """Notes in `reach` how far each stream is read."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.reach: dict[str, int] = {}

    def note(self, stream: str, version: int) -> int:
        if version > self.reach.get(stream, 0):
            self.reach[stream] = version
        return version

    def event(self, stream: str, version: int) -> Event:
        return super().event(stream, self.note(stream, version))

    def meter(self, stream: str, version: int) -> Meter:
        return super().meter(stream, self.note(stream, version))

    def run(self, run_id: str, version: int) -> RunState:
        return super().run(run_id, self.note(run_id, version))

    def definitions(self, version: int) -> Definitions:
        return super().definitions(self.note(DEFINITIONS_STREAM, version))
