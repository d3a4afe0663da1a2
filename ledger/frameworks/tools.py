"""What an agent framework would do with a tool's name, read from the framework's own objects."""

import inspect
import sys
from collections.abc import Mapping
from itertools import chain
from typing import Any, Literal

from ledger.frameworks.instances import Instances, instances_of

# Runs a decorated function, runs anything else, or takes the arguments as the final answer.
Handling = Literal["decorated", "undecorated", "answer"]

_TOOL_CLASSES = {"langchain_core.tools.base": "BaseTool", "agents.tool": "FunctionTool"}
_REVIEW_CLASSES = {
    "langchain.agents.middleware.human_in_the_loop": "HumanInTheLoopMiddleware",
    "agents.tool": "FunctionTool",
}


def tools_of_calling_agent() -> Mapping[str, Any] | None:
    """The tools of the pydantic-ai agent that is making a request, if one is."""
    module = sys.modules.get("pydantic_ai._run_context")
    context = module.get_current_run_context() if module else None
    return getattr(getattr(context, "tool_manager", None), "tools", None)


def is_an_agent_calling() -> bool:
    """Whether a request comes from within LangChain or the Agents SDK, which then run its tools."""
    langchain, agents = map(sys.modules.get, ("langchain_core.runnables.config", "agents.tracing"))
    return bool(
        (langchain and langchain.var_child_runnable_config.get())
        or (agents and agents.get_current_trace())
    )


def handling_by_agent(tool: Any) -> Handling:
    """How pydantic-ai handles one of `tools_of_calling_agent`."""
    if tool.tool_def.kind == "output":
        return "answer"
    while hasattr(tool, "source_tool"):  # toolsets that are combined wrap their tools
        tool = tool.source_tool
    schema = getattr(getattr(tool, "call_func", None), "__self__", None)
    return _handling_by(getattr(schema, "function", None))


def watch_tools() -> None:
    """Begin to follow the tools of the frameworks that are loaded, ahead of any `gc.freeze()`."""
    _loaded(_TOOL_CLASSES)
    _loaded(_REVIEW_CLASSES)


def handlings_in_process(name: str) -> set[Handling]:
    """How each tool of this name in LangChain and the Agents SDK is handled.

    They do not say which agent calls, so any of their tools may be the one.
    """
    tools = chain.from_iterable(_loaded(_TOOL_CLASSES))
    return {_handling_of(tool) for tool in tools if getattr(tool, "name", None) == name}


def may_miss_tools() -> bool:
    """Whether there can be tools that `handlings_in_process` does not see."""
    return not all(instances.is_complete for instances in _loaded(_TOOL_CLASSES))


def needs_review(name: str, agents_tools: Mapping[str, Any] | None) -> bool:
    """Whether a framework asks a person before it runs this tool."""
    if agents_tools and name in agents_tools:
        return bool(agents_tools[name].tool_def.kind == "unapproved")
    return any(
        name in getattr(found, "interrupt_on", ())
        or (getattr(found, "needs_approval", False) and found.name == name)
        for found in chain.from_iterable(_loaded(_REVIEW_CLASSES))
    )


def _loaded(classes_by_module: Mapping[str, str]) -> list[Instances]:
    loaded = (getattr(sys.modules.get(m), kind, None) for m, kind in classes_by_module.items())
    return [instances_of(base) for base in loaded if base is not None]


def running_call_id() -> str | None:
    """The model's id for the call that a framework is running in this stack, if it shows one."""
    frame = inspect.currentframe()
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package == "langchain_core" and (call_id := frame.f_locals.get("tool_call_id")):
            return str(call_id)
        frame = frame.f_back
    module = sys.modules.get("pydantic_ai._run_context")
    return getattr(module and module.get_current_run_context(), "tool_call_id", None)


def _handling_of(tool: Any) -> Handling:
    functions = [getattr(tool, field, None) for field in ("func", "coroutine", "__wrapped__")]
    if type(tool).__name__ == "StructuredTool" and not any(functions):
        return "answer"  # LangChain's ToolStrategy gives a schema, and nothing to run
    handlings = {_handling_by(function) for function in functions if function}
    return "decorated" if handlings == {"decorated"} else "undecorated"


def _handling_by(function: object) -> Handling:
    return "decorated" if hasattr(function, "haltledger_tool") else "undecorated"
