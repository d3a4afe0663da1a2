"""What a run did: the answer that `show` prints."""

from datetime import datetime
from typing import final

from ledger.queries.custody import CustodyRecord, describe_custody, read_custody
from ledger.queries.run.approvals import (
    ApprovalRequest,
    Intervention,
    intervention,
    stop_detail,
    waiting_for,
)
from ledger.queries.run.history import History
from ledger.queries.run.imported import ImportDescription, describe_import
from ledger.queries.run.loose_ends import LooseEnds, loose_ends
from ledger.queries.run.sub_runs import NamedRun, Tree, ancestors, tree
from ledger.queries.run.summary import RunSummary, summarise
from ledger.queries.run.timeline import TimelineItem, timeline


@final
class ShownRun(RunSummary, LooseEnds, CustodyRecord):
    ancestors: list[NamedRun]
    tree: Tree | None
    detail: str | None
    intervention: Intervention | None
    waiting_for: ApprovalRequest | None
    timeline: list[TimelineItem]


@final
class ShownImport(ImportDescription, CustodyRecord):
    """Only an imported run has the key `format`."""


def show_history(history: History, now: datetime) -> ShownRun | ShownImport:
    custody = describe_custody(history.store, read_custody(history.store, history.run_id))
    if source := history.state.started.source:
        imported: ShownImport = {**describe_import(history, source), **custody}
        return imported
    shown: ShownRun = {
        **summarise(history),
        "ancestors": ancestors(history),
        "tree": tree(history),
        "detail": stop_detail(history),
        "intervention": intervention(history),
        "waiting_for": waiting_for(history, now),
        "timeline": list(timeline(history)),
        **loose_ends(history, now),
        **custody,
    }
    return shown
