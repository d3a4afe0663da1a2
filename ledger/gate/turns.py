"""Enter a keyed run for one turn: find it or start it, and take over from a dead process."""

from functools import partial

from ledger.context import LedgerContext
from ledger.errors import LedgerError, RunBusy
from ledger.gate import operations
from ledger.gate.draft import Draft, Refused
from ledger.gate.ownership import end_lost_turn
from ledger.gate.partial_results import PartialResults
from ledger.gate.run_start import RunOptions, begin_run
from ledger.gate.writer import RunWriter
from ledger.log import run_keys
from ledger.log.content import ContentReader
from ledger.log.deadline import within
from ledger.log.ids import new_run_id
from ledger.log.json_value import to_json
from ledger.log.leases import take_lease
from ledger.log.store import VersionTaken
from ledger.log.streams import read_events
from projections import events as ev
from projections.requests import StartRequest, TurnRequest

_MOST_RACES = 5


def enter_turn(context: LedgerContext, owner: str, options: RunOptions) -> RunWriter:
    """The writer of a new turn. A refused entry is recorded too, and raises `Halted`."""
    identity, races = options.key_identity, 0
    with within(context.store.timeout_seconds):
        while True:
            found = run_keys.find(context.store, identity)
            if found is None:
                try:
                    return begin_run(context, new_run_id(), owner, options)
                except VersionTaken:  # another process has just started it
                    if (races := races + 1) == _MOST_RACES:
                        raise
                    continue
            context.backlog.write_outcomes_of(found.run_id)
            writer = RunWriter.load(context, found.run_id, found.snapshot)
            if not writer.has_key(identity):
                if run_keys.find(context.store, identity) != found:
                    continue  # it was erased meanwhile
                raise LedgerError(
                    f"this key leads to run {found.run_id}, which was not started with it, so the "
                    f"table run_keys was altered; free the key: haltledger finish {found.run_id}"
                )
            if _begin_turn(writer, owner):
                return writer
            context.store.execute([run_keys.release(found.run_id)])


def require_no_turn(writer: RunWriter) -> None:
    """End the turn of a dead process, or raise `RunBusy` for that of a live one."""
    if writer.state.status == "running":
        writer.context.generator_runs.collect_for(writer.state.owner)
        writer.context.backlog.write_outcomes_of(writer.run_id)
        writer.catch_up()
        writer.commit(partial(_end_if_lost, writer))


def busy(run_id: str) -> RunBusy:
    return RunBusy(f"run {run_id} is in the middle of a turn; try again when that has ended")


def _end_if_lost(writer: RunWriter, draft: Draft) -> None:
    if draft.state.status == "running" and not end_lost_turn(draft, writer.context.store):
        raise busy(draft.run_id)


def _begin_turn(writer: RunWriter, owner: str) -> bool:
    """False if the run has been finished, so that its key is free."""

    def operation(draft: Draft) -> bool:
        state = draft.state
        if state.is_key_free:
            return False
        if state.ended:
            raise Refused
        if not state.is_idle:
            raise busy(draft.run_id)
        draft.owner, is_first = None, not state.was_admitted
        draft.bind_again()
        draft.check_or_halt(StartRequest() if is_first else TurnRequest())
        if state.approval_state.is_undecided:
            raise Refused
        writer.tools.carry_over(state, writer.context.store, draft.run_id)
        number = state.turn.number + 1
        draft.add(ev.TurnStarted(at=draft.at, turn=number, owner=owner, is_first=is_first))
        draft.rows.also(take_lease(writer.context.store, draft.run_id, owner))
        return True

    def undo(draft: Draft, began: bool, error: BaseException) -> None:
        if began:
            operations.end_on_exit(error)(draft)

    require_no_turn(writer)
    if writer.state.ended and not writer.state.is_key_free:
        writer.tools.partial_results = _results_of_halted_turn(writer)
    writer.owner = owner
    return writer.commit(operation, undo=undo)


def _results_of_halted_turn(writer: RunWriter) -> PartialResults:
    """What the first `Halted` had in `partial`: nothing, if the halt came between turns."""
    store = writer.context.store
    events = [event for _, event in read_events(store, writer.run_id)]
    ends = (n for n, event in enumerate(events, start=1) if isinstance(event, ev.TurnEnded))
    content = ContentReader(store, writer.run_id)
    return PartialResults.from_log(
        events, lambda digest: to_json(content.read(digest).value), after=max(ends, default=0)
    )
