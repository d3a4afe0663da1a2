"""An imported run's steps as the gate's own events, so that the same rules can decide them."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import pairwise

from projections import events as ev
from projections.imported import records_user_messages
from projections.limits import Limits
from projections.money import Usage
from projections.requests import LinePlace
from projections.run_streaks import RunStreaks
from projections.state import apply, fold
from projections.streaks import Streaks
from projections.values import MAX_TOTAL
from projections.whatif.divergence import Divergence, request_with_cost


def streaks_of_batches(
    started: ev.RunStarted, steps: list[ev.StepImported]
) -> Iterator[tuple[int, Streaks]]:
    """Each imported step that has tools, with the streaks that rules version 2 counts after it."""
    if not records_user_messages(started):
        steps = with_inferred_user_messages(steps)
    state = fold([started.model_copy(update={"source": None})], Limits())
    state.streaks = RunStreaks.of(started, 2)
    for event in as_if_gated(steps, started.at, state.limits):
        if isinstance(event, ev.Event):
            apply(state, event)
        if isinstance(event, ev.StepFinished) and (step := steps[event.step - 1]).tools:
            yield step.step, state.streaks.lines[event.step].continued().streaks


def as_if_gated(
    steps: list[ev.StepImported], at: datetime, limits: Limits
) -> Iterator[ev.Event | Divergence]:
    """The events that the gate would have written, with each call's usage as its projection."""
    tools = 0
    for number, step in enumerate(steps, start=1):
        at = step.started_at or at
        place = LinePlace(follows=number - 1, new_user_message=step.new_user_message)
        yield ev.StepStarted(at=at, step=number, place=place)
        if (missing := _left_out(step, limits)) is not None:
            yield Divergence(f"its source does not record the {missing} of step {number}")
        usage = Usage(input=step.input_tokens or 0, output=step.output_tokens or 0)
        request = request_with_cost(usage.input, usage.output, step.cost_micros)
        # The fold derives holds and charges, so those that the events claim are left out.
        yield ev.ModelDispatched.model_construct(
            at=at, call=number, step=number, request=request, max_output_tokens=None, place=place
        )
        at = step.finished_at or at
        yield ev.ModelCompleted.model_construct(
            at=at, call=number, usage=usage, extras=request.extras, empty=step.empty
        )
        # Tools may have run side by side, so one's end must not delay the start of the next.
        for event in sorted(
            _tool_events(step.tools, number, tools, at), key=lambda event: event.at
        ):
            at = max(at, event.at)
            yield event
        tools += len(step.tools)
        yield ev.StepFinished(at=at, step=number)


def _tool_events(
    tools: Iterable[ev.ImportedTool], asked_by: int, before: int, at: datetime
) -> Iterator[ev.Event]:
    for call, tool in enumerate(sorted(tools, key=lambda t: t.started_at or at), start=before + 1):
        began = tool.started_at or at
        yield ev.ToolStarted(
            at=began,
            call=call,
            name=tool.name,
            arguments=tool.arguments,
            arguments_fingerprint=tool.arguments_fingerprint,
            asked_by=asked_by,
        )
        if tool.fingerprint is not None or tool.failed is not None:  # else nothing was observed
            yield ev.ToolFinished(
                at=max(began, tool.finished_at or began),
                call=call,
                outcome="tool_error" if tool.failed else "tool_result",
                result="",
                fingerprint=tool.fingerprint or f"no result {call}",  # which equals no other
            )


def with_inferred_user_messages(steps: list[ev.StepImported]) -> list[ev.StepImported]:
    """A model is seldom called again after an answer, unless the user has said something."""
    marked = (
        step.model_copy(update={"new_user_message": not before.tools})
        for before, step in pairwise(steps)
    )
    return [*steps[:1], *marked]


def looks_for_loops(limits: Limits) -> bool:
    for_a_tool = any(own.loop_threshold for own in limits.tools.values())
    return for_a_tool or bool(limits.cycle_threshold) or limits.loop_threshold < MAX_TOTAL


def withholds_results(steps: list[ev.StepImported]) -> bool:
    """Whether the source says that a tool was answered, but not with what."""
    tools = (tool for step in steps for tool in step.tools)
    return any(tool.fingerprint is None and tool.failed is not None for tool in tools)


def _left_out(step: ev.StepImported, limits: Limits) -> str | None:
    is_timed = step.started_at or step.finished_at
    if (limits.max_active_time or limits.max_elapsed_time) and not is_timed:
        return "time"
    if limits.max_total_tokens and None in (step.input_tokens, step.output_tokens):
        return "tokens"
    if limits.max_output_tokens_per_call and step.output_tokens is None:
        return "tokens"
    return "cost" if limits.max_cost and step.cost_micros is None else None
