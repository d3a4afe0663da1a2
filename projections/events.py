"""The events of a run's stream.

A stored event leaves out the fields that have their default, so every default here is part of the
format and never changes. Fields typed `Digest` name content that lives beside the log.
"""

from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, ClassVar, Literal, TypeGuard, get_args

from pydantic import AwareDatetime, Field, NonNegativeInt, field_serializer

from projections.actor import Actor
from projections.charges import Charge
from projections.full_dump import dump_in_full
from projections.halts import Halt
from projections.limits import Limits
from projections.money import Rates, Usage
from projections.reasons import Status
from projections.requests import LinePlace, ModelRequest, Request, RetryRequest, Substitute
from projections.shared.settings import Budget, KeptBreaker
from projections.values import EMPTY, MAX_TOTAL, Value

Digest = Annotated[str, "keyed with the run's secret"]
Version = Annotated[int, Field(ge=0, lt=MAX_TOTAL)]  # a place in another stream
Micros = Annotated[int, Field(ge=0, le=MAX_TOTAL)]
Effect = Literal["read_only", "local_mutation", "remote_mutation", "destructive"]
ToolOutcome = Literal["tool_result", "tool_error", "interrupted"]
REVIEW = "review"  # the signal of a tool that its framework paused before entering it
NotRun = Literal["rejected", "not_entered", "run_ended", "turn_ended", "approval"]


class Event(Value):
    """What every event has."""

    type: ClassVar[str]  # the stable name, stored as the topic
    at: AwareDatetime  # the writer's clock, in UTC
    saw: Mapping[str, Version] = EMPTY  # the other streams that it involves, as they stood
    inexact: tuple[str, ...] = ()  # keyed digests of how content was kept, where not exactly


class Source(Value):
    """Where an imported run came from."""

    format: str
    id: str
    marks_failures: bool
    goal: Digest | None = None


class RunStarted(Event):
    type = "run.started"
    name: str
    limits: Limits
    rules: int  # the version of the rules that decide this run
    owner: str  # the one writer that may start work
    tags: Mapping[str, str] = EMPTY
    user: Digest | None = None
    user_key: str | None = None  # the same for all runs of one user, until that user is erased
    has_empty_user: bool = False  # which neither digest shows
    goal: Digest | None = None  # only a driven run has one
    source: Source | None = None  # only an imported run has one
    route: str | None = None
    route_why: str | None = None
    ancestors: tuple[str, ...] = ()  # its parent first
    definitions: Version = 0  # of the budgets' and the breaker's definitions that it saw
    budgets: Mapping[str, Budget] = EMPTY  # by the stream that meters each
    breaker: KeptBreaker | None = None
    breaker_stream: str | None = None
    key: str | None = None  # a digest of its name, user and key, keyed with the run's secret
    inherited_cap: NonNegativeInt | None = None  # binds it even where it only observes
    outside_budgets: bool = False  # it began in a fallback ledger, so nothing shared ever binds it

    @property
    def is_driven(self) -> bool:
        """Whether a `Driver` runs the loop, rather than the user's own code."""
        return self.goal is not None

    @property
    def is_imported(self) -> bool:
        """Whether the run was read from another tool's log, so that no limit was enforced."""
        return self.source is not None

    @field_serializer("limits")
    def _in_full(self, limits: Limits) -> dict[str, Any]:
        return dump_in_full(limits)


class Lapse(Value):
    """A lease that had run out, in milliseconds since 1970 on the database's clock."""

    expired_ms: int
    seen_ms: int


class RunResumed(Event):
    """A new owner, after an approval or a lapsed lease. The old one can start nothing more."""

    type = "run.resumed"
    owner: str
    lapse: Lapse | None = None
    recovery: bool = False  # only to close what was left open


class BudgetsBound(Event):
    """The budgets and the breaker that bind the run from here on: a change, or a new period."""

    type = "budgets.bound"
    definitions: Version
    budgets: Mapping[str, Budget] = EMPTY
    breaker: KeptBreaker | None = None
    breaker_stream: str | None = None


class RunFinished(Event):
    """Ends the run and its open steps. Only outcomes of work in flight can follow."""

    type = "run.finished"
    status: Status
    reason: str | None = None
    error_type: str | None = None
    error: Digest | None = None
    by: str | None = None  # who cancelled it, as they named themselves
    actor: Actor | None = None
    note: Digest | None = None
    result: Digest | None = None
    abandoned: bool = False  # its process died, and another closed it


class Amendment(Event):
    """A person changes how a run may go on. `at` is their clock, and moves no run's time."""

    changes: Limits | None = None  # only the fields that it was given count
    by: str  # as they named themselves
    actor: Actor | None = None
    note: str | None = None

    @field_serializer("changes")
    def _as_given(self, changes: Limits | None) -> dict[str, Any] | None:
        return changes.model_dump(mode="json", exclude_unset=True) if changes else None


class RunAmended(Amendment):
    type = "run.amended"


class RunReopened(Amendment):
    """Lifts a halt. The run is then idle, with its spend as it was and no streaks."""

    type = "run.reopened"


class TurnEvent(Event):
    """What only a keyed run has."""


class TurnStarted(TurnEvent):
    """An idle run is entered again. Steps, streaks and active time start afresh."""

    type = "turn.started"
    turn: int
    owner: str
    is_first: bool = False  # every entry before was refused, so budgets count the run now


class TurnEnded(TurnEvent):
    """Ends a turn and its open steps, or follows a refused entry. The run is then idle."""

    type = "turn.ended"
    status: Status
    reason: str | None = None
    error_type: str | None = None
    error: Digest | None = None
    lapse: Lapse | None = None  # its process died, and another closed it

    @property
    def abandoned(self) -> bool:
        return self.lapse is not None


class KeyReleased(TurnEvent):
    """A stopped run gives up its key, which then starts a new run."""

    type = "key.released"
    by: str  # as they named themselves
    actor: Actor | None = None
    note: Digest | None = None


class StepStarted(Event):
    type = "step.started"
    step: int
    implicit: bool = False  # opened by a model request, and ended by the next one
    place: LinePlace | None = None  # of that request


class StepFinished(Event):
    type = "step.finished"
    step: int


class DecisionMade(Event):
    """The calls that a driven agent chose, kept so that any process can carry them out."""

    type = "decision.made"
    step: int
    calls: Digest
    message: Digest | None = None  # the model's own, for the next request


class DecisionInvalid(Event):
    type = "decision.invalid"
    step: int | None = None
    index: int | None = None  # the call's place in a driven decision
    detail: Digest


class ProposedCall(Event):
    step: int
    index: int
    name: str
    arguments: Digest  # as validated, with defaults filled in
    effect: Effect
    reason: Digest | None = None


class PolicyDecided(ProposedCall):
    type = "policy.decided"
    decision: Literal["allow", "deny", "require_approval", "abort"]
    fingerprint: Digest | None = None  # of a denial, which is an observation
    ignored: tuple[str, ...] = ()


class ApprovalRequested(ProposedCall):
    """Asks a person to approve a tool call. The run pauses, and has no owner."""

    type = "approval.requested"
    approval: int
    repeats: int | None = None  # the tool call that may already have done this
    parameters: Digest | None = None  # their JSON Schema, which an edit must fit
    # The rest is for a keyed run.
    always: bool = False  # from now on, no call of this tool starts without a grant
    asked_as: str | None = None  # the model's id for the call


class ApprovalDecided(Event):
    type = "approval.decided"
    approval: int
    decision: Literal["approved", "skipped", "rejected", "expired"]
    by: str | None = None  # as they named themselves
    actor: Actor | None = None
    note: Digest | None = None
    expiry: Halt | None = None
    arguments: Digest | None = None  # approved in place of those that were asked for
    goes_on: bool = False  # a rejection that does not cancel the run


class ModelDispatched(Event):
    type = "model.dispatched"
    call: int
    step: int
    attempt: int = 1
    request: ModelRequest
    max_output_tokens: int | None = None  # the cap that it is sent with
    hold: Charge
    body: Digest
    place: LinePlace | None = None  # None where its conversation is not read
    provider: str | None = None  # who bills it, by the catalogue's id


class ModelOutcome(Event):
    call: int
    charge: Charge
    request_id: str | None = None  # the provider's
    error_type: str | None = None
    error: Digest | None = None


class ModelCompleted(ModelOutcome):
    type = "model.completed"
    usage: Usage | None = None
    extras: Mapping[str, NonNegativeInt] = EMPTY
    rates: Rates | None = None  # only where they differ from the request's
    overrun_tokens: int = 0
    overrun_micros: int = 0
    served_model: str | None = None
    reply: Digest
    # The rest is for rules version 2.
    stated_micros: NonNegativeInt | None = None  # the provider's own figure, which is the charge
    listed_micros: NonNegativeInt | None = None  # beside that, what the usage costs at the rates
    own_price: bool = False  # the user priced the served model, so `stated_micros` is not charged
    served_unpriced: bool = False  # another model served it, so the request's rates do not apply
    partial_usage: Usage | None = None  # in place of `usage`: see `charge_partial`
    failed_before_output: bool = False
    empty: bool = False  # it holds no text and no tool call
    pending_id: str | None = None  # of a reply still being written: one later outcome replaces this

    @property
    def provisional(self) -> bool:
        return self.pending_id is not None


class ModelFailed(ModelOutcome):
    type = "model.failed"
    outcome: Literal["refused", "ambiguous"]
    status: int | None = None
    provisional: bool = False  # closed on the caller's behalf: one later outcome replaces it


class Correction(Event):
    """A settled call gets another price. `at` is the operator's clock, and moves no run's time."""

    call: int  # in an imported run, the step
    tool: bool = False  # `call` is the number of a tool call, and `model` is "tool:NAME"
    model: str
    price: Rates
    was_micros: NonNegativeInt | None  # None where it had no price
    cost_micros: NonNegativeInt
    by: str  # as they named themselves
    actor: Actor | None = None
    note: str | None = None

    @property
    def change_micros(self) -> int:
        return self.cost_micros - (self.was_micros or 0)


class CallRepriced(Correction):
    type = "call.repriced"
    estimated: bool = False  # no provider reported the tokens that it prices
    outcome_saw: Mapping[str, Version] = EMPTY  # which places the call in each meter


class RetryScheduled(Event):
    type = "retry.scheduled"
    request: RetryRequest
    wait_ms: int


class ToolStarted(Event):
    type = "tool.started"
    call: int
    step: int | None = None
    name: str
    arguments: Digest
    observed: bool = False  # read from a model's reply, not run through the gate
    asked_by: int | None = None  # the model call of that reply, whose tools are one batch
    asked_as: str | None = None  # in a keyed run, the reply's id for it, which its result names
    arguments_fingerprint: Digest | None = None  # without ignored keys; it names no content
    price_micros: Micros = 0  # held until its outcome
    taken_for_answer: bool = False  # so it is recorded only now, when its result shows that it ran
    # The rest is the driver's.
    index: int | None = None
    effect: Effect | None = None
    approval: int | None = None
    timeout_ms: int | None = None


class ToolEntered(Event):
    """A tool that a reply asked for reached the gate, and is about to run."""

    type = "tool.entered"
    call: int
    arguments: Digest | None = None  # as the function got them
    approval: int | None = None


class ToolPaused(Event):
    """A tool handed control back to its framework. The same call may be entered again."""

    type = "tool.paused"
    call: int
    signal: str  # the exception's class, or `REVIEW`
    detail: Digest  # what the exception carried
    deferred: bool = False  # its work goes on elsewhere, where otherwise it waits for a person


class ToolCharge(Value):
    """What a tool call costs, and how sure that is."""

    basis: Literal["held", "reported", "estimated", "refused"]
    cost_micros: Micros
    overrun_micros: Micros = 0
    provisional: bool = False  # a later outcome replaces it


class ToolFinished(Event):
    type = "tool.finished"
    call: int
    outcome: ToolOutcome
    result: Digest
    fingerprint: Digest  # equal for identical observations; it names no content
    ignored: tuple[str, ...] = ()  # the names of what the fingerprint leaves out
    error_type: str | None = None
    overdue: bool = False  # closed on the tool's behalf, so it may still return
    late: bool = False  # it returned, but after its timeout
    not_run: NotRun | None = None  # how it is known that the tool did not run
    unconfirmed: bool = False  # it has a result, but its decorated function was not entered
    stated_micros: Micros | None = None  # the real cost, as its caller gave it
    charge: ToolCharge | None = None


class ToolReturned(Event):
    """What an overdue tool gave in the end. The observation that was made without it stands."""

    type = "tool.returned"
    call: int
    outcome: ToolOutcome
    result: Digest
    error_type: str | None = None
    stated_micros: Micros | None = None
    charge: ToolCharge | None = None


class ToolSettled(Event):
    """Ends the hold of a paid tool that has no outcome: it was left open, or it never ran."""

    type = "tool.settled"
    call: int
    never_ran: bool = False
    charge: ToolCharge | None = None


ToolSettlement = ToolFinished | ToolReturned | ToolSettled


class ChildEvent(Event):
    """The echo of a descendant's event, in the stream of each of its ancestors."""

    run_id: str
    run_version: Version


class ChildStarted(ChildEvent):
    """A descendant began, or was resumed."""

    type = "child.started"
    parent: str


class ChildStopped(ChildEvent):
    """A descendant ended, or waits for a person."""

    type = "child.stopped"
    refusal: Halt | None = None  # by a limit that binds this ancestor too
    paused_tools: tuple[str, ...] = ()  # they count again only where they are resumed


class ChildToolStarted(ChildEvent):
    type = "child.tool"
    name: str
    call: int = 0  # only of a paid tool
    price_micros: Micros = 0


class ChildDispatched(ChildEvent):
    type = "child.dispatched"
    call: int
    hold: Charge


class ChildSettled(ChildEvent):
    type = "child.settled"
    call: int
    tool: bool = False  # `call` is the number of a tool call
    charge: Charge
    provisional: bool = False
    substitute: Substitute | None = None


class ChildRepriced(ChildEvent, Correction):
    type = "child.repriced"


class ChildWarned(ChildEvent):
    """A descendant came near a limit of this run, which therefore warns no more."""

    type = "child.warned"
    limit: str | None
    value: int | None


class ImportedTool(Value):
    name: str
    arguments: Digest
    result: Digest | None = None
    fingerprint: Digest | None = None
    arguments_fingerprint: Digest | None = None  # as in `ToolStarted`
    ignored: tuple[str, ...] = ()
    failed: bool | None = None
    started_at: AwareDatetime | None = None
    finished_at: AwareDatetime | None = None


class StepImported(Event):
    """One model call and its tools, with the source's own times. It corrects any earlier one."""

    type = "import.step"
    step: int
    model: str | None = None
    request_id: str | None = None  # the provider's id for the reply
    counted_in: str | None = None  # the run that had this reply first, and bears its usage
    reply: Digest | None = None
    input_tokens: NonNegativeInt | None = None
    cached_input_tokens: NonNegativeInt | None = None
    cache_write_tokens: NonNegativeInt | None = None
    long_cache_write_tokens: NonNegativeInt | None = None
    output_tokens: NonNegativeInt | None = None
    rates: Rates | None = None  # None where the cost is the source's own, or unknown
    cost_micros: NonNegativeInt | None = None
    started_at: AwareDatetime | None = None
    finished_at: AwareDatetime | None = None
    tools: tuple[ImportedTool, ...] = ()
    new_user_message: bool = False  # since the step before
    empty: bool = False  # its reply holds no text and no tool call
    web_searches: NonNegativeInt = 0  # by the provider, each with a fee
    embedding_micros: NonNegativeInt = 0  # the part of its cost that no price of its model changes

    @property
    def states_its_cost(self) -> bool:
        return self.rates is None and self.cost_micros is not None


class EndImported(Event):
    type = "import.end"
    stop_reason: str | None = None  # in the source's own words
    succeeded: bool | None = None
    warnings: tuple[str, ...] = ()  # why the figures may differ from what really happened


class HaltEvent(Event, Halt):
    """A request was refused, which halts the run."""

    request: Request  # the one that was refused
    detail: str  # prose for people; the audit checks the numbers
    body: Digest | None = None  # the refused model request, or the refused tool's arguments

    @field_serializer("request")
    def _in_full(self, request: Request) -> dict[str, Any]:
        return dump_in_full(request)

    @property
    def halt(self) -> Halt:
        return Halt(**{name: getattr(self, name) for name in Halt.model_fields})


class LimitExceeded(HaltEvent):
    type = "limit.exceeded"


class LoopDetected(HaltEvent):
    type = "loop.detected"


class LimitNotice(Event, Halt):
    """A limit's numbers at a request that was admitted. It stops nothing."""

    request: Request

    @field_serializer("request")
    def _in_full(self, request: Request) -> dict[str, Any]:
        return dump_in_full(request)

    @property
    def halt(self) -> Halt:
        return Halt(**{name: getattr(self, name) for name in Halt.model_fields})

    @property
    def level(self) -> int:
        return self.settled + self.held + (self.requested or 0)

    @property
    def key(self) -> "NoticeKey":
        """A run has one notice for each key. A limit with a new value is a new limit."""
        return self.type, self.limit, self.value, self.scope


class LimitObserved(LimitNotice):
    """The first request that a limit would have refused, were it enforced."""

    type = "limit.observed"


class LimitApproached(LimitNotice):
    type = "limit.approached"
    warn_at: Decimal
    stream: str | None = None  # of the budget or the ancestor whose limit it is


NoticeKey = tuple[str, str | None, int | None, str]


def warning_key(limit: str | None, value: int | None) -> NoticeKey:
    """The key of a warning about a limit of the whole run."""
    return LimitApproached.type, limit, value, "run"


def halt_event_type(halt: Halt) -> type[HaltEvent]:
    return LoopDetected if halt.reason == "loop_detected" else LimitExceeded


# A closed set: a row can never make us import or skip anything. Code that must know every type
# matches on this union and ends in `assert_never`, so mypy names each place that lacks a new one.
RunEvent = (
    RunStarted
    | RunResumed
    | BudgetsBound
    | RunFinished
    | TurnStarted
    | TurnEnded
    | KeyReleased
    | RunAmended
    | RunReopened
    | StepStarted
    | StepFinished
    | DecisionMade
    | DecisionInvalid
    | PolicyDecided
    | ApprovalRequested
    | ApprovalDecided
    | ModelDispatched
    | ModelCompleted
    | ModelFailed
    | CallRepriced
    | RetryScheduled
    | ToolStarted
    | ToolEntered
    | ToolPaused
    | ToolFinished
    | ToolReturned
    | ToolSettled
    | ChildStarted
    | ChildStopped
    | ChildToolStarted
    | ChildDispatched
    | ChildSettled
    | ChildRepriced
    | ChildWarned
    | StepImported
    | EndImported
    | LimitExceeded
    | LoopDetected
    | LimitObserved
    | LimitApproached
)
EVENT_TYPES: dict[str, type[Event]] = {kind.type: kind for kind in get_args(RunEvent)}


def types_of(*kinds: type[Event]) -> frozenset[str]:
    """The `type` of each run event that is one of `kinds`.

    For code that most events pass by: one look in this set costs less than one `case` that fails.
    """
    return frozenset(name for name, kind in EVENT_TYPES.items() if issubclass(kind, kinds))


def is_run_event(event: Event) -> TypeGuard[RunEvent]:
    """False for the events of other streams, such as a meter's."""
    return event.type in EVENT_TYPES
