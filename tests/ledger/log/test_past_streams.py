"""Other streams are read about once, in whatever order their versions are asked for."""

from contextlib import ExitStack, closing
from contextvars import copy_context
from random import Random

import pytest

from ledger import Budget, Ledger
from ledger.log import past_streams
from ledger.log.connect import open_store
from ledger.log.past_streams import PastStreams
from ledger.log.streams import read_events
from ledger.queries.audit import audit_ledger
from ledger.queries.selection import RunFilter
from projections.shared.audit import UnreadableStream
from projections.state import fold
from tests.cli.scenes import ask
from tests.conftest import PRICES


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A store, and a parent whose 40 sub-runs took turns under one budget."""
    db = tmp_path_factory.mktemp("family") / "runs.db"
    with Ledger(db, prices=PRICES) as book:
        book.set_budget(Budget("all", max_cost=100, window="1h"), by="dana")
        with book.run("batch") as parent, ExitStack() as stack:
            children = []
            for _ in range(40):
                context, block = copy_context(), book.run("item", parent=parent)
                children.append((context, context.run(block.__enter__)))
                stack.callback(context.run, block.__exit__, None, None, None)
            for context, child in children * 2:
                context.run(ask, child)
    with closing(open_store(db, "read")) as store:
        yield store, parent.id


def test_an_audit_of_interleaved_sub_runs_folds_each_event_once_more(family, monkeypatch):
    folded, apply = [], past_streams.apply
    monkeypatch.setattr(past_streams, "apply", lambda *each: (folded.append(1), apply(*each)))

    findings, totals = audit_ledger(family[0], [], RunFilter())

    assert (list(findings), totals.confirmed) == ([], 41)
    assert 0 < len(folded) < totals.events


def test_any_order_gives_the_same_states_however_little_is_kept(family, monkeypatch):
    monkeypatch.setattr(past_streams, "_KEPT_RECORDS", 64)
    monkeypatch.setattr(past_streams, "_KEPT_BLOCK_ENDS", 1)
    (store, parent), streams = family, PastStreams(family[0])
    events = [event for _, event in read_events(store, parent)]

    for version in [*Random(1).sample(range(1, len(events)), 20), 64, 65, 128, len(events)]:
        assert streams.run(parent, version) == fold(events[:version])
    for version in 0, len(events) + 1, 2**63 - 2:
        with pytest.raises(UnreadableStream, match=f"has no event {version}"):
            streams.run(parent, version)
