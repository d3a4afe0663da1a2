"""The approvals that were open in the window, each as it stood at the window's end."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import Literal, TypedDict

from ledger.log.content import ContentReader
from ledger.log.store import Store
from ledger.queries.rows import ShownContent, ms_between, shown_content
from ledger.report.audited_run import AuditedRun, RunReference
from ledger.report.capped_list import CappedList, Listing
from ledger.report.window import Window
from projections import events as ev
from projections.actor import Actor
from projections.approval_expiry import expired_at
from projections.durations import MILLISECOND


class ApprovalRow(RunReference):
    tool: str
    effect: ev.Effect
    requested_at: datetime
    decision: Literal["approved", "skipped", "rejected", "expired", "undecided", "waiting"]
    by: str | None
    waited_ms: int
    grant_expired: bool
    decided_at: datetime | None
    actor: Actor | None
    edited: bool
    arguments: ShownContent | None  # as approved. They are content, so only on request


class Decider(TypedDict):
    by: str
    approved: int
    rejected: int
    skipped: int
    longest_ms: int
    mean_ms: int


class ApprovalsSection(Listing[ApprovalRow]):
    decisions: dict[str, int]
    deciders: Listing[Decider]


class Approvals:
    def __init__(
        self, window: Window, most_rows: int | None, now: datetime, content: Store | None
    ) -> None:
        """With `content`, the arguments of each request are read from it."""
        self._window, self._content = window, content
        self._most_rows, self._now = most_rows, now
        self._requests = CappedList[ApprovalRow](most_rows)
        self._decisions: Counter[str] = Counter()
        self._deciders: dict[str, Counter[str]] = defaultdict(Counter)

    def add(self, run: AuditedRun) -> None:
        for row in self._requests_of(run):
            self._requests.add(row, row["requested_at"])
            if row["decided_at"] and not self._window.holds(row["decided_at"]):
                continue  # only its grant's expiry is in the window
            self._decisions[row["decision"]] += 1
            if row["by"] is not None:
                own = self._deciders[row["by"]]
                own.update({"decisions": 1, row["decision"]: 1, "waited_ms": row["waited_ms"]})
                own["longest_ms"] = max(own["longest_ms"], row["waited_ms"])

    @property
    def section(self) -> ApprovalsSection:
        deciders = CappedList[Decider](self._most_rows)
        for by, own in self._deciders.items():
            row: Decider = {
                "by": by,
                "approved": own["approved"],
                "rejected": own["rejected"],
                "skipped": own["skipped"],
                "longest_ms": own["longest_ms"],
                "mean_ms": own["waited_ms"] // own["decisions"],
            }
            deciders.add(row, own["decisions"])
        decisions = dict(self._decisions.most_common())
        return {"decisions": decisions, "deciders": deciders.listing, **self._requests.listing}

    def _requests_of(self, run: AuditedRun) -> Iterator[ApprovalRow]:
        decisions: dict[int, list[ev.ApprovalDecided]] = defaultdict(list)
        for _, event in run.entries:
            if isinstance(event, ev.ApprovalDecided):
                decisions[event.approval].append(event)
        for _, event in run.entries:
            if isinstance(event, ev.ApprovalRequested) and (
                row := self._request(run, event, decisions[event.approval])
            ):
                yield row

    def _request(
        self, run: AuditedRun, asked: ev.ApprovalRequested, decisions: list[ev.ApprovalDecided]
    ) -> ApprovalRow | None:
        window, finished = self._window, run.state.finished
        # Whoever came too late did not decide it.
        answer = next((each for each in decisions if each.decision != "expired"), None)
        expiry = self._expiry(run, asked, answer, decisions)
        if expiry and not window.ends_after(expiry):
            expiry = None
        row: ApprovalRow = {
            **run.named,
            "tool": asked.name,
            "effect": asked.effect,
            "requested_at": asked.at,
            "decision": "waiting",
            "by": None,
            "waited_ms": 0,
            "grant_expired": False,
            "decided_at": None,
            "actor": None,
            "edited": False,
            "arguments": None,
        }
        arguments = asked.arguments
        if answer and window.ends_after(answer.at):
            row["decision"], row["decided_at"] = answer.decision, answer.at
            row["by"], row["actor"], row["grant_expired"] = answer.by, answer.actor, bool(expiry)
            row["edited"], arguments = answer.arguments is not None, answer.arguments or arguments
        elif expiry:
            row["decision"], row["decided_at"] = "expired", expiry
        elif finished and window.ends_after(finished.at):
            row["decision"], row["decided_at"] = "undecided", finished.at
        if not window.overlaps(asked.at, expiry or row["decided_at"]):
            return None
        end = row["decided_at"] or min(self._now, window.until or self._now)
        row["waited_ms"] = ms_between(asked.at, end)
        if self._content:
            row["arguments"] = shown_content(ContentReader(self._content, run.id), arguments)
        return row

    def _expiry(
        self,
        run: AuditedRun,
        asked: ev.ApprovalRequested,
        answer: ev.ApprovalDecided | None,
        decisions: list[ev.ApprovalDecided],
    ) -> datetime | None:
        """When its time ran out. The log says so only once someone has touched the run."""
        for each in decisions:
            if each.decision == "expired":
                ttl_ms = each.expiry.value if each.expiry else None
                return (answer or asked).at + ttl_ms * MILLISECOND if ttl_ms else each.at
        latest = run.state.approval_state.approval
        is_latest = latest is not None and latest.requested.approval == asked.approval
        return expired_at(run.state, self._now) if is_latest else None
