"""Find the OTLP files that hold parts of the same traces, without parsing them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ledger.importers.formats.otlp_envelope import hex_id
from ledger.importers.json_records import MAX_DOCUMENT_BYTES

_ENVELOPE = re.compile(rb'"(resource_?(spans|logs)|batches)"\s*:\s*\[', re.IGNORECASE)
_TRACE_ID = re.compile(rb'"trace(?:Id|_id)"\s*:\s*"([0-9A-Za-z+/=]{1,64})"')
_OPENING_BYTES = 4096


def trace_ids(path: Path) -> set[str] | None:
    """None unless the file opens as OTLP. Why it cannot be read is for its reader to say."""
    with suppress(OSError), path.open("rb") as file:
        if _ENVELOPE.search(file.read(_OPENING_BYTES)):
            file.seek(0)
            lines = iter(lambda: file.readline(MAX_DOCUMENT_BYTES), b"")
            return {hex_id(one.decode()) for line in lines for one in set(_TRACE_ID.findall(line))}
    return None


def sharing_traces(traces: Mapping[Path, set[str]]) -> dict[Path, list[Path]]:
    """For each file, all that are linked to it by a trace, with itself."""
    groups = {path: [path] for path in traces}
    first_holder: dict[str, Path] = {}
    for path, ids in traces.items():
        for other in {first_holder.setdefault(trace_id, path) for trace_id in ids}:
            smaller, larger = sorted((groups[path], groups[other]), key=len)
            if smaller is not larger:
                larger += smaller
                groups.update(dict.fromkeys(smaller, larger))
    return groups
