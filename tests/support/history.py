"""Write a run's events by hand, to put to the fold, the rules and the audit."""

from collections import defaultdict
from datetime import timedelta
from functools import partial, reduce

from projections import events as ev
from projections.audit.run import audit_run
from projections.chain import Head, encode
from projections.charges import Charge
from projections.limits import Limits
from projections.money import Rates
from projections.requests import ModelRequest, StepRequest
from projections.rules import RULES_VERSION, decide
from projections.shared.audit import UnreadableStream
from projections.shared.definitions import DEFINITIONS_STREAM, Definitions
from projections.shared.echoes import echoes
from projections.shared.events import BreakerSet, BudgetSet
from projections.shared.meter import Meter
from projections.shared.settings import Budget
from projections.shared.state import SharedState, involved
from projections.state import fold
from tests.support.clock import Clock
from tests.support.ledger_reader import audit_shared

RATES = Rates(input="1", output="10")
# The fold works out every charge for itself, so these events claim one that is plainly wrong.
_CLAIM = Charge(basis="held", input_tokens=-1, output_tokens=-1, cost_micros=-1)
STEP = StepRequest()


def ask(input_tokens=0, output_cap=0, rates=RATES, **more):
    return ModelRequest(
        model="house",
        input_tokens=input_tokens,
        input_method="given",
        output_cap=output_cap,
        rates=rates,
        **more,
    )


def chained(events, stream="run"):
    records = []
    for event in events:
        records.append(encode(stream, records[-1].head if records else Head(), event))
    return records


class History:
    """Each method adds events, whether or not the rules would have let them happen."""

    def __init__(self, **limits):
        self.at, self.events = Clock().now, []
        self.add(ev.RunStarted, name="t", limits=Limits(**limits), rules=RULES_VERSION, owner="o")

    @property
    def state(self):
        return fold(self.events)

    def decide(self, request=STEP):
        return decide(self.state, request, self.at)

    def add(self, kind, **fields):
        self.events.append(kind(at=self.at, **fields))
        return self

    def wait(self, ms):
        self.at += timedelta(milliseconds=ms)
        return self

    def step(self):
        return self.add(ev.StepStarted, step=self._count(ev.StepStarted) + 1)

    def end_step(self, step):
        return self.add(ev.StepFinished, step=step)

    def dispatch(self, request, hold=_CLAIM, step=1, **more):
        call = self._count(ev.ModelDispatched) + 1
        return self.add(
            ev.ModelDispatched, call=call, step=step, request=request, hold=hold, body="b", **more
        )

    def answer(self, call, usage, charge=_CLAIM, **more):
        return self.add(ev.ModelCompleted, call=call, usage=usage, charge=charge, reply="r", **more)

    def fail(self, call, outcome, charge=_CLAIM, **more):
        return self.add(ev.ModelFailed, call=call, outcome=outcome, charge=charge, **more)

    def start_tool(self, name, arguments="a", **more):
        call = self._count(ev.ToolStarted) + 1
        return self.add(ev.ToolStarted, call=call, name=name, arguments=arguments, **more)

    def finish_tool(self, call, fingerprint, outcome="tool_result"):
        return self.add(
            ev.ToolFinished, call=call, outcome=outcome, result="r", fingerprint=fingerprint
        )

    def observe(self, letters):
        """A capital is a tool that succeeds, a small letter one that fails, ? a bad decision."""
        for letter in letters:
            if letter == "?":
                self.add(ev.DecisionInvalid, detail="d")
            else:
                outcome = "tool_result" if letter.isupper() else "tool_error"
                self.start_tool(letter).finish_tool(self._count(ev.ToolStarted), letter, outcome)
        return self

    def refuse(self, request=STEP, **changes):
        """Record the halt that is due, with any of its fields changed, and the run's end."""
        halt = self.decide(request).model_copy(update=changes)
        self.add(ev.halt_event_type(halt), request=request, detail="", **vars(halt))
        return self.finish("halted", halt.reason)

    def finish(self, status="completed", reason=None, **more):
        return self.add(ev.RunFinished, status=status, reason=reason, **more)

    def findings(self):
        """Each as (version, kind, recorded, replayed)."""
        return [finding[1:] for finding in audit_run("run", chained(self.events)).findings]

    def _count(self, kind):
        return sum(isinstance(event, kind) for event in self.events)


class Log:
    """Several runs on one clock, with the budgets or the breaker that they share."""

    def __init__(self, *settings):
        self.clock, self.streams = Clock(), defaultdict(list)
        for setting in settings:
            self.streams[DEFINITIONS_STREAM].append(
                BudgetSet(at=self.clock.now, budget=setting)
                if isinstance(setting, Budget)
                else BreakerSet(at=self.clock.now, breaker=setting)
            )

    def start(self, run_id, parent=None, **limits):
        return HistoryInLog(self, run_id, parent, limits)

    def audit(self, stream):
        events = self.streams[stream]
        audit = audit_run if isinstance(events[0], ev.RunStarted) else audit_shared
        return audit(stream, chained(events, stream), self)

    def findings(self):
        return [
            found
            for stream in list(self.streams)
            if self.streams[stream]
            for found in self.audit(stream).findings
        ]

    def change(self, stream, version, **fields):
        self.streams[stream][version - 1] = self.event(stream, version).model_copy(update=fields)

    # The rest is what the audit asks of `Streams`.

    def event(self, stream, version):
        if not 0 < version <= len(self.streams[stream]):
            raise UnreadableStream(f"{stream} has no event {version}")
        return self.streams[stream][version - 1]

    def meter(self, stream, version):
        return reduce(
            Meter.after, self.streams[stream][:version], Meter(partial(self.event, stream))
        )

    def run(self, run_id, version):
        return fold(self.streams[run_id][:version])

    def definitions(self, version):
        return reduce(Definitions.after, self.streams[DEFINITIONS_STREAM][:version], Definitions())


class HistoryInLog(History):
    """A run whose events note what they saw of the other streams, and echo into them."""

    def __init__(self, log, run_id, parent, limits):
        self.log, self.id, self.events = log, run_id, log.streams[run_id]
        above = parent and parent.events[0]
        started = ev.RunStarted(
            at=self.at,
            name="t",
            limits=Limits(**limits),
            rules=RULES_VERSION,
            owner="o",
            ancestors=(parent.id, *above.ancestors) if parent else (),
        )
        definitions = log.definitions(len(log.streams[DEFINITIONS_STREAM]))
        self.started = started.model_copy(update=definitions.bind(started, above))
        self._write(self.started)

    @property
    def at(self):
        return self.log.clock.now

    def wait(self, ms):
        self.log.clock.advance(milliseconds=ms)
        return self

    def shared_state(self, request):
        meters, ancestors = {}, {}
        for stream, version in self._versions(request).items():
            if stream in self.started.ancestors:
                ancestors[stream] = self.log.run(stream, version)
            else:
                meters[stream] = self.log.meter(stream, version)
        return SharedState(meters, ancestors)

    def decide(self, request=STEP):
        return decide(self.state, request, self.at, self.shared_state(request))

    def add(self, kind, **fields):
        self._write(kind(at=self.at, **fields))
        return self

    def _versions(self, subject):
        return {stream: len(self.log.streams[stream]) for stream in involved(self.started, subject)}

    def _write(self, event):
        event = event.model_copy(update={"saw": self._versions(event)})
        state = fold(self.events or [event])
        for stream, echo in list(echoes(self.id, state, event, self.shared_state(event))):
            self.log.streams[stream].append(echo)
        self.events.append(event)
