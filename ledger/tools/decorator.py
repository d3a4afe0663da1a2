"""A tool is a Python function that is checked before it runs, whoever calls it."""

import inspect
import warnings
from collections.abc import Callable
from datetime import timedelta
from functools import cache, partial, wraps
from typing import Any, TypeVar, get_args, overload

from ledger.declared_tools import DeclaredTools, decorated_in_process, unclaimed_entries
from ledger.errors import LedgerError
from ledger.frameworks.injected import injected_parameters, is_context
from ledger.frameworks.langchain import without_message_ids
from ledger.frameworks.tools import watch_tools
from ledger.gate.calls import ToolCall
from ledger.gate.handle import RunHandle, has_begun, is_driven, playback_of, writer_of
from ledger.gate.playback import SupportsPlayback
from ledger.gate.run import Run
from ledger.gate.scope import find_scope
from ledger.tools.approved import ApprovableTool
from ledger.tools.spec import NeedsApproval, ToolSpec, as_declared
from projections.durations import parse_duration
from projections.events import Effect
from projections.values import label, suggest

Function = TypeVar("Function", bound=Callable[..., Any])
Duration = timedelta | float | str


@overload
def tool(function: Function, /) -> Function: ...
@overload
def tool(
    *,
    name: str | None = None,
    effect: Effect = "local_mutation",
    timeout: Duration = "60s",
    needs_approval: NeedsApproval = False,
) -> Callable[[Function], Function]: ...
def tool(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    effect: Effect | None = None,
    timeout: Duration | None = None,
    needs_approval: NeedsApproval | None = None,
) -> Any:
    """Mark a plain or async function as a tool. Outside any run it stays a plain function.

    `name` is what the model calls it. `effect` and `timeout` are for the driver.
    `needs_approval` is True, or a function that is given a dict of the arguments and says so.
    """
    return declare(
        function,
        declared=None,
        name=name,
        effect=effect,
        timeout=timeout,
        needs_approval=needs_approval,
    )


def declare(
    function: Any,
    *,
    declared: DeclaredTools | None,
    run: Run | None = None,
    name: str | None = None,
    effect: Effect | None = None,
    timeout: Duration | None = None,
    needs_approval: NeedsApproval | None = None,
) -> Any:
    """A function that is already a tool gets a new gate in place of its old one.

    `declared` is that of the ledger whose tool it is. Only a tool of no ledger works outside a run.
    """
    if effect not in (None, *get_args(Effect)):
        raise ValueError(f"{effect!r} is no effect class; {suggest(effect, get_args(Effect))}")
    length = None if timeout is None else parse_duration(timeout)
    if timeout is not None and not length:
        raise ValueError('a tool needs a timeout above zero, such as "10s"')
    is_rule = callable(needs_approval) and not inspect.iscoroutinefunction(needs_approval)
    if not (is_rule or isinstance(needs_approval, bool | None)):
        raise TypeError(
            f"needs_approval is {needs_approval!r}; give True, or a plain function of a dict of "
            "the arguments"
        )
    if function is None:
        return partial(
            declare,
            declared=declared,
            run=run,
            name=name,
            effect=effect,
            timeout=timeout,
            needs_approval=needs_approval,
        )
    base = as_declared(function)
    spec = ToolSpec(
        base.function,
        label(name or base.name),
        effect or base.effect,
        length or base.timeout,
        base.needs_approval if needs_approval is None else needs_approval,
    )
    gated = _gated(spec, run, needs_run=declared is not None or bool(spec.needs_approval))
    vars(gated)["haltledger_tool"] = spec
    decorated_in_process.add(spec.name, gated)
    watch_tools()
    if declared is not None and run is None:
        declared.add(spec.name, gated)
    return gated


def _gated(spec: ToolSpec, bound_run: Run | None, *, needs_run: bool) -> Callable[..., Any]:
    function, signature = spec.function, inspect.signature(spec.function)
    # On first use, when the names in its annotations are defined.
    injected = cache(partial(injected_parameters, function))
    approvable = ApprovableTool(spec)

    @cache
    def warn_of_effect() -> None:
        warnings.warn(
            f"effect={spec.effect!r} does nothing for {spec.name} here, as only a Driver's policy "
            "reads it; to have a person approve its calls, give needs_approval=True",
            stacklevel=4,
        )

    def may_need_a_person(run: RunHandle) -> bool:
        return bool(spec.needs_approval) or writer_of(run).state.approval_state.watches(spec.name)

    def as_recorded(run: RunHandle, playback: SupportsPlayback, given: dict[str, Any]) -> object:
        return approvable.as_recorded(run, playback, given) if spec.needs_approval else given

    def find_run() -> RunHandle | None:
        scope = None if bound_run else find_scope()
        run = bound_run or (scope.run if scope else None)
        if run is None and needs_run:
            raise LedgerError(
                f"the tool {spec.name} was called outside any run; call it inside "
                "`with book.run(...)`, or from a thread pool use book.tool(function, run=run)"
            )
        if run is not None and is_driven(run) and spec.effect in ("remote_mutation", "destructive"):
            raise PermissionError(
                f"{spec.name} is {spec.effect}, so in a driven run it starts only by the policy's "
                "leave; have the agent return a Call for it"
            )
        if run is not None and is_driven(run) and spec.needs_approval:
            raise PermissionError(
                f"{spec.name} may need approval, so in a driven run only the driver starts it; "
                "have the agent return a Call for it"
            )
        has_idle_effect = spec.effect != "local_mutation" and not spec.needs_approval
        if run is not None and has_idle_effect and not (is_driven(run) or playback_of(run)):
            warn_of_effect()
        if run is None or not (has_begun(run) and writer_of(run).tools.awaits(spec.name)):
            unclaimed_entries[spec.name] += 1
        return run

    @wraps(function)
    def blocking(*args: Any, **kwargs: Any) -> Any:
        if (run := find_run()) is None:
            return function(*args, **kwargs)
        arguments = _arguments(signature, injected(), args, kwargs)
        if (playback := playback_of(run)) is not None:
            return playback.call_tool(spec.name, function, as_recorded(run, playback, arguments))
        if may_need_a_person(run):
            return approvable.call(run, arguments, args, kwargs)
        with ToolCall(run, spec.name, arguments) as call:
            result = function(*args, **kwargs)
            call.record(without_message_ids(result))
        return result

    @wraps(function)
    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        if (run := find_run()) is None:
            return await function(*args, **kwargs)
        arguments = _arguments(signature, injected(), args, kwargs)
        if (playback := playback_of(run)) is not None:
            return await playback.acall_tool(
                spec.name, function, as_recorded(run, playback, arguments)
            )
        if may_need_a_person(run):
            return await approvable.acall(run, arguments, args, kwargs)
        async with ToolCall(run, spec.name, arguments) as call:
            result = await function(*args, **kwargs)
            call.record(without_message_ids(result))
        return result

    return awaiting if inspect.iscoroutinefunction(function) else blocking


def _arguments(
    signature: inspect.Signature, injected: set[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The arguments by name, as a model would have written them."""
    kinds = {name: parameter.kind for name, parameter in signature.parameters.items()}
    # Not `signature.bind`: a call that does not fit is recorded too, as a failure.
    positional = [name for name in kinds if kinds[name] <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
    given = dict(zip(positional, args, strict=False))
    if positional[:1] in (["self"], ["cls"]):
        given.pop(positional[0], None)
    if rest := args[len(positional) :]:
        given["args"] = [value for value in rest if not is_context(value)]
    return {
        name: value
        for name, value in (given | kwargs).items()
        if name not in injected and not is_context(value)
    }
