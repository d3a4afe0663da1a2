"""The upstreams that one proxy serves, each below a name.

An agent that a script starts has settings that nobody has read yet. Its shim, another process,
therefore adds upstreams later, as files in a folder that only the user can open.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import httpx2

from ledger.errors import LedgerError
from ledger.proxy.upstreams import Upstream

FOLDER_PREFIX = "haltledger-exec-"
_ADDED_NAME = re.compile(r"\w+\.[0-9a-f]{12}")


class Routes(Mapping[str, Upstream]):
    """A name is a provider's, or that with a dot and a hash of the upstream."""

    def __init__(self, url: str, folder: Path, known: Mapping[str, Upstream]) -> None:
        self.url, self.folder, self._known = url, folder, dict(known)

    def add(self, provider: str, upstream: Upstream) -> str:
        """Serve `upstream`, and return the proxy's address for it."""
        if self._known.get(provider) == upstream:
            return f"{self.url}/{provider}"
        text = json.dumps(upstream._asdict(), default=str)
        name = f"{provider}.{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        draft = self.folder / f"{name}.{os.getpid()}"
        try:
            if not (self.folder / name).exists():  # a sandbox may let us read, but not write
                draft.write_text(text)
                draft.replace(self.folder / name)
        except OSError as error:
            raise LedgerError(
                f"cannot tell the proxy of {upstream.variable} ({error.strerror}); "
                "start the agent outside a sandbox, while its `haltledger exec` runs"
            ) from None
        self._known[name] = upstream
        return f"{self.url}/{name}"

    def __getitem__(self, name: str) -> Upstream:
        file = self.folder / name
        if name not in self._known and _ADDED_NAME.fullmatch(name) and file.exists():
            fields = json.loads(file.read_text())
            self._known[name] = Upstream(**fields | {"base": httpx2.URL(fields["base"])})
        return self._known[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._known)

    def __len__(self) -> int:
        return len(self._known)


def provider_of(name: str) -> str:
    return name.partition(".")[0]
