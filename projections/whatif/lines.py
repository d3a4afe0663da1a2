"""Work out batches and lines of conversation for a run whose rules did not record them.

Batches are certain, since a reply's tools are written right after it. The rest is inferred. A
request follows the reply whose results last came back. If there is none, and the latest reply was
an answer, it follows that with a new user message.
"""

from projections import events as ev
from projections.requests import LinePlace

# How the input of a `run.model_call` block is estimated. Nothing reads its conversation.
_METHODS_OF_BLOCKS = ("given", "bytes/3")


class InferredLines:
    """Give `mark` each event in order."""

    def __init__(self) -> None:
        self._followed: dict[int, int] = {}  # by each call in flight
        self._latest_reply = 0
        self._latest_answer = 0  # 0 if the latest reply asked for tools
        self._asked_by: dict[int, int] = {}  # of each tool that has no outcome
        self._with_results: list[int] = []  # the replies that no request has followed yet

    def mark(self, event: ev.Event) -> ev.Event:
        """The event with the fields that rules version 2 would have given it."""
        match event:
            case ev.StepStarted(implicit=True):
                return event.model_copy(update={"place": self._next_place()})
            case ev.ModelDispatched() if _is_in_a_conversation(event):
                place = self._next_place()
                self._followed[event.call] = self._with_results.pop() if self._with_results else 0
                return event.model_copy(update={"place": place})
            case ev.ModelFailed() if followed := self._followed.pop(event.call, 0):
                self._with_results.append(followed)  # for the retry
            case ev.ModelCompleted() if self._followed.pop(event.call, None) is not None:
                self._latest_reply = self._latest_answer = event.call
            case ev.ToolStarted(observed=True) if self._latest_reply:
                self._asked_by[event.call], self._latest_answer = self._latest_reply, 0
                return event.model_copy(update={"asked_by": self._latest_reply})
            case ev.ToolFinished() if reply := self._asked_by.pop(event.call, 0):
                others = [other for other in self._with_results if other != reply]
                self._with_results = [*others, reply]
        return event

    def _next_place(self) -> LinePlace:
        if self._with_results:
            return LinePlace(follows=self._with_results[-1])
        return LinePlace(follows=self._latest_answer, new_user_message=self._latest_answer > 0)


def _is_in_a_conversation(event: ev.ModelDispatched) -> bool:
    is_embedding = event.request.output_cap == 0
    return event.request.input_method not in _METHODS_OF_BLOCKS and not is_embedding
