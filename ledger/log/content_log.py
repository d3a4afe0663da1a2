"""What the log says about a run's content: which values it names, and how each was kept."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import Self, TypeVar, get_args

from pydantic import BaseModel

from ledger.log.statements import RowChanges
from ledger.log.store import Store
from ledger.log.streams import read_stream
from projections import events as ev
from projections.chain import Record, UnreadableEvent, decode
from projections.custody import Erased, NotesErased, custody_stream, is_custody

E = TypeVar("E", bound=ev.Event)


@dataclass
class ContentLog:
    named: dict[str, int] = field(default_factory=dict)  # the event that first names each digest
    inexact: set[str] = field(default_factory=set)  # the values of every event's `inexact`
    records_inexact: bool = True  # runs of rules 1 do not
    is_erased: bool = False

    @classmethod
    def of(cls, events: Iterable[tuple[int, ev.Event]]) -> Self:
        """From numbered events of a run and of its custody."""
        log = cls()
        for version, event in events:
            if event.inexact:
                log.inexact.update(event.inexact)
            log._name(event, version)
            if type(event) is ev.RunStarted:
                log.records_inexact = event.rules >= 2
                if event.source:
                    log._name(event.source, version)
            elif type(event) is ev.StepImported:
                for tool in event.tools:
                    log._name(tool, version)
            elif type(event) is Erased:
                log.is_erased = True
        return log

    def _name(self, value: BaseModel, version: int) -> None:
        for name in _digest_fields(type(value)):
            if digest := getattr(value, name):
                self.named.setdefault(digest, version)

    @classmethod
    def of_kept_notes(cls, custody: Iterable[tuple[int, ev.Event]]) -> Self:
        """Of the review notes that outlived a run's erasure, as content of its custody stream."""
        log = cls(is_erased=True)
        for _, event in custody:
            log.inexact.update(event.inexact)
            if isinstance(event, Erased) and event.kept_notes:
                log.named, log.is_erased = dict.fromkeys(event.kept_notes.values(), 1), False
            log.is_erased |= isinstance(event, NotesErased)
        return log

    @classmethod
    def read(cls, store: Store, run_id: str) -> Self:
        if is_custody(run_id):
            return cls.of_kept_notes(readable_events(read_stream(store, run_id)))
        records = chain(read_stream(store, run_id), read_stream(store, custody_stream(run_id)))
        return cls.of(readable_events(records))


def readable_events(records: Iterable[Record]) -> Iterator[tuple[int, ev.Event]]:
    for record in records:
        with suppress(UnreadableEvent):  # the audit reports it
            yield record.version, decode(record)


def with_inexact(event: E, rows: RowChanges) -> E:
    """The event, vouching for what was put in `rows` since the last one and is not exact."""
    if not rows.inexact:
        return event
    digests, rows.inexact = tuple(rows.inexact.values()), {}
    return event.model_copy(update={"inexact": digests})


@cache
def _digest_fields(kind: type[BaseModel]) -> list[str]:
    _, mark = get_args(ev.Digest)
    return [
        name
        for name, about in kind.model_fields.items()
        if (mark in about.metadata or ev.Digest in get_args(about.annotation))
        and name != "fingerprint"  # it names no content
    ]
