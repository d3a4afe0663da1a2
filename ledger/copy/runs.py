"""Copy a batch of runs in one transaction, with their content, custody and meters."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, nullcontext

from ledger.copy.custody import (
    CustodyChange,
    carry,
    custody_statements,
    erasure_stage,
    forget_user_of,
)
from ledger.copy.heads import COPY_LOCK, add_row, inserts, read_heads
from ledger.copy.outcome import Copied, Refusal
from ledger.copy.plan import CopyContext, Plan
from ledger.copy.source_copy import SourceCopy
from ledger.evidence.content_check import named_content
from ledger.log.batches import batches, pause_afterwards
from ledger.log.digests import add_user_secret
from ledger.log.rebuild import derive_rows
from ledger.log.statements import Statement
from ledger.log.store import Store
from ledger.log.streams import read_short_streams, read_stream
from ledger.queries.logged_runs import LoggedRun
from projections.custody import custody_stream

_CHUNK_STATEMENTS, _CHUNK_BYTES = 1_000, 8 * 2**20


def copy_runs(context: CopyContext, run_ids: Sequence[str], result: Copied) -> list[str]:
    """Copy what differs. Return the runs that only the target has erased."""
    streams = [*run_ids, *map(custody_stream, run_ids)]
    while True:
        theirs, ours = read_heads(context.source, streams), read_heads(context.target, streams)
        differing = [
            run for run in run_ids if any(theirs[s] != ours[s] for s in (run, custody_stream(run)))
        ]
        if not differing:
            return []
        refused_before = set(context.refused)
        with closing(SourceCopy(context.source)) as source_copy:
            batch = _Batch(context, source_copy, differing)
            if batch.commit(result):
                return batch.erased_in_target_only()
        # Another writer came between, so what looked like a conflict may be none.
        for run in set(context.refused) - refused_before:
            del context.refused[run]


class _Batch:
    def __init__(
        self, context: CopyContext, source_copy: SourceCopy, run_ids: Sequence[str]
    ) -> None:
        self._context, self._source_copy, self._plan = (
            context,
            source_copy,
            Plan(context, source_copy),
        )
        self._custody: dict[str, CustodyChange] = {}
        plan = self._plan
        plan.load(run_ids)
        self._carry_custody(run_ids, with_reviews=True)
        for run in run_ids:
            plan.add(run)
        self._carry_custody([run for run in plan.runs if run not in run_ids], with_reviews=True)
        # A hold or an erasure binds the target's run even where its new events cannot come.
        refused = [run for run in run_ids if run not in plan.runs]
        for run in refused:
            self._custody.pop(run, None)
        present = [run for run in refused if plan.target_heads[run].version]
        self._carry_custody(present, with_reviews=False)
        self._grown = [
            run for run, head in plan.runs.items() if head.version > plan.target_heads[run].version
        ]

    def commit(self, result: Copied) -> bool:
        """False if the target has changed since the plan, and then nothing is written."""
        target, plan, heads = self._context.target, self._plan, self._plan.target_heads
        runs = {*self._grown, *(run for run, each in self._custody.items() if each.records)}
        relied_on = [*self._grown, *map(custody_stream, runs)]
        relied_on += (stream for stream in heads if stream.startswith(("budget:", "breaker:")))
        present = [run for run in runs if heads[run].version]
        # A new stream needs no lock: its first version can be written only once.
        locks = [*present, *map(custody_stream, present)]
        locks += (stream for stream in plan.meters if heads[stream].version)

        def write() -> bool:
            for streams in batches(locks):  # one statement can take only so many
                with target.locked(*streams):
                    pass  # a lock lasts as long as the transaction
            if read_heads(target, relied_on) != {stream: heads[stream] for stream in relied_on}:
                return False
            for chunk in _chunks(self._statements(runs)):
                target.execute(chunk)
            for run in erased:
                forget_user_of(target, run)
            return True

        if not runs:
            return True
        erased = [run for run in present if run in self._custody and self._custody[run].erases]
        with nullcontext() if target.has_server else pause_afterwards():
            if not target.transact([COPY_LOCK], write):
                return False
        result["new"] += len(runs) - len(present)
        result["extended"] += len(present)
        result["erased_in_target"] += erased
        result["events"] += sum(len(each.records) for each in self._custody.values()) + sum(
            max(0, head.version - heads[stream].version)
            for stream, head in (plan.runs | plan.meters).items()
        )
        return True

    def erased_in_target_only(self) -> list[str]:
        for run, carried in self._custody.items():
            if carried.is_stopped_by_hold:
                detail = "the source erased it and the target holds it, so its content stays there"
                self._context.held[run] = Refusal("held", f"{detail} until the hold is released")
        return [
            run
            for run, carried in self._custody.items()
            if erasure_stage(carried.after) > erasure_stage(carried.giver)
        ]

    def _carry_custody(self, run_ids: Sequence[str], *, with_reviews: bool) -> None:
        for batch in batches(run_ids):
            streams = list(map(custody_stream, batch))
            given = read_short_streams(self._source_copy, streams)
            own = read_short_streams(self._context.target, streams)
            for run, stream in zip(batch, streams, strict=True):
                try:
                    carried = carry(run, given[stream], own[stream], with_reviews=with_reviews)
                except Refusal as refusal:
                    self._context.refused[run] = refusal
                else:
                    self._custody[run] = carried

    def _statements(self, run_ids: Iterable[str]) -> Iterator[Statement]:
        source_copy, plan, grown = self._source_copy, self._plan, set(self._grown)
        for run_id in sorted(run_ids):
            carried = self._custody[run_id]
            run = LoggedRun(source_copy, run_id, read_stream(source_copy, run_id))
            if run_id in grown:
                yield from inserts(run.records[plan.target_heads[run_id].version :])
                yield from derive_rows(source_copy, run_id)
            if carried.after.erasure:
                yield Statement("UPDATE run_rows SET user_id = NULL WHERE id = ?", (run_id,))
            yield from custody_statements(source_copy, carried)
            if run_id in plan.runs and carried.after.has_content:
                yield from self._user_statements(run)
            if run_id in plan.runs and not carried.after.erasure:
                yield from self._content_statements(run)
        for stream, head in plan.meters.items():
            after = plan.target_heads[stream].version
            yield from inserts(read_stream(self._context.source, stream, after, head.version))

    def _user_statements(self, run: LoggedRun) -> Iterator[Statement]:
        sql = "SELECT owner, secret, user_key FROM secrets WHERE user_key = ?"
        for row in self._source_copy.select(sql, (run.started.user_key,)):
            yield from add_user_secret(*row)

    def _content_statements(self, run: LoggedRun) -> Iterator[Statement]:
        source_copy: Store = self._source_copy
        for row in source_copy.select("SELECT * FROM secrets WHERE owner = ?", (run.id,)):
            yield add_row("secrets", row)
        records = [*run.records, *read_stream(source_copy, custody_stream(run.id))]
        for value in named_content(source_copy, run.id, records):
            yield add_row("content", (run.id, *value))
        for row in source_copy.select("SELECT * FROM run_keys WHERE run_id = ?", (run.id,)):
            yield add_row("run_keys", row)
        if source_copy.ledger_id == self._context.target.ledger_id:  # which keys these digests
            for row in source_copy.select("SELECT * FROM prompt_sizes WHERE run_id = ?", (run.id,)):
                yield add_row("prompt_sizes", row)


def _chunks(statements: Iterable[Statement]) -> Iterator[list[Statement]]:
    chunk, size = list[Statement](), 0
    for statement in statements:
        chunk.append(statement)
        size += sum(len(value) for value in statement.parameters if isinstance(value, bytes))
        if len(chunk) >= _CHUNK_STATEMENTS or size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    yield chunk
