"""Write a run's events by hand, to put to the fold, the rules and the audit."""

from datetime import timedelta

from projections import events as ev
from projections.chain import Head, encode
from projections.charges import Charge
from projections.limits import Limits
from projections.money import Rates
from projections.requests import ModelRequest, StepRequest
from projections.rules import RULES_VERSION, decide
from projections.state import fold
from tests.support.clock import Clock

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

    def dispatch(self, request):
        call = self._count(ev.ModelDispatched) + 1
        return self.add(
            ev.ModelDispatched, call=call, step=1, request=request, hold=_CLAIM, body="b"
        )

    def answer(self, call, usage, **more):
        return self.add(ev.ModelCompleted, call=call, usage=usage, charge=_CLAIM, reply="r", **more)

    def fail(self, call, outcome, **more):
        return self.add(ev.ModelFailed, call=call, outcome=outcome, charge=_CLAIM, **more)

    def start_tool(self, name):
        call = self._count(ev.ToolStarted) + 1
        return self.add(ev.ToolStarted, call=call, name=name, arguments="a")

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

    def _count(self, kind):
        return sum(isinstance(event, kind) for event in self.events)
