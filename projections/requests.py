"""What a run can ask the gate for.

A request holds every input of its verdict that is not already in the log. The event that admits or
refuses it keeps those inputs, so the audit can ask again.
"""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from projections.money import Rates
from projections.values import EMPTY, Value


class StartRequest(Value):
    """Begin the run. Only a limit that it shares with others can refuse it."""

    kind: Literal["start"] = "start"


class TurnRequest(Value):
    """Enter a keyed run again. Only the breaker can refuse it: budgets have counted the run."""

    kind: Literal["turn"] = "turn"


class LinePlace(Value):
    """Where a model request stands in its line of conversation."""

    follows: NonNegativeInt = 0  # the model call before it; 0 begins a line
    new_user_message: bool = False  # since that call's answer
    splits_line: bool = False  # that call has turned out to be the first of its line


class StepRequest(Value):
    kind: Literal["step"] = "step"
    place: LinePlace | None = None  # of the model request that opens it


class Substitute(Value):
    """A model was served by one with no price, or else it cost money though its rates are 0."""

    requested: str
    unpriced: str | None = None


class Margin(Value):
    """What a hold adds because earlier calls to the model went beyond their requests."""

    added_input_tokens: NonNegativeInt = 0
    least_output_tokens: NonNegativeInt = 0  # held even under a lower cap
    cost_percent: NonNegativeInt = 100
    nanos_per_token: NonNegativeInt = 0  # for a model that is listed as free


class ModelRequest(Value):
    """One attempt at a model call."""

    kind: Literal["model"] = "model"
    model: str
    input_tokens: NonNegativeInt
    input_method: str  # how `input_tokens` was estimated
    output_cap: NonNegativeInt | None = None  # per choice, as the caller asked for it
    least_output_cap: NonNegativeInt = 0  # the endpoint refuses a lower one
    choices: NonNegativeInt = 1
    rates: Rates | None = None  # the dearest that can apply; None is an unknown price
    extras: Mapping[str, NonNegativeInt] = EMPTY  # units of `rates.extras` to hold
    unbounded: bool = False  # server-side tools can add input that no estimate covers
    opaque: bool = False  # an endpoint whose usage we can neither cap nor read
    was_substituted: bool = False  # an earlier reply showed that `rates` may not apply
    unpriced_substitute: str | None = None  # the model that served that reply, if it has no price
    margin: Margin | None = None
    omitted_keys: tuple[str, ...] = ()  # we would have added these, but the server refuses them
    resends: int | None = None  # the call that failed for one of those keys
    imposed_cap: NonNegativeInt | None = None  # by an ancestor of an observing run, or a wrap-up
    wrap_up: bool = False  # the one call that may follow a halt


class ToolRequest(Value):
    """Start these tools, all or none. A model's reply can ask for several at once."""

    kind: Literal["tool"] = "tool"
    names: tuple[str, ...]
    prices_micros: Mapping[str, NonNegativeInt] = EMPTY  # by name, of those that are not free

    @property
    def cost_micros(self) -> int:
        prices = self.prices_micros
        return sum(prices.get(name, 0) for name in self.names) if prices else 0


class RetryRequest(Value):
    """Wait, and then try a failed model call again."""

    kind: Literal["retry"] = "retry"
    call: int  # the attempt that failed
    retries: NonNegativeInt  # made so far
    max_retries: NonNegativeInt | None = None  # None where an SDK counts its own
    retry_after_ms: NonNegativeInt | None = None  # what the provider asked for
    max_retry_after_ms: NonNegativeInt
    backoff_ms: NonNegativeInt
    deadline_ms: NonNegativeInt | None = None  # what is left of the caller's own deadline

    @property
    def wait_ms(self) -> int:
        return max(self.retry_after_ms or 0, self.backoff_ms)


class ProceedRequest(Value):
    """Go on with work that is already counted. Only time can refuse it."""

    kind: Literal["proceed"] = "proceed"


class UsageCheck(Value):
    """Hand a reply to the agent. Only impossible usage can refuse it."""

    kind: Literal["usage"] = "usage"


class ApprovalCheck(Value):
    """Approve a request, or resume a run. Only an approval that has expired can refuse it."""

    kind: Literal["approval"] = "approval"


class ExitRequest(Value):
    """End the run as completed, or as failed when an exception left its block."""

    kind: Literal["exit"] = "exit"
    failed: bool
    halted_run: str | None = None  # the other run, if the exception was its halt


Request = Annotated[
    StartRequest
    | TurnRequest
    | StepRequest
    | ModelRequest
    | ToolRequest
    | RetryRequest
    | ProceedRequest
    | UsageCheck
    | ApprovalCheck
    | ExitRequest,
    Field(discriminator="kind"),
]
