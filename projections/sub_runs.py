"""What a run's descendants have used. It counts against the run's limits, and not in its totals."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from projections import events as ev
from projections.charges import Charge, Totals
from projections.halts import Halt
from projections.requests import Substitute
from projections.tool_charges import hold_tool, without_tokens

_KEPT_REFUSALS = 1_024


class Descendants(NamedTuple):
    """The sum over a run's sub-runs, their sub-runs, and so on."""

    running: frozenset[str] = frozenset()
    model_calls: int = 0
    settled: Totals = Totals()
    held: Totals = Totals()
    open_calls: Mapping[tuple[str, int], Charge] = {}  # what each counts for, until it is final
    tool_calls: int = 0
    open_tools: Mapping[tuple[str, int], Charge] = {}  # likewise, of the paid ones
    calls_by_tool: Mapping[str, int] = {}
    refusals: Mapping[str, Halt] = {}  # the latest, by the sub-run that was halted
    substitutes: frozenset[Substitute] = frozenset()

    def after(self, event: ev.ChildEvent) -> Self | None:
        """Fold a descendant's event. Return None if it cannot come now."""
        match event:
            case ev.ChildStarted():
                return self._replace(running=self.running | {event.run_id})
            case ev.ChildStopped():
                refusals = self.refusals
                if event.refusal is not None:
                    kept = list(refusals.items())[-(_KEPT_REFUSALS - 1) :]
                    refusals = dict([*kept, (event.run_id, event.refusal)])
                paused = event.paused_tools
                return self._replace(
                    running=self.running - {event.run_id},
                    refusals=refusals,
                    tool_calls=self.tool_calls - len(paused),
                    calls_by_tool={t: n - paused.count(t) for t, n in self.calls_by_tool.items()},
                )
            case ev.ChildToolStarted(name=name):
                by_tool = {**self.calls_by_tool, name: self.calls_by_tool.get(name, 0) + 1}
                held = self._tool_held(event) if event.price_micros else self
                return held._replace(tool_calls=self.tool_calls + 1, calls_by_tool=by_tool)
            case ev.ChildDispatched() if (event.run_id, event.call) not in self.open_calls:
                return self._replace(
                    model_calls=self.model_calls + 1,
                    held=self.held.plus(event.hold),
                    open_calls={**self.open_calls, (event.run_id, event.call): event.hold},
                )
            case ev.ChildSettled() if event.tool or (event.run_id, event.call) in self.open_calls:
                return self._settled(event)
            case ev.ChildRepriced():
                return self._corrected(event)
        return None

    def _corrected(self, event: ev.ChildRepriced) -> Self:
        open_calls = self.open_tools if event.tool else self.open_calls
        key = event.run_id, event.call
        if key in open_calls:
            counted = open_calls[key].model_copy(update={"cost_micros": event.cost_micros})
            open_calls = {**open_calls, key: counted}
        settled = self.settled.corrected(event.was_micros, event.cost_micros)
        if event.tool:
            return self._replace(settled=settled, open_tools=open_calls)
        return self._replace(settled=settled, open_calls=open_calls)

    def _tool_held(self, event: ev.ChildToolStarted) -> Self:
        hold = without_tokens(hold_tool(event.price_micros).charge)
        open_tools = {**self.open_tools, (event.run_id, event.call): hold}
        return self._replace(held=self.held.plus(hold), open_tools=open_tools)

    def _settled(self, event: ev.ChildSettled) -> Self:
        still_open = dict(self.open_tools if event.tool else self.open_calls)
        counted = still_open.pop((event.run_id, event.call), None)  # a tool with no price held none
        if event.provisional:
            still_open[event.run_id, event.call] = event.charge
        held, settled = self.held, self.settled.plus(event.charge)
        if counted is not None and counted.basis == "held":
            held = held.plus(counted, -1)
        elif counted is not None:
            settled = settled.plus(counted, -1)
        if event.tool:
            return self._replace(held=held, settled=settled, open_tools=still_open)
        seen = self.substitutes | {event.substitute} if event.substitute else self.substitutes
        return self._replace(held=held, settled=settled, open_calls=still_open, substitutes=seen)
