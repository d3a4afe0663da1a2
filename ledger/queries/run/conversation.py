"""A run's conversation, a stretch at a time. Only the content of that stretch is parsed."""

from ledger.queries.rows import ShownContent
from ledger.queries.run.happenings import Attempt, happenings_by_step
from ledger.queries.run.history import History
from ledger.queries.run.imported import ImportedItem, describe_import
from ledger.queries.run.timeline import TimelineItem, describe_happening
from projections.calls import ToolCall
from projections.events import PolicyDecided, TurnStarted


class Conversation:
    """Each item has a number: its event's version, or in an imported run its place from 1."""

    def __init__(self, history: History) -> None:
        self._history = history
        source = history.state.started.source
        self._imported = describe_import(history, source)["timeline"] if source else []
        groups = [] if source else happenings_by_step(history)
        self._happenings = [each for group in groups for each in group]
        versions = [each.version for each in self._happenings]
        self.numbers = versions or list(range(1, len(self._imported) + 1))

    def number_at(self, version: int) -> int | None:
        """The item that an event belongs to, or else the latest before it."""
        for each in self._happenings:
            match each.what:
                case Attempt(figures=call) if call["outcome_version"] == version:
                    return each.version
                case ToolCall() as tool if version in (
                    tool.finished_version,
                    tool.returned_version,
                ):
                    return each.version
        return max((e.version for e in self._happenings if e.version <= version), default=None)

    def items(self, start: int, count: int) -> list[tuple[int, TimelineItem | ImportedItem]]:
        places = range(len(self.numbers))[start : start + count]
        return [(self.numbers[place], self._item(place)) for place in places]

    def _item(self, place: int) -> TimelineItem | ImportedItem:
        if self._imported:
            return self._imported[place]
        item = describe_happening(self._history, self._happenings[place], is_new_prompt=True)
        # After a tool, a request mostly adds only that tool's result, which is shown already.
        is_new = item["kind"] != "model_call" or _is_from_a_user(item["prompt"])
        if item["kind"] == "model_call" and not is_new and self._follows_a_tool(place):
            item["prompt"] = None
        return item

    def _follows_a_tool(self, place: int) -> bool:
        for earlier in reversed(range(place)):
            if isinstance(what := self._happenings[earlier].what, Attempt | TurnStarted):
                return False
            if isinstance(what, ToolCall | PolicyDecided):
                return True
        return False


def _is_from_a_user(prompt: ShownContent | None) -> bool:
    match message := prompt["value"] if prompt else None:
        case {"input": [*_, last]}:
            message = last
    match message:
        case {"role": "user", "content": str() | [*_, {"text": str()}]}:
            return True
        case {"role": "user", "parts": [*_, {"text": str()}]}:
            return True
    return False
