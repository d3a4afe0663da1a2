"""Who sends a model request, as far as this process can tell two agents apart."""

import asyncio
import sys
import threading
from typing import Any, NamedTuple, Self
from weakref import ref

from ledger.gate.stack_frames import current_task


class Sender(NamedTuple):
    """It keeps no task, thread or agent alive."""

    worker: "ref[asyncio.Task[Any] | threading.Thread] | None" = None
    agent_run: object = None  # of pydantic-ai or the Agents SDK
    graph_node: tuple[int, str] | None = None  # LangGraph's step, and which run of a node this is

    @classmethod
    def here(cls) -> Self:
        """Call it in the caller's own thread or task."""
        context = _called("pydantic_ai._run_context", "get_current_run_context")
        owner = _called("agents.models._run_context", "get_model_run_owner")
        run_id = getattr(context, "run_id", None)
        agent_run = (run_id, None if owner is None else ref(owner))
        worker: asyncio.Task[Any] | threading.Thread = current_task() or threading.current_thread()
        return cls(ref(worker), agent_run if any(agent_run) else None, _graph_node())

    def is_other_than(self, earlier: Self) -> bool:
        """Whether `earlier` is known to be another agent. False where nothing tells."""
        if self.agent_run and earlier.agent_run:
            return self.agent_run != earlier.agent_run
        node, earlier_node = self.graph_node, earlier.graph_node
        if node and earlier_node and node != earlier_node:
            return node[0] <= earlier_node[0]  # one agent's steps only go up
        worker = earlier.worker() if earlier.worker else None
        if worker is None or earlier.worker == self.worker:
            return False
        # One agent may use a new task or thread for each request, but the last has then ended.
        return worker.is_alive() if isinstance(worker, threading.Thread) else not worker.done()


def _called(module: str, function: str) -> Any:
    found = getattr(sys.modules.get(module), function, None)
    return found() if found else None


def _graph_node() -> tuple[int, str] | None:
    module = sys.modules.get("langchain_core.runnables.config")
    variable = getattr(module, "var_child_runnable_config", None)
    metadata = ((variable.get() if variable else None) or {}).get("metadata") or {}
    step = metadata.get("langgraph_step")
    return (step, str(metadata.get("langgraph_checkpoint_ns"))) if isinstance(step, int) else None
