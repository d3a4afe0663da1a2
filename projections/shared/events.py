"""The events of the stream of definitions, and of meters."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from projections.actor import Actor
from projections.events import Event, Version
from projections.halts import Halt
from projections.requests import Substitute
from projections.shared.settings import Budget, KeptBreaker, Opening, Override
from projections.values import EMPTY, Value


class Defined(Event):
    by: str | None = None  # as they named themselves, or else the process
    actor: Actor | None = None
    note: str | None = None


class BudgetSet(Defined):
    type = "budget.set"
    budget: Budget
    openings: Mapping[str, Opening] = EMPTY  # by key
    recounted: bool = False  # the openings and new meters take the place of what it had counted


class OpeningsCorrected(Defined):
    """Calls that a budget opened with were repriced."""

    type = "budget.corrected"
    name: str
    openings: Mapping[str, Opening]  # those that change


class BudgetOverridden(Defined):
    type = "budget.overridden"
    name: str
    key: str  # a route, a tag's value, or what stands for a user
    override: Override | None = None  # None removes it


class BudgetRemoved(Defined):
    type = "budget.removed"
    name: str


class BreakerSet(Defined):
    type = "breaker.set"
    breaker: KeptBreaker


class BreakerRemoved(Defined):
    type = "breaker.removed"


class Tally(Value):
    """All that a meter has counted since it began. A window is the difference of two."""

    runs: int = 0
    steps: int = 0
    micros: int = 0
    warned: Mapping[str, Version] = EMPTY  # the latest `meter.warned` of each limit


NOTHING_COUNTED = Tally.model_construct()


class Hold(Value):
    """The money set aside for a call that has no final outcome."""

    at: AwareDatetime
    micros: int
    estimated: bool = False  # closed on the caller's behalf, so a real outcome can replace it
    substitute: Substitute | None = None  # no money: it keeps this fact for one window


class MeterSnapshot(Value):
    """What a meter's state has besides its tally, so that a reader can begin here."""

    cutoff: AwareDatetime  # holds from this time or before had left the window, and are dropped
    holds: Mapping[str, Hold] = EMPTY
    opened: Version | None = None
    closed: Version | None = None
    corrected: Version | None = None


class MeterEvent(Event):
    """An event of a budget or the breaker. `at` never goes back, and `total` includes it."""

    total: Tally = Field(default_factory=lambda: NOTHING_COUNTED)  # a default would be copied
    checkpoint: MeterSnapshot | None = None
    # The run, and the event in it, of which this is an echo.
    run_id: str | None = None
    run_version: Version | None = None


class RunCounted(MeterEvent):
    type = "meter.run"


class StepCounted(MeterEvent):
    type = "meter.step"
    recounts: bool = False  # its run was counted too long ago, and now counts again


class SpendHeld(MeterEvent):
    type = "meter.held"
    call: int
    tool: bool = False  # `call` is the number of a tool call
    micros: int


class SpendSettled(MeterEvent):
    type = "meter.settled"
    call: int
    tool: bool = False
    micros: int
    provisional: bool = False
    substitute: Substitute | None = None


class MeterWarned(MeterEvent):
    """A run was warned that this budget is near its limit, so other runs need not be."""

    type = "meter.warned"
    limit: str
    value: int | None
    warn_at: Decimal
    counted: int  # the runs or the settled money in the window


class Branch(Value):
    """The corrections of the settlements whose version first differs from another's at `bit`."""

    bit: Annotated[int, Field(ge=1, le=64)]  # the lowest is 1
    version: Version  # of the latest of them
    micros: int  # their sum


class SpendCorrected(MeterEvent):
    """It counts for as long as its call does. corrected_spend.py explains the last two fields."""

    type = "meter.corrected"
    call: int
    tool: bool = False
    change_micros: int
    settled_version: Version | None = None  # None where the call's outcome is provisional
    net_change_micros: int = 0  # of this call, with its earlier corrections
    branches: tuple[Branch, ...] = ()


class BreakerOpened(MeterEvent):
    type = "breaker.opened"
    trip: Halt | None = None  # None where an operator opened it
    by: str | None = None
    actor: Actor | None = None
    note: str | None = None
    operated_at: AwareDatetime | None = None  # the operator's own clock


class BreakerClosed(MeterEvent):
    type = "breaker.closed"
    cause: Literal["cool_down", "operator"]
    by: str | None = None
    actor: Actor | None = None
    note: str | None = None
    operated_at: AwareDatetime | None = None  # the operator's own clock


SHARED_EVENT_TYPES: dict[str, type[Event]] = {
    kind.type: kind
    for kind in (
        BudgetSet,
        OpeningsCorrected,
        BudgetOverridden,
        BudgetRemoved,
        BreakerSet,
        BreakerRemoved,
        RunCounted,
        StepCounted,
        SpendHeld,
        SpendSettled,
        SpendCorrected,
        MeterWarned,
        BreakerOpened,
        BreakerClosed,
    )
}
