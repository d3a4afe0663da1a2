"""Gather one user's data, to answer their request for it.

Only what is listed here goes in. So operators' names and notes, the figures of shared budgets and
other users' runs stay out.
"""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import Any, TypedDict

from ledger.admin.erase_plan import runs_of_user
from ledger.admin.others_data import Masker, outputs_of
from ledger.errors import LedgerError
from ledger.log.store import Store
from ledger.queries.content.envelope import NOT_COMPARED, without
from ledger.queries.content.named import Kind, named_values
from ledger.queries.content.requests import Numbering, fields_of
from ledger.queries.custody import read_custody
from ledger.queries.run.history import History, read_history
from projections import events as ev

_SOUND_FORMS = ("exact", "repr", "redacted", "cut", "missing")


class DisclosedItem(TypedDict):
    at: datetime
    kind: str
    tool: str | None
    form: str
    value: Any


class DisclosedRun(TypedDict):
    id: str
    name: str
    parent_id: str | None  # only where that run is the user's too
    started_at: datetime
    status: str
    reason: str | None
    tags: dict[str, str]
    erased_at: datetime | None
    items: list[DisclosedItem]


class DisclosureTotals(TypedDict):
    runs: int
    withheld_passages: int
    other_users_sub_runs: list[str]
    damaged: list[str]


class Disclosure:
    """One user's runs, read one at a time. `totals` is complete once they have all been read."""

    def __init__(self, store: Store, user: str) -> None:
        self._store, self._masker = store, Masker(store, user)
        self.run_ids, doubtful = runs_of_user(store, user)
        self._own, self._damaged, self._foreign = set(self.run_ids), set(doubtful), set[str]()

    def runs(self) -> Iterator[DisclosedRun]:
        return (self._run(read_history(self._store, run_id)) for run_id in self.run_ids)

    def totals(self) -> DisclosureTotals:
        return {
            "runs": len(self.run_ids),
            "withheld_passages": self._masker.count,
            "other_users_sub_runs": sorted(self._foreign),
            "damaged": sorted(self._damaged),
        }

    def _run(self, history: History) -> DisclosedRun:
        started, finished = history.state.started, history.state.finished
        erasure = read_custody(self._store, history.run_id).state.erasure
        if history.findings:
            self._damaged.add(history.run_id)
        parent = next(iter(started.ancestors), None)
        return {
            "id": history.run_id,
            "name": self._masker.masked(started.name),
            "parent_id": parent if parent in self._own else None,
            "started_at": started.at,
            "status": history.status,
            "reason": finished.reason if finished else None,
            "tags": self._masker.masked(dict(started.tags)),
            "erased_at": erasure.at if erasure else None,
            "items": [] if erasure else list(self._items(history)),
        }

    def _items(self, history: History) -> Iterator[DisclosedItem]:
        named: dict[int, list[tuple[Kind, str]]] = {}
        for version, kind, digest in named_values(history.entries):
            named.setdefault(version, []).append((kind, digest))
        foreign_texts, tools, requests = set[str](), dict[int, str](), _Requests()
        for version, event in history.entries:
            tool = None
            match event:
                case ev.ChildStarted():
                    foreign_texts.update(self._foreign_texts(event.run_id))
                case ev.ToolStarted():
                    tool = tools[event.call] = event.name
                case ev.ToolFinished() | ev.ToolReturned() | ev.ToolEntered() | ev.ToolPaused():
                    tool = tools.get(event.call)
                case ev.ProposedCall():
                    tool = event.name
            if decision := _decision(event):
                yield DisclosedItem(
                    at=event.at, kind="decision", tool=tool, form="exact", value=decision
                )
            for kind, digest in named.get(version, ()):
                if kind == "note" and isinstance(event, ev.RunFinished | ev.ApprovalDecided):
                    continue  # an operator's
                content = history.content(digest)
                form, value = content["form"], content["value"]
                if form not in _SOUND_FORMS:
                    self._damaged.add(history.run_id)
                elif kind in ("prompt", "reply") and value is not None:
                    value = without(
                        NOT_COMPARED, requests.news(value) if kind == "prompt" else value
                    )
                value = self._masker.masked(value, foreign_texts)
                at = (isinstance(event, ev.StepImported) and event.started_at) or event.at
                yield {"at": at, "kind": kind, "tool": tool, "form": form, "value": value}

    def _foreign_texts(self, sub_run: str) -> Iterator[str]:
        """What a sub-run may have brought into its parent that is not about this user."""
        try:
            history = read_history(self._store, sub_run)
        except LedgerError:
            self._damaged.add(sub_run)
            return
        if (halt := history.state.halt) and halt.window_ms:
            yield halt.detail  # it has the spend of everybody who shares the limit
        if sub_run not in self._own:
            self._foreign.add(sub_run)
            yield from outputs_of(history)


class _Requests:
    """Cuts each request down to what the one before it did not have."""

    def __init__(self) -> None:
        self._numbering, self._last = Numbering(), Counter[int]()

    def news(self, request: Any) -> list[Any]:
        parts = [
            part
            for name, field in fields_of(request).items()
            if name != "tools"
            for part in (field if isinstance(field, list) else [{name: field} if name else field])
        ]
        numbers = list(map(self._numbering.of, parts))
        left, self._last = self._last, Counter(numbers)
        news = []
        for number, part in zip(numbers, parts, strict=True):
            left[number] -= 1
            if left[number] < 0:
                news.append(part)
        return news


def _decision(event: ev.Event) -> str | None:
    match event:
        case ev.PolicyDecided():
            return f"The policy decided: {event.decision.replace('_', ' ')}."
        case ev.ApprovalRequested():
            return "A person was asked to approve this."
        case ev.ApprovalDecided(decision="expired"):
            return "The request for approval expired."
        case ev.ApprovalDecided():
            return f"A person {event.decision} it."
    return None
