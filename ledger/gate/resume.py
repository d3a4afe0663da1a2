"""Enter a run again after a person has lifted its halt."""

from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.gate import operations
from ledger.gate.draft import Draft, Refused
from ledger.gate.partial_results import PartialResults
from ledger.gate.run import Run
from ledger.gate.run_start import RunOptions
from ledger.gate.writer import RunWriter
from ledger.log.content import ContentReader
from ledger.log.json_value import to_json
from ledger.log.leases import take_lease
from ledger.log.streams import read_events
from projections import events as ev
from projections.limits import Limits


class ResumedRun(Run):
    """A reopened run whose loop is the user's own. Leaving its block ends it."""

    def __init__(self, context: LedgerContext, run_id: str) -> None:
        super().__init__(context, RunOptions("", Limits()))  # the log has its real ones
        self.id = run_id

    def _open(self) -> None:
        writer = RunWriter.load(self._context, self.id)
        store, started = self._context.store, writer.state.started
        if started.is_imported:
            raise LedgerError(f"run {self.id} was imported, so it cannot go on; start a new run")
        if started.is_driven or started.key is not None:
            raise LedgerError(f"run {self.id} goes on with {way_to_go_on(self.id, started)}")
        content = ContentReader(store, self.id)
        writer.tools.partial_results = PartialResults.from_log(
            [event for _, event in read_events(store, self.id)],
            lambda digest: to_json(content.read(digest).value),
        )
        writer.commit(self._take, undo=lambda draft, _, error: operations.end_on_exit(error)(draft))
        writer.owner = self._owner
        self._adopt(writer)

    def _take(self, draft: Draft) -> None:
        draft.require_lock()
        if draft.state.status == "halted":
            raise Refused
        if not draft.state.is_reopened:
            raise LedgerError(
                f"run {self.id} is {draft.state.status}, and only a run that was just reopened can "
                f"be resumed, by one process; see: haltledger show {self.id}"
            )
        draft.add(ev.RunResumed(at=draft.at, owner=self._owner))
        draft.rows.also(take_lease(self._context.store, self.id, self._owner))


def way_to_go_on(run_id: str, started: ev.RunStarted) -> str:
    """The code that takes a reopened run up."""
    if started.key is not None:
        return f'book.run("{started.name}", key=...)'
    return f'{"driver" if started.is_driven else "book"}.resume("{run_id}")'
