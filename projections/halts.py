"""A halt: the numbers behind a refusal, and the sentence that says them."""

import shlex
from datetime import UTC, timedelta
from typing import Any, Literal

from pydantic import AwareDatetime

from projections.durations import format_duration
from projections.money import format_dollars
from projections.requests import ModelRequest, Request
from projections.values import Value

Unit = Literal[
    "steps",
    "failures",
    "repeats",
    "ms",
    "calls",
    "tokens",
    "micros",
    "retries",
    "wait_ms",
    "runs",
    "millisteps",
]
Cause = Literal[
    "uncapped",
    "unpriced",
    "opaque",
    "impossible_usage",
    "ancestor_ended",
    "empty_replies",
    "blocked",
    "no_key",
]
# Who reads the advice in a halt: somebody writing Python, or somebody running `haltledger exec`.
Audience = Literal["python", "exec"]


class Halt(Value):
    """Why a request was refused. The audit derives every field again."""

    reason: str
    limit: str | None  # the name of the setting, such as "max_cost"
    scope: str  # "run", "tool:NAME", "budget:NAME", "breaker", or "ancestor:RUN"
    unit: Unit | None
    value: int | None  # the limit, in `unit`
    settled: int
    held: int
    requested: int | None  # None when the request's worst case cannot be known
    cause: Cause | None = None  # set when the refusal is not the limit's plain arithmetic
    period: int | None = None  # of a loop: how many observations repeat
    events: tuple[int, ...] = ()  # versions of the events behind a streak or a bad report
    via: str | None = None  # the sub-run that was refused, and whose halt then ended this run
    per: str | None = None  # what a budget is kept apart by
    window_ms: int | None = None
    room_at: AwareDatetime | None = None  # when the request would fit, if nothing more were added
    calendar: str | None = None  # a budget's period, such as "month (UTC)"
    overridden: bool = False  # `value` is this key's own, and not its budget's

    @property
    def waits_for_calls_in_flight(self) -> bool:
        """Whether a budget would have had room, but for what other calls hold."""
        if not self.scope.startswith("budget:") or self.requested is None:
            return False
        return self.held > 0 and self.settled + self.requested <= (self.value or 0)

    @staticmethod
    def without_numbers(
        reason: str, scope: str, cause: Cause | None = None, events: tuple[int, ...] = ()
    ) -> "Halt":
        blanks: dict[str, Any] = dict.fromkeys(("limit", "unit", "value", "requested"))
        return Halt(
            reason=reason, scope=scope, settled=0, held=0, cause=cause, events=events, **blanks
        )


def format_amount(amount: int, unit: Unit | None) -> str:
    if unit == "micros":
        return format_dollars(amount)
    if unit == "millisteps":
        return f"{amount // 1_000:,}.{amount % 1_000:03}".rstrip("0").rstrip(".")
    return format_duration(amount) if unit in ("ms", "wait_ms") else f"{amount:,}"


def describe(halt: Halt, request: Request, audience: Audience = "python") -> str:
    """Say what happened, with the arithmetic, and with the fix where there is one."""
    if halt.via is not None:
        own = halt.model_copy(update={"via": None})
        numbers = f"see: haltledger why {halt.via}" if halt.cause else describe(own, request)
        return f"its sub-run {halt.via} was refused; {numbers}"
    events = ", ".join(map(str, halt.events))
    if halt.cause == "impossible_usage":
        fix = {
            "python": "check that no count is negative, and that input includes cached_input "
            "and cache_write",
            "exec": "check what the server or gateway puts in its replies' usage",
        }
        return (
            f"the provider reported impossible usage in event {events}, so the call was "
            f"charged its projection; {fix[audience]}"
        )
    if halt.cause == "ancestor_ended":
        return f"its {halt.scope.replace(':', ' ')} was stopped, for this same reason"
    if halt.reason == "breaker_open":
        return f"{describe_trip(halt)}; {_room(halt, 'to close it: haltledger breaker close')}"
    if halt.cause in ("blocked", "no_key"):
        return _describe_shut_out(halt)
    settled, held, requested, value = (
        format_amount(amount or 0, halt.unit)
        for amount in (halt.settled, halt.held, halt.requested, halt.value)
    )
    owner = "" if halt.scope == "run" else f" for {halt.scope.replace(':', ' ', 1)}"
    limit = f"{halt.limit} is {value}{owner}"
    if halt.value == 0 and halt.reason.startswith("limit_") and halt.window_ms is None:
        return f'{halt.limit} is "nothing"{owner}, which leaves no room for the request'
    if halt.window_ms is not None:
        stretch = f"this {halt.calendar}" if halt.calendar else format_duration(halt.window_ms)
        limit += f"{f', per {halt.per},' if halt.per else ''} in {stretch}"
        limit += ", by an override" if halt.overridden else ""
        limit += "" if halt.cause else f"; {_room(halt, 'the request alone is over that limit')}"
    if isinstance(request, ModelRequest) and halt.cause is not None:
        return f"{limit}, and {_unknowable(halt.cause, request, audience)}"
    match halt.unit:
        case "micros" | "tokens":
            total = format_amount(halt.settled + halt.held + (halt.requested or 0), halt.unit)
            return f"{settled} settled + {held} held + {requested} requested = {total}, and {limit}"
        case "repeats" if halt.cause == "empty_replies":
            return f"{settled} empty replies came in a row (events {events}); {limit}"
        case "repeats" if halt.period == 1 and len(halt.events) > halt.settled:
            return (
                f"the same batch of calls came {settled} times in a row (events {events}); {limit}"
            )
        case "failures" if len(halt.events) > halt.settled:
            return f"{settled} batches of calls failed in a row (events {events}); {limit}"
        case "repeats" if halt.period == 1:
            return f"the same observation came {settled} times in a row (events {events}); {limit}"
        case "repeats":
            return (
                f"a cycle with period {halt.period} came {settled} times in a row "
                f"(events {events}); {limit}"
            )
        case "failures":
            return f"{settled} failures came in a row (events {events}); {limit}"
        case "retries":
            return f"the model call failed after {settled} retries, and {limit}"
        case "wait_ms" if halt.reason == "approval_expired":
            since = "grant" if halt.limit == "grant_ttl" else "request"
            return f"{settled} had passed since the {since}, and {limit}"
        case "wait_ms":
            return f"the provider asked for a wait of {requested}, and {limit}"
        case "ms" if halt.limit == "deadline":
            return f"a retry needs a wait of {requested}, and the deadline is {value} away"
        case "ms" if halt.requested:
            return f"{settled} had passed, a retry needs a wait of {requested}, and {limit}"
        case "ms":
            return f"{settled} had passed, and {limit}"
        case _:
            return f"{settled} started + {requested} requested, and {limit}"


def describe_trip(halt: Halt) -> str:
    if halt.limit is None:
        return "an operator opened the breaker"
    level, value = (format_amount(n or 0, halt.unit) for n in (halt.settled, halt.value))
    return (
        f"the breaker opened at {level} {'an hour' if halt.unit == 'micros' else 'steps a run'} "
        f"over {format_duration(halt.window_ms or 0)}, and {halt.limit} is {value}"
    )


def _describe_shut_out(halt: Halt) -> str:
    name, whose = halt.scope.removeprefix("budget:"), (halt.per or "").replace(":", " ", 1)
    if halt.cause == "no_key":
        return f"budget {name} requires every run to have a {whose}; give one when the run starts"
    fix = f"to lift that: haltledger budget remove-override {name} KEY"
    end = _room(halt, fix).replace("there is room again", "that ends")
    return f"an override of budget {name} blocks this {whose}; {end}"


def _room(halt: Halt, if_never: str) -> str:
    if halt.room_at is None and halt.waits_for_calls_in_flight:
        return "calls in flight hold the rest, so try again when they have ended"
    if halt.room_at is None:
        return if_never
    # Rounded up, so that whoever waits until then finds it true.
    second = (halt.room_at + timedelta(microseconds=999_999)).astimezone(UTC)
    return f"there is room again at {second:%Y-%m-%d %H:%M:%S} UTC"


def _unknowable(cause: Cause, request: ModelRequest, audience: Audience) -> str:
    model = request.unpriced_substitute or request.model
    if cause == "unpriced":
        problem = f"no price is known for model {model!r}; give one, in dollars per million tokens:"
        if model != request.model:
            problem = f"{request.model!r} was served by another model: {problem}"
        newer = ", or fetch newer prices: haltledger prices --update"
        python = f'Ledger(prices={{{model!r}: Price(input="2.50", output="10")}}){newer}'
        flags = f"--price {shlex.quote(f'{model}=2.50,10')} (input, then output){newer}"
    elif cause == "opaque":
        problem = "the usage of this endpoint cannot be capped or counted;"
        python = (
            "send the request in a run without max_cost and max_total_tokens, "
            "or account for it with run.model_call"
        )
        flags = f"the request for {model!r} needs --max-cost off and --max-total-tokens off"
    else:
        problem = "the request has no output cap, so its worst case is unknown;"
        python = "set one, for example Limits(max_output_tokens_per_call=1024)"
        flags = "add --max-output-tokens-per-call 2048, or --preset coding for a coding agent"
    return f"{problem} {python if audience == 'python' else flags}"
