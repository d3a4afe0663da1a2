"""What one run shows about the limits that its kind of work needs. None is unknown."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from projections import events as ev
from projections.durations import MILLISECOND
from projections.imported import ImportedRun
from projections.requests import ModelRequest
from projections.state import apply, fold
from projections.whatif.prices import at_corrected_prices

_ANSWERS = (ev.ModelCompleted, ev.ChildSettled)  # a sub-run inherits the output cap


class Measures(NamedTuple):
    """One run's figures, from which limits are proposed."""

    succeeded: bool | None
    is_imported: bool
    steps: int  # of its longest turn
    step_times_ms: list[int]
    cost_micros: int | None  # with its sub-runs, as max_cost counts it
    longest_reply: int | None
    requests: list[ModelRequest]
    dearest_unprojected_micros: int  # of the calls that have a cost, but no rates to project by


def measure(started: ev.RunStarted, events: Iterable[ev.Event]) -> Measures:
    if started.source is not None:
        return _of_an_import(started.source, ImportedRun.of(events))
    state, times_ms, replies, requests = fold([started]), [], [], []
    opened_at = {}  # in active time, which leaves out the wait for an approval
    dearest_hold_micros = most_steps = 0
    for event in at_corrected_prices(list(events)):
        apply(state, event)
        if isinstance(event, ev.StepStarted):
            opened_at[event.step] = state.active
            most_steps = max(most_steps, state.turn_steps)
        elif isinstance(event, ev.StepFinished | ev.RunFinished | ev.TurnEnded):
            for step in opened_at.keys() - state.open_steps.keys():
                times_ms.append((state.active - opened_at.pop(step)) // MILLISECOND)
        elif isinstance(event, ev.ModelDispatched):
            requests.append(event.request)
        elif isinstance(event, ev.ChildDispatched):
            dearest_hold_micros = max(dearest_hold_micros, event.hold.cost_micros or 0)
        elif isinstance(event, ev.ToolStarted | ev.ChildToolStarted):
            dearest_hold_micros = max(dearest_hold_micros, event.price_micros)
        elif isinstance(event, ev.ChildSettled) and event.tool:
            pass  # no reply
        elif isinstance(event, _ANSWERS) and event.charge.basis == "reported":
            replies.append(event.charge.output_tokens)
    return Measures(
        succeeded=None if state.finished is None else state.status == "completed",
        is_imported=False,
        steps=most_steps,
        step_times_ms=times_ms,
        cost_micros=None if state.has_unpriced_family_calls else state.known_family_micros,
        longest_reply=max(replies, default=None),
        requests=requests,
        dearest_unprojected_micros=dearest_hold_micros,
    )


def _of_an_import(source: ev.Source, run: ImportedRun) -> Measures:
    steps = run.steps
    replies = [step.output_tokens for step in steps if step.output_tokens is not None]
    requests, unprojected = [], [0]
    for step in steps:
        if step.rates is None or step.input_tokens is None:
            unprojected.append(step.cost_micros or 0)
        else:
            model, size, rates = step.model or "", step.input_tokens, step.rates
            requests.append(
                ModelRequest(model=model, input_tokens=size, input_method="actual", rates=rates)
            )
    return Measures(
        succeeded=run.ending.succeeded if run.ending else None,
        is_imported=True,
        steps=len(steps),
        step_times_ms=list(_step_times_ms(steps)),
        cost_micros=run.totals(source).cost_micros,
        longest_reply=max(replies, default=None),
        requests=requests,
        dearest_unprojected_micros=max(unprojected),
    )


def _step_times_ms(steps: list[ev.StepImported]) -> Iterator[int]:
    for step in steps:
        if step.started_at and step.finished_at:
            ends = step.finished_at, *(tool.finished_at for tool in step.tools if tool.finished_at)
            yield max(0, (max(ends) - step.started_at) // MILLISECOND)
