"""What every reader yields. What a source does not record is None, never zero."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from ledger.errors import LedgerError
from ledger.log.json_value import JsonValue
from ledger.prices import BilledUsage, Variant

UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

# What a step and its event both hold, under the same names.
USAGE_FIELDS = (
    "input_tokens",
    "cached_input_tokens",
    "cache_write_tokens",
    "long_cache_write_tokens",
    "output_tokens",
    "web_searches",
    "cost_micros",
)


class BadFile(LedgerError):
    """A file that cannot be imported. The message has the cause and the fix, but not the path."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


class WrongValue(BadFile):
    """A well-formed record with a value that its format does not allow."""

    def __init__(self, place: str, problem: str, line: int | None) -> None:
        super().__init__(f"{place} {problem}; mend it, or export again", line)
        self.place = place


class NotALog(BadFile):
    """A file that is empty, or well-formed and in none of the formats."""


@dataclass(slots=True)
class SourceTool:
    """One tool call, as its source tells it."""

    name: str
    arguments: JsonValue
    result: JsonValue | None = None  # None while unanswered, or where a trace leaves content out
    failed: bool | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None


@dataclass(slots=True)
class SourceStep:
    """One model call, and the tools that it asked for."""

    model: str | None = None
    reply: JsonValue | None = None
    input_tokens: int | None = None  # with the cache's reads and writes
    cached_input_tokens: int | None = None
    cache_write_tokens: int | None = None
    output_tokens: int | None = None
    long_cache_write_tokens: int | None = None  # the part of the writes that lasts an hour
    web_searches: int = 0  # by the provider, each with a fee
    variant: Variant = ()  # a speed or service tier, which has its own price
    shares: tuple[BilledUsage, ...] = ()  # the usage by model, where several served the call
    cost_micros: int | None = None  # as the source itself states it
    stated_micros: int | None = None  # as the provider states it, in its usage
    call_id: str | None = None  # the provider's id for the reply, where no other call can have it
    other_ids: tuple[str, ...] = ()  # of the spans that record this call
    is_total: bool = False  # of calls that the source does not list
    summed_calls: int = 1  # how many calls its usage is the sum of, where that is known
    started_at: datetime | None = None
    finished_at: datetime | None = None
    tools: list[SourceTool] = field(default_factory=list)
    embeddings: list["SourceStep"] = field(default_factory=list)  # whose cost it bears
    new_user_message: bool = False  # since an answer with no tool call

    @property
    def cache_tokens(self) -> int:
        """The cache's reads and writes, as far as they are known."""
        return (self.cached_input_tokens or 0) + (self.cache_write_tokens or 0)


@dataclass
class SourceRun:
    """One run, as its source tells it."""

    format: str
    source_id: str  # what the source calls it
    # The same when the file has grown, moved or been saved again. Where it is not unique, as in a
    # format without ids, runs that share it are told apart by their steps.
    identity: str
    name: str
    marks_failures: bool
    goal: JsonValue | None = None  # the first thing that the user said
    steps: list[SourceStep] = field(default_factory=list)
    stop_reason: str | None = None
    succeeded: bool | None = None
    user_spoke: bool = False  # since the latest step
    warnings: list[str] = field(default_factory=list)
    # No other run has its source id, and any of its steps may be missing.
    may_be_a_part: bool = False
    not_calls: frozenset[str] = frozenset()  # ids that another part may have been taken to bill
    meets_totals: bool = False  # its file's own, so it is no older copy
    chat_identity: str | None = None  # if an earlier version read its file as `openai-chat`
    is_excerpt: bool = False  # from another run's file, so it corrects nothing
    excerpts: list["SourceRun"] = field(default_factory=list)  # of its sub-agents
    sub_agent_id: str | None = None  # its own
    sub_agent_ids: set[str] = field(default_factory=set)  # of those that it started

    def warn(self, problem: str) -> None:
        """Say why its figures may be wrong. Quote no content: erasing a run leaves its warnings."""
        if problem not in self.warnings:
            self.warnings.append(problem)

    def add_step(self, step: SourceStep) -> None:
        if self.steps and self.user_spoke:
            step.new_user_message = all(tool.result is None for tool in self.steps[-1].tools)
        self.steps.append(step)
        self.user_spoke = False
