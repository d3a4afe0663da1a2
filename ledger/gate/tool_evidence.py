"""Whether a tool call that never reached the gate can have run, or was the model's final answer.

A name proves nothing: an undecorated function or another process may serve the same one.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from ledger.declared_tools import DeclaredTools, decorated_in_process, unclaimed_entries
from ledger.frameworks.tools import (
    Handling,
    handling_by_agent,
    handlings_in_process,
    may_miss_tools,
)
from ledger.log.json_value import to_json
from ledger.providers.base import dig

# The frameworks' own words in place of a result.
_REJECTION = re.compile(
    r"User rejected the tool call for `|Tool execution was not approved\.$"
    r"|The tool call was denied\.$|Tool not executed - a final result was already processed\.$"
)
_ANSWER_TAKEN = re.compile(r"Final result processed\.|Returning structured response: ")
_PYDANTIC_AI_ANSWER = "The final response which ends this conversation"
_REMEMBERED_ANSWERS = 1024

_answers_by_definition: dict[int, bool] = {}

# What runs a name: surely a decorated function, by the user's word alone, perhaps, or no such one.
Server = Literal["decorated", "declared", "unsure", "other"]


class Offer(NamedTuple):
    """The tools that one request offered."""

    body: Mapping[str, Any] = {}
    agents_tools: Mapping[str, Any] | None = None  # see `tools_of_calling_agent`
    is_by_an_agent: bool = False  # see `is_an_agent_calling`

    def answer_kind(self, name: str) -> Literal["known", "presumed"] | None:
        """Whether a call of this name is the final answer, and whether a framework says so."""
        if self.agents_tools and name in self.agents_tools:
            return "known" if handling_by_agent(self.agents_tools[name]) == "answer" else None
        choice, tools = self.body.get("tool_choice"), self.body.get("tools")
        mode = choice.get("type") if isinstance(choice, dict) else choice
        is_named = _name_in(choice) == name
        if not (is_named or mode in ("required", "any")) or not isinstance(tools, list):
            return None
        definition = next((tool for tool in tools if _name_in(tool) == name), None)
        if definition is None:
            return None
        if _description_in(definition) == _PYDANTIC_AI_ANSWER:  # also from another process
            return "known"
        key = hash((is_named, to_json(definition).data))
        if (is_answer := _answers_by_definition.get(key)) is None:
            handlings = handlings_in_process(name)
            is_answer = handlings == {"answer"} or (is_named and not handlings)
            if len(_answers_by_definition) >= _REMEMBERED_ANSWERS:
                _answers_by_definition.clear()
            _answers_by_definition[key] = is_answer
        if not is_answer:
            return None
        return "presumed" if is_named else "known"


class ToolServers:
    """What runs each of the names that one run's model asks for."""

    def __init__(self, declared: DeclaredTools) -> None:
        self._declared = declared  # the functions that the run's own ledger decorated
        self._handlings: dict[str, set[Handling]] = {}
        self.entered: set[str] = set()

    def is_declared(self, name: str) -> bool:
        return name in self.entered or name in self._declared

    def runs_only_in_a_run(self, name: str) -> bool:
        """Whether no call of this name can have run between two turns, unseen."""
        server = self.of(name, Offer(), unclaimed_entries[name])
        return self.is_declared(name) and server in ("decorated", "declared")

    def of(self, name: str, offer: Offer, unclaimed_before: int) -> Server:
        if not (name in self.entered or name in decorated_in_process):
            return "other"
        if offer.agents_tools and name in offer.agents_tools:
            handlings, may_miss = {handling_by_agent(offer.agents_tools[name])}, False
            is_run_by_its_framework = True
        else:
            is_run_by_its_framework = offer.is_by_an_agent
            if name not in self._handlings:
                self._handlings[name] = handlings_in_process(name)
            handlings, may_miss = self._handlings[name], may_miss_tools()
        if "decorated" not in handlings and (handlings or not self.is_declared(name)):
            return "other"
        if may_miss or len(handlings) > 1 or unclaimed_entries[name] != unclaimed_before:
            return "unsure"
        if handlings and is_run_by_its_framework:
            return "decorated"
        # The application's own loop may have another function of that name.
        return "declared" if self.is_declared(name) else "unsure"


def reads_as_rejection(content: object) -> bool:
    return isinstance(content, str) and _REJECTION.match(content) is not None


def reads_as_answer_taken(content: object) -> bool:
    return isinstance(content, str) and _ANSWER_TAKEN.match(content) is not None


def _description_in(definition: object) -> object:
    return dig(definition, "function", "description") or dig(definition, "description")


def _name_in(entry: object) -> object:
    """The name in a tool's definition or in a tool choice, in any provider's format."""
    if not isinstance(entry, dict):
        return None
    function = entry.get("function")
    return (function if isinstance(function, dict) else entry).get("name")
