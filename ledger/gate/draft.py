"""Events that wait to be committed, and the one place where a verdict becomes a halt."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import TypeVar

from ledger.gate.binder import Binder
from ledger.gate.shared_streams import SharedStreams
from ledger.log import read_models
from ledger.log.content_log import with_inexact
from ledger.log.content_writer import ContentWriter
from ledger.log.json_value import JsonValue
from ledger.log.leases import drop_lease
from ledger.log.request_parts import RequestParts
from ledger.log.statements import RowChanges
from projections import events as ev
from projections.alerts import AlertType, alert_group, alert_type
from projections.chain import Head, Record, encode
from projections.halts import Audience, Halt, describe
from projections.notices import notices_due
from projections.reasons import status_after
from projections.requests import ModelRequest, ProceedRequest, Request, StartRequest, ToolRequest
from projections.rules import decide, time_left
from projections.run_state import RunState
from projections.shared.echoes import echoes
from projections.shared.events import BreakerOpened
from projections.shared.state import NO_SHARED_STATE, SharedState, involved, is_paid_tool
from projections.state import apply
from projections.turns import ends_only_the_turn

E = TypeVar("E", bound=ev.Event)

_PROCEED = ProceedRequest()


class Refused(Exception):
    """Ends an operation early. What it has drafted so far is still committed."""


class NeedsLock(Exception):
    """The operation must run again, with its streams locked and read."""


class Draft:
    """Events that may be committed together, all at the same instant.

    `owner` is the writer's claim on the run. An operator, who starts no work, has none.
    """

    audience: Audience = "python"
    binder: Binder | None = None
    relies_on_binding = False  # so its commit must fail if the budgets have changed
    wraps_up = False  # its model call is the one that may follow a halt

    def __init__(
        self,
        run_id: str,
        state: RunState,
        head: Head,
        content: ContentWriter,
        at: datetime,
        owner: str | None,
        shared_streams: SharedStreams | None = None,
    ) -> None:
        self.run_id, self.state, self.head, self.content = run_id, state, head, content
        self.at, self.owner, self._shared_streams = at, owner, shared_streams
        self.records: list[Record] = []
        self.events: list[ev.Event] = []  # one for each record
        self.rows = RowChanges()
        self.caller_has_left = False  # nobody will act on the outcome that this records
        self.alerts: list[tuple[Record, AlertType, str | None]] = []
        self.trips: list[Halt] = []  # of the breaker
        # An operation can run twice, so it changes nothing in memory except through these.
        self.after_commit: list[Callable[[], object]] = []

    @property
    def is_fenced(self) -> bool:
        """Whether the run has passed to another owner. Outcomes can still be recorded."""
        return self.owner not in (None, self.state.owner)

    @property
    def echo_records(self) -> list[Record]:
        return self._shared_streams.records if self._shared_streams else []

    @property
    def ancestors_seen(self) -> dict[str, RunState]:
        return self._shared_streams.ancestors if self._shared_streams else {}

    def begin(self) -> None:
        """Draft `run.started`, which the state already holds, and its halt if it is refused."""
        started, self.at = self.state.started, self.state.started.at
        shared_state = self.shared_state(StartRequest())
        is_refused = decide(self.state, StartRequest(), self.at, shared_state)
        notices = notices_due(self.state, StartRequest(), self.at, shared_state)
        self.state.started = self._write(started)
        if is_refused:
            self.check_or_halt(StartRequest())
        for notice in notices:
            self.add(notice)

    def add(self, event: ev.Event) -> None:
        """Draft one event, and apply it to the draft's state and to the read models."""
        if isinstance(event, ev.ModelOutcome) or is_paid_tool(event):
            self._bind_if_live()  # a budget that was set during a call counts its cost
        read_models.add_event(self.rows, self.run_id, self.state, event)
        apply(self.state, self._write(event))
        if isinstance(event, ev.RunFinished | ev.TurnEnded | ev.ApprovalRequested):
            self.rows.also(drop_lease(self.run_id))

    def bind_again(self) -> None:
        """Take on the budgets in force, and their current periods, if the run lacks them."""
        if self.binder is None or self.state.started.rules < 2:
            return
        if self.state.started.outside_budgets:
            return
        self.relies_on_binding = True
        if (bound := self.binder.change(self.state.started, self.at)) is not None:
            inexact, self.rows.inexact = self.rows.inexact, {}  # these are the next event's
            self.add(bound)
            self.rows.inexact = inexact

    def shared_state(self, subject: Request | ev.Event) -> SharedState:
        """The budgets, breaker and ancestors that `subject` involves."""
        streams = involved(self.state.started, subject)
        if not streams:
            return NO_SHARED_STATE
        if self._shared_streams is None:
            raise NeedsLock
        return self._shared_streams.shared_state(streams)

    def take_streams_of(self, request: ModelRequest) -> None:
        """Meet a busy budget first, so that no work is done that `NeedsLock` would throw away."""
        self.shared_state(request)

    def time_left(self) -> timedelta | None:
        return time_left(self.state, self.at, self.shared_state(_PROCEED))

    def require_lock(self) -> None:
        """Go on only as the run's sole writer, with all of its events folded."""
        if self._shared_streams is None or not self._shared_streams.is_locked:
            raise NeedsLock

    def require_live(self) -> None:
        if self.state.ended or self.is_fenced:
            raise Refused

    def check_or_halt(self, request: Request, body: RequestParts | JsonValue | None = None) -> None:
        """Return if the rules allow `request`. Otherwise draft the halt, and end the operation."""
        self.require_live()
        if isinstance(request, ModelRequest | ToolRequest):
            self._bind_if_live()
        shared_state = self.shared_state(request)
        halt = decide(self.state, request, self.at, shared_state)
        if halt is None:
            self.add_notices(request)
            return
        if halt.reason == "approval_expired" and halt.cause != "ancestor_ended":
            number = self.state.approval_state.approvals
            self.stop(
                ev.ApprovalDecided(at=self.at, approval=number, decision="expired", expiry=halt)
            )
        else:
            kind, detail = ev.halt_event_type(halt), describe(halt, request, self.audience)
            digest = None if body is None else self.store_content(body)
            self.stop(kind(at=self.at, request=request, detail=detail, body=digest, **vars(halt)))
        raise Refused

    def add_notices(self, request: Request) -> None:
        """Draft the warnings and the observed limits that an admitted request is due."""
        for notice in notices_due(self.state, request, self.at, self.shared_state(request)):
            self.add(notice)

    def stop(self, cause: ev.Event) -> None:
        """End the run or its turn, together with the event that says why."""
        self.add(cause)
        reason = self.state.stop_reason
        is_turn = ends_only_the_turn(self.state.started, self.state.halt)
        ending = ev.TurnEnded if is_turn else ev.RunFinished
        self.add(ending(at=self.at, status=status_after(reason), reason=reason))

    def store_content(self, value: RequestParts | JsonValue) -> str:
        """Keep content beside the log, and return the digest that an event names it by."""
        if isinstance(value, JsonValue):
            return self.content.keep(value, self.rows)
        digest, remember = self.content.keep_request(value, self.rows)
        self.after_commit.append(remember)
        return digest

    def _bind_if_live(self) -> None:
        if self.owner is not None and not (self.state.ended or self.is_fenced):
            self.bind_again()

    def _write(self, event: E) -> E:
        shared_state = self.shared_state(event)
        if self._shared_streams is not None and shared_state is not NO_SHARED_STATE:
            saw = self._shared_streams.versions([*shared_state.ancestors, *shared_state.meters])
            event = event.model_copy(update={"saw": saw})
            for stream, echo in list(echoes(self.run_id, self.state, event, shared_state)):
                self._shared_streams.add(stream, echo, self.rows)
                self._note_alert(self._shared_streams.records[-1], echo)
                if isinstance(echo, BreakerOpened) and echo.trip is not None:
                    self.trips.append(echo.trip)
        event = with_inexact(event, self.rows)
        self.records.append(encode(self.run_id, self.head, event))
        self.events.append(event)
        self._note_alert(self.records[-1], event)
        self.head = self.records[-1].head
        return event

    def _note_alert(self, record: Record, event: ev.Event) -> None:
        if (kind := alert_type(event)) is not None:
            before = self.events[-2] if len(self.events) > 1 else None
            self.alerts.append((record, kind, alert_group(kind, event, before)))
