"""Give content only to those who may read it, and record that they did."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from cli.console.roles import Person
from cli.console.visit import Problem
from ledger.admin.access import record_read
from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.log.actor import named_by
from ledger.log.content_access import ContentAccess

REPEAT_AFTER = timedelta(minutes=10)


class ReadRecorder:
    """A page that refreshes itself would flood the log, so not every repeat is recorded."""

    def __init__(self) -> None:
        self._recorded_at: dict[tuple[str, str, str, str], datetime] = {}
        self._lock = threading.Lock()

    @contextmanager
    def reading(
        self, context: LedgerContext, person: Person, page: str, is_allowed: bool
    ) -> Iterator[None]:
        """If the record cannot be written, this raises, so that what was read goes nowhere."""
        store, access = context.store, ContentAccess(is_allowed)
        before, store.content_access = store.content_access, access
        try:
            yield
        finally:  # an error's message can quote content too
            store.content_access = before
            if access.run_ids or access.searched_runs:
                self._record(context, person, page, access)

    def _record(
        self, context: LedgerContext, person: Person, page: str, access: ContentAccess
    ) -> None:
        now, reader = context.now(), (person.name, person.named_by, page)
        with self._lock:
            recent = self._recorded_at = {
                key: at for key, at in self._recorded_at.items() if at <= now < at + REPEAT_AFTER
            }
            # Each search is a new question, so none is a repeat.
            due = [r for r in access.run_ids if access.searched_runs or (*reader, r) not in recent]
        if not due and not access.searched_runs:
            return
        try:
            with named_by(person.named_by):
                record_read(context, sorted(due), access.searched_runs, by=person.name, page=page)
        except LedgerError as error:
            raise Problem(
                503,
                f"nothing is shown, as this read of content could not be recorded ({error}); "
                "with a database role that only reads, use: haltledger serve --read-only",
            ) from None
        if not access.searched_runs:
            with self._lock:
                self._recorded_at |= {(*reader, run_id): now for run_id in due}
