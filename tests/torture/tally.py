"""What really happened, written down outside the ledger."""

import json
import resource
import threading
from collections import Counter
from pathlib import Path

_UNLIMITED = resource.getrlimit(resource.RLIMIT_FSIZE)


class Tally:
    """Each note is one write to an O_APPEND file, so processes share it and a kill loses none."""

    def __init__(self, path):
        self.path, self._lock, self._size_limit = Path(path), threading.RLock(), None
        self.path.touch()

    def note(self, *words):
        with self._lock:
            limit_bytes = self._size_limit
            self.limit_other_files(None)
            with self.path.open("ab", buffering=0) as file:
                # A kill can tear a write that spans two pages, so each note begins its own line.
                file.write(b"\n" + json.dumps(words).encode())
            self.limit_other_files(limit_bytes)

    def limit_other_files(self, limit_bytes):
        """Make this process's writes fail beyond that offset in any file but the tally."""
        with self._lock:
            self._size_limit = limit_bytes
            limits = _UNLIMITED if limit_bytes is None else (limit_bytes, _UNLIMITED[1])
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    def notes(self, *kinds):
        """The notes of these kinds, in the order in which they were made."""
        starts = tuple(f'["{kind}", ' for kind in kinds)
        lines = self.path.read_text().splitlines()
        return [json.loads(x) for x in lines if x.startswith(starts) and x.endswith("]")]

    def count(self, kind):
        """How often each note of this kind was made."""
        return Counter(tuple(note[1:]) for note in self.notes(kind))

    def use_in_child(self):
        self._lock = threading.RLock()  # another thread may have held it at the fork
