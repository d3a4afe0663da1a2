"""Run a tool that may need a person, with exactly the arguments that they approved."""

import asyncio
import inspect
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Literal, NamedTuple
from weakref import WeakSet

from ledger.errors import Halted, LedgerError
from ledger.frameworks import injected_parameters, is_context, without_message_ids
from ledger.gate.approvals import ApprovableCall, Question, refusal_text
from ledger.gate.handle import RunHandle, writer_of
from ledger.gate.writer import RunWriter
from ledger.log.content import ContentReader
from ledger.log.json_value import JsonValue, error_text, to_json
from ledger.tool_arguments import Parameters, laid_bare
from ledger.tool_spec import ToolSpec, as_declared
from projections.approvals import Approval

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
        if not to_json(arguments).exact:
            raise TypeError(
                f"{self._spec.name} may need approval, so a later process must be able to run it "
                "from its arguments; give JSON values, dataclasses or pydantic models"
            )
        shown = self._parameters.check(to_json(laid_bare(arguments))).shown
        return ApprovableCall(run, self._spec.name, arguments, self._question(shown))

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
    """The oldest decision that is yet to be carried out. A refusal has nothing to run."""

    decided: Decided
    tool: ApprovableTool | None = None
    block: ApprovableCall | None = None
    is_async: bool = False

    def failed(self, error: Exception) -> Decided:
        has_run = self.block is not None and self.block.approved is not None
        if isinstance(error, Halted | LedgerError) or not has_run:
            raise error
        return self.decided._replace(kind="tool_error", result=error_text(error))

    def run(self) -> Decided:
        if self.tool is None or self.block is None:
            return self.decided
        try:
            return self.decided._replace(result=self.tool.run_in(self.block))
        except Exception as error:
            return self.failed(error)


def run_approved(run: RunHandle, tools: Iterable[Callable[..., Any]]) -> Decided | None:
    todo = _next(run, tools)
    if todo is not None and todo.is_async:
        raise TypeError(f"{todo.decided.tool} is async; use `await book.arun_approved(...)`")
    return todo.run() if todo else None


async def arun_approved(run: RunHandle, tools: Iterable[Callable[..., Any]]) -> Decided | None:
    if (todo := await asyncio.to_thread(_next, run, tools)) is None:
        return None
    if not (todo.is_async and todo.tool and todo.block):
        return await asyncio.to_thread(todo.run)
    try:
        return todo.decided._replace(result=await todo.tool.arun_in(todo.block))
    except Exception as error:
        return todo.failed(error)


def _next(run: RunHandle, tools: Iterable[Callable[..., Any]]) -> _Next | None:
    writer, specs = writer_of(run), {spec.name: spec for spec in map(as_declared, tools)}
    answers = writer.state.approval_state.answers.values()
    answer = next((a for a in answers if a.is_granted or writer not in _told_of_refusal), None)
    if answer is None or answer.decided is None:
        return None
    asked, reader = answer.requested, ContentReader(writer.context.store, run.id)
    if not answer.is_granted:
        told, arguments = refusal_text(answer.decided, reader), reader.read(asked.arguments).value
        _told_of_refusal.add(writer)
        return _Next(Decided(asked.name, arguments, "rejected", told, asked.asked_as))
    if (spec := specs.get(asked.name)) is None:
        raise LedgerError(f"{asked.name} was approved, but is not among these tools; add it")
    approved = reader.exact(answer.arguments, "the approved arguments' record")
    tool = ApprovableTool(spec)
    return _Next(
        Decided(asked.name, approved.value(), "tool_result", None, asked.asked_as),
        tool,
        tool.block_for(run, answer, approved),
        inspect.iscoroutinefunction(spec.function),
    )
