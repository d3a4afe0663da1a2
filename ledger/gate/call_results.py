"""What came of a model call or a tool call, as its caller reports it to the gate."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from ledger.errors import Halted
from ledger.log.json_value import JsonValue, error_text, to_json
from projections.events import NotRun, ToolOutcome
from projections.money import Rates, Usage
from projections.values import label


class RecordedError(NamedTuple):
    """An error, as the log keeps it."""

    type: str | None
    text: JsonValue
    halted_run: str | None = None

    @classmethod
    def of(cls, error: object) -> "RecordedError":
        name = label(type(error).__name__) if isinstance(error, BaseException) else None
        text = to_json(error if isinstance(error, dict | list) else error_text(error))
        return cls(name, text, error.run_id if isinstance(error, Halted) else None)


class ModelReply(NamedTuple):
    """A model's reply, with what is needed to charge it."""

    reply: JsonValue
    usage: Usage | None
    rates: Rates | None = None
    extras: Mapping[str, int] = {}
    served_model: str | None = None
    request_id: str | None = None
    error: RecordedError | None = None  # an answer can end in an error, and still be billed
    # As in `ModelCompleted`.
    stated_micros: int | None = None
    own_price: bool = False
    served_unpriced: bool = False
    partial_usage: Usage | None = None
    failed_before_output: bool = False
    empty: bool = False
    pending_id: str | None = None


class ModelFailure(NamedTuple):
    """A model call that got no reply. An ambiguous one may still have been billed."""

    outcome: Literal["refused", "ambiguous"]
    error: RecordedError
    status: int | None = None
    request_id: str | None = None
    provisional: bool = False


class ToolReturn(NamedTuple):
    """What a tool gave: its result, or the text of its error."""

    outcome: ToolOutcome
    result: JsonValue
    error_type: str | None = None
    stated_micros: int | None = None  # its real cost, where the caller knows it
    # As in `ToolFinished`.
    not_run: NotRun | None = None
    unconfirmed: bool = False

    @classmethod
    def success(cls, result: object) -> "ToolReturn":
        return cls("tool_result", to_json(result))

    @classmethod
    def failure(cls, error: object) -> "ToolReturn":
        recorded = RecordedError.of(error)
        return cls("tool_error", recorded.text, recorded.type)
