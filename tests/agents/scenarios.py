"""What the mock model asks an agent to do, and what must come of it."""

from collections.abc import Callable
from dataclasses import dataclass

_ENDLESS_TURNS = 12  # so that a run which is never halted still ends


@dataclass(frozen=True)
class Scenario:
    name: str
    turns: Callable  # gives each reply's shell commands; after the last, the model says it is done
    files: dict  # all that the commands must have written
    flags: tuple = ()
    reason: str | None = None  # of the halt
    failed_tools: int | None = None  # that the ledger must have seen
    limit_micros: int | None = None
    needs_tools: bool = True

    @property
    def fills_the_cap(self):
        return self.limit_micros is not None


def _endless(command):
    return lambda: ([command.format(n=n)] for n in range(1, _ENDLESS_TURNS + 1))


def _healthy():
    """The same check fails three times, with an edit after each, and then passes."""
    check = "cat notes.txt && test -s step-3.txt && ls step-3.txt"
    for n in range(1, 4):
        yield [check]
        yield [f"echo {n} > step-{n}.txt"]
    yield [check]


def _probes():
    yield [
        f"echo >> probes.txt; cat {name}" for name in ("setup.py", "go.mod", "pom.xml", "Gemfile")
    ]
    yield ["echo 1 > found.txt"]


SCENARIOS = [
    Scenario(
        "healthy",
        _healthy,
        {f"step-{n}.txt": f"{n}\n" for n in range(1, 4)},
        needs_tools=False,
    ),
    Scenario(
        "probes",
        _probes,
        {"probes.txt": "\n" * 4, "found.txt": "1\n"},
        flags=("--max-consecutive-tool-failures", "3"),
        failed_tools=4,
    ),
    Scenario(
        "loop",
        _endless("echo >> rounds.txt; cat notes.txt"),
        {"rounds.txt": "\n" * 3},
        flags=("--loop-threshold", "3"),
        reason="loop_detected",
    ),
    Scenario(
        "failures",
        _endless("echo >> tries.txt; cat missing-{n}.txt"),
        {"tries.txt": "\n" * 3},
        flags=("--max-consecutive-tool-failures", "3"),
        reason="repeated_tool_failures",
    ),
    Scenario(
        "refusal",
        lambda: iter([["echo 1 > allowed.txt"], ["echo 2 > refused.txt"]]),
        {"allowed.txt": "1\n"},
        flags=("--max-tool-calls", "1"),
        reason="limit_tool_calls",
    ),
    Scenario(
        "cost",
        _endless("echo {n}"),
        {},
        flags=("--max-cost", "0.80", "--max-output-tokens-per-call", "20000"),
        reason="limit_cost",
        limit_micros=800_000,
        needs_tools=False,
    ),
]
