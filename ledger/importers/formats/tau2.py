"""tau2-bench results: one run for each simulation. The simulated customer's calls are left out."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

from ledger.importers.formats.common import Unanswered, set_usage, start_before
from ledger.importers.formats.json_node import Node, cost_micros, digest
from ledger.importers.source_run import SourceRun, SourceStep
from ledger.importers.totals import bill_on_last_step, check_totals
from ledger.providers.base import dig

_ROLES = ("system", "user", "assistant", "tool")


def recognises(record: dict[str, Any]) -> bool:
    """Whether a record is in this format."""
    results = "simulations" in record and ("info" in record or "tasks" in record)
    simulations = record.get("simulations")
    first = simulations[0] if isinstance(simulations, list) and simulations else record
    return results or (isinstance(first, dict) and {"termination_reason", "task_id"} <= set(first))


def read(records: Iterable[Node]) -> list[SourceRun]:
    """The runs in a file's records."""
    return [
        _run(simulation, results["info"])
        for record in records
        for results in record.spread()
        for simulation in (results["simulations"].items() if results["simulations"] else [results])
    ]


def _run(simulation: Node, info: Node) -> SourceRun:
    if simulation["ticks"].value and not simulation["messages"].value:
        raise simulation["ticks"].bad("holds a voice simulation, and only messages can be read")
    source_id = simulation["id"].id() or simulation["id"].name()
    domain = info["environment_info"]["domain_name"].text()
    run = SourceRun(
        "tau2",
        source_id,
        identity=digest(source_id, simulation["task_id"].id(), simulation["trial"].id()),
        name=f"tau2/{domain}" if domain else "tau2",
        marks_failures=True,
        stop_reason=simulation["termination_reason"].text(),
        succeeded=simulation["reward_info"]["reward"].success(),
    )
    model, unanswered = info["agent_info"]["llm"].text(), Unanswered()
    previous_at: datetime | None = None
    for position, message in enumerate(_messages(simulation)):
        role, at = message["role"].name(), message["timestamp"].time()
        if role not in _ROLES:
            raise message["role"].wrong(f"one of {', '.join(_ROLES)}")
        run.user_spoke |= role == "user"
        if role == "user" and run.goal is None:
            run.goal = message["content"].kept()
        elif role == "tool" and message["requestor"].text() != "user":
            failed = message["error"].flag() or False
            unanswered.answer(message["id"].id(), message["content"], failed, at)
        elif role == "assistant" and not (position == 0 and _is_canned(message)):
            step = SourceStep(
                model,
                reply=message["content"].kept(),
                cost_micros=cost_micros(message["cost"]),
                started_at=start_before(at, previous_at),
                finished_at=at,
            )
            # The benchmark keeps two counts of the provider's usage, which has the cache too.
            whole = dig(message["raw_data"].value, "usage", "prompt_tokens")
            set_usage(step, message["raw_data"]["usage"] if whole else message["usage"])
            for call in message["tool_calls"].items():
                unanswered.ask(step, call["id"].id(), call["name"], call["arguments"].parsed())
            run.add_step(step)
        previous_at = at
    total = cost_micros(simulation["agent_cost"])
    if run.steps and total and not any(step.cost_micros or step.input_tokens for step in run.steps):
        bill_on_last_step(run, SourceStep(cost_micros=total))
    elif any(step.cost_micros for step in run.steps):
        check_totals(run, cost_micros=total)
    return run


def _messages(simulation: Node) -> Iterator[Node]:
    for message in simulation["messages"].items():
        several = message["tool_messages"]
        yield from several.items() if several else [message]


def _is_canned(opening: Node) -> bool:
    """The greeting is not a model call, but an agent working without a customer opens with one."""
    return not (opening["tool_calls"].value or opening["usage"].value)
