"""A run's successful tool calls, kept for `Halted.partial` in little memory.

The log cannot serve, as it may withhold, redact or cut content, and `partial` is exact. So all but
the latest go to a temporary file, encrypted with a key that only this process has.
"""

import mmap
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain, takewhile
from typing import NamedTuple

from ledger.errors import Observation
from ledger.gate.call_results import ToolReturn
from ledger.log.json_value import JsonValue
from projections import events as ev
from projections.calls import Calls

MAX_BYTES_IN_MEMORY = 4 * 2**20
_NONCE_BYTES = 12


class _Success(NamedTuple):
    """One successful tool call."""

    tool: str
    arguments: JsonValue
    result: JsonValue


class _TemporaryFile:
    """Only the process that made it writes to it. A forked child can read it."""

    def __init__(self) -> None:
        # Imported here, so that a run with small results does not pay for it.
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self.pid, self._cipher = os.getpid(), AESGCM(AESGCM.generate_key(256))
        self._file = tempfile.TemporaryFile(prefix="haltledger-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, successes: list[_Success]) -> Callable[[], list[_Success]]:
        """Return the function that reads them back."""
        nonce, start = os.urandom(_NONCE_BYTES), self._file.tell()
        sealed = self._cipher.encrypt(nonce, pickle.dumps(successes), None)
        if self._file.write(sealed) != len(sealed):
            raise OSError("the disk is full")
        stop = start + len(sealed)

        def read() -> list[_Success]:
            # A map has no file position for the two sides of a fork to share.
            with mmap.mmap(self._file.fileno(), stop, access=mmap.ACCESS_READ) as data:
                plain = self._cipher.decrypt(nonce, data[start:stop], None)
            read_back: list[_Success] = pickle.loads(plain)
            return read_back

        return read


class PartialResults:
    """What a run's tools have returned so far, in the order that they finished."""

    def __init__(self) -> None:
        self._file: _TemporaryFile | None = None
        # One value, so that a reader on another thread sees both parts as of one moment.
        self._parts: tuple[tuple[Callable[[], list[_Success]], ...], list[_Success]] = (), []
        self._bytes_in_memory = 0

    @classmethod
    def from_log(
        cls, events: Iterable[ev.Event], read: Callable[[str], JsonValue], after: int = 0
    ) -> "PartialResults":
        """What the run had kept since the version `after`. `read` looks up a digest."""
        results, calls = cls(), Calls()
        listed = list(events)
        reopened = max(
            (n for n, e in enumerate(listed) if isinstance(e, ev.RunReopened)), default=0
        )
        since = takewhile(lambda event: not isinstance(event, ev.RunFinished), listed[reopened:])
        for version, event in enumerate(chain(listed[:reopened], since), start=1):
            calls.take(version, event)
            if isinstance(event, ev.ToolFinished) and not event.unconfirmed and version > after:
                tool = calls.tools[event.call]
                returned = ToolReturn(event.outcome, read(event.result))
                results.add(tool.started.name, read(tool.arguments), returned)
        return results

    def add(self, tool: str, arguments: JsonValue, returned: ToolReturn) -> None:
        """Note a tool call that has finished. Only a success is kept."""
        if returned.outcome != "tool_result" or returned.unconfirmed:
            return
        success = _Success(tool, arguments, returned.result)
        on_disk, in_memory = self._parts
        in_memory.append(success)
        self._bytes_in_memory += len(success.arguments.data) + len(success.result.data)
        if self._bytes_in_memory > MAX_BYTES_IN_MEMORY:
            self._bytes_in_memory = 0
            with suppress(OSError):  # with no room on disk, they stay in memory
                if self._file is None or self._file.pid != os.getpid():
                    self._file = _TemporaryFile()
                self._parts = (*on_disk, self._file.write(in_memory)), []

    def so_far(self) -> list[Observation] | Callable[[], list[Observation]]:
        """The calls made up to now, or if some are on disk, a function that reads them back."""
        on_disk, in_memory = self._parts
        latest = in_memory.copy()

        def read_back() -> list[Observation]:
            return [
                Observation(tool, arguments.value(), "tool_result", result.value())
                for part in chain((read() for read in on_disk), [latest])
                for tool, arguments, result in part
            ]

        return read_back if on_disk else read_back()
