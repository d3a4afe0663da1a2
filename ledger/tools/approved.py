"""Run a tool that may need a person, with exactly the arguments that they approved."""

import asyncio
import inspect
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple
from weakref import WeakSet

from ledger.errors import ApprovalRejected, Halted, LedgerError
from ledger.frameworks.injected import injected_parameters, is_context
from ledger.frameworks.langchain import without_message_ids
from ledger.gate.approvals import ApprovableCall, Question, refusal_text
from ledger.gate.handle import RunHandle, playback_of, writer_of
from ledger.gate.playback import SupportsPlayback
from ledger.gate.writer import RunWriter
from ledger.log.content import ContentReader
from ledger.log.digests import keyed_digest
from ledger.log.json_value import JsonValue, error_text, to_json
from ledger.tools.arguments import Parameters, laid_bare
from ledger.tools.spec import ToolSpec, as_declared
from projections.approvals import Approval, ApprovalState

_told_of_refusal: WeakSet[RunWriter] = WeakSet()  # a keyed run has a writer for each turn


class Decided(NamedTuple):
    """What came of a call that a person decided on. `call_id` is the model's id for it."""

    tool: str
    arguments: Any
    kind: Literal["tool_result", "tool_error", "rejected"]
    result: Any
    call_id: str | None


def why_a_person(spec: ToolSpec, arguments: JsonValue) -> str | None:
    """Why the tool's own rule asks a person about these valid arguments, if it does."""
    if not callable(rule := spec.needs_approval):
        return "every call of this tool needs approval" if rule else None
    try:
        return "these arguments need approval" if rule(arguments.value()) else None
    except Exception as error:
        return f"its needs_approval raised {error_text(error)}"


class ApprovableTool:
    """A tool, and the parameters of it that a person sees."""

    def __init__(self, spec: ToolSpec) -> None:
        self._spec, self._signature = spec, inspect.signature(spec.function)

    def call(self, run: RunHandle, arguments: dict[str, Any], args: Any, kwargs: Any) -> Any:
        """`arguments` are the model's part of `args` and `kwargs`."""
        block, bound = self._block(run, arguments), self._signature.bind_partial(*args, **kwargs)
        return self.run_in(block, bound)

    async def acall(self, run: RunHandle, arguments: dict[str, Any], args: Any, kwargs: Any) -> Any:
        block, bound = self._block(run, arguments), self._signature.bind_partial(*args, **kwargs)
        return await self.arun_in(block, bound)

    def as_recorded(
        self, run: RunHandle, playback: SupportsPlayback, arguments: dict[str, Any]
    ) -> object:
        """In a replay, the arguments that the log has for this call. It uses up their grant."""
        shown, reader = self._shown(arguments), ContentReader(writer_of(run).context.store, run.id)
        digest = keyed_digest(reader.secret or b"", shown.data)
        answer = ApprovalState(answers=playback.answers).answer_to(self._spec.name, digest)
        if answer is None or answer.decided is None:
            return shown.value() if why_a_person(self._spec, shown) else arguments
        if not answer.is_granted:
            raise ApprovalRejected(refusal_text(answer.decided, reader))
        del playback.answers[answer.requested.approval]
        return reader.exact(answer.arguments, "the approved arguments' record").value()

    def block_for(self, run: RunHandle, grant: Approval, approved: JsonValue) -> ApprovableCall:
        question = self._question(approved)
        return ApprovableCall(run, self._spec.name, approved.value(), question, grant)

    def run_in(self, block: ApprovableCall, bound: inspect.BoundArguments | None = None) -> Any:
        with block:
            result = self._invoke(block, bound)
            block.record(without_message_ids(result))
        return result

    async def arun_in(
        self, block: ApprovableCall, bound: inspect.BoundArguments | None = None
    ) -> Any:
        async with block:
            result = await self._invoke(block, bound)
            block.record(without_message_ids(result))
        return result

    @cached_property
    def _not_the_models(self) -> set[str]:
        first = list(self._signature.parameters)[:1]
        return injected_parameters(self._spec.function) | ({"self", "cls"} & set(first))

    @cached_property
    def _parameters(self) -> Parameters:
        return Parameters(self._spec.name, self._spec.function, self._not_the_models)

    def _block(self, run: RunHandle, arguments: dict[str, Any]) -> ApprovableCall:
        question = self._question(self._shown(arguments))
        return ApprovableCall(run, self._spec.name, arguments, question)

    def _shown(self, arguments: dict[str, Any]) -> JsonValue:
        if not to_json(arguments).exact:
            raise TypeError(
                f"{self._spec.name} may need approval, so a later process must be able to run it "
                "from its arguments; give JSON values, dataclasses or pydantic models"
            )
        return self._parameters.check(to_json(laid_bare(arguments))).shown

    def _question(self, shown: JsonValue) -> Question:
        spec, why = self._spec, why_a_person(self._spec, shown)
        return Question(
            shown, self._parameters.schema, spec.effect, why, spec.needs_approval is True
        )

    def _invoke(self, block: ApprovableCall, bound: inspect.BoundArguments | None) -> Any:
        if block.approved is None and bound is not None:
            return self._spec.function(*bound.args, **bound.kwargs)
        assert block.approved is not None  # a block for a grant starts on it, or not at all
        kept = {
            name: value
            for name, value in (bound.arguments.items() if bound else ())
            if name in self._not_the_models or is_context(value)
        }
        return self._spec.function(
            **kept, **self._parameters.check_approved(block.approved).by_name
        )


class _Next(NamedTuple):
    """The oldest decision that is yet to be carried out, and the work that gives its result."""

    decided: Decided
    work: Callable[[], Any]
    is_async: bool = False
    has_started: Callable[[], bool] = lambda: True

    def run(self) -> Decided:
        try:
            return self.decided._replace(result=self.work())
        except Exception as error:
            return self._failed(error)

    async def arun(self) -> Decided:
        try:
            return self.decided._replace(result=await self.work())
        except Exception as error:
            return self._failed(error)

    def _failed(self, error: Exception) -> Decided:
        if isinstance(error, Halted | LedgerError) or not self.has_started():
            raise error
        return self.decided._replace(kind="tool_error", result=error_text(error))


def run_approved(run: RunHandle, tools: Iterable[Callable[..., Any]]) -> Decided | None:
    todo = _next(run, tools)
    if todo is not None and todo.is_async:
        raise TypeError(f"{todo.decided.tool} is async; use `await book.arun_approved(...)`")
    return todo.run() if todo else None


async def arun_approved(run: RunHandle, tools: Iterable[Callable[..., Any]]) -> Decided | None:
    if (todo := await asyncio.to_thread(_next, run, tools)) is None:
        return None
    return await (todo.arun() if todo.is_async else asyncio.to_thread(todo.run))


def _next(run: RunHandle, tools: Iterable[Callable[..., Any]]) -> _Next | None:
    writer, specs = writer_of(run), {spec.name: spec for spec in map(as_declared, tools)}
    playback = playback_of(run)
    answers = (playback or writer.state.approval_state).answers.values()
    answer = next((a for a in answers if a.is_granted or writer not in _told_of_refusal), None)
    if answer is None or answer.decided is None:
        return None
    asked, reader = answer.requested, ContentReader(writer.context.store, run.id)
    if not answer.is_granted:
        told, arguments = refusal_text(answer.decided, reader), reader.read(asked.arguments).value
        _told_of_refusal.add(writer)
        return _Next(Decided(asked.name, arguments, "rejected", told, asked.asked_as), lambda: told)
    if (spec := specs.get(asked.name)) is None:
        raise LedgerError(f"{asked.name} was approved, but is not among these tools; add it")
    approved = reader.exact(answer.arguments, "the approved arguments' record")
    decided = Decided(asked.name, approved.value(), "tool_result", None, asked.asked_as)
    is_async = inspect.iscoroutinefunction(spec.function)
    if playback is not None:
        del playback.answers[asked.approval]
        play = playback.acall_tool if is_async else playback.call_tool
        return _Next(decided, partial(play, asked.name, spec.function, approved.value()), is_async)
    tool = ApprovableTool(spec)
    block = tool.block_for(run, answer, approved)
    work = partial(tool.arun_in if is_async else tool.run_in, block)
    return _Next(decided, work, is_async, lambda: block.approved is not None)
