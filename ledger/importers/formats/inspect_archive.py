"""An Inspect `.eval` file: a zip archive of a header and the samples. It is never put on disk."""

import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

from ledger.importers.formats.json_node import Node
from ledger.importers.source_run import BadFile, NotALog

if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, zipfile

SIGNATURE = b"PK\x03\x04"
# Inspect splits a larger entry into several zstd frames, of which zipfile reads only the first.
MAX_SAMPLE_BYTES = 200 * 2**20
MAX_UNPACKED_BYTES = 4096 * 2**20

_HEADERS = ("header.json", "_journal/start.json")  # the first is written as the evaluation ends
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_ZSTANDARD)
_SAMPLE = re.compile(
    r"samples/(?P<id>.*_epoch_\d+)"
    r"(?:/sample|/(?P<list>events|messages|attachments)/(?P<start>\d{1,12}))?\.json",
    re.DOTALL,
)
# zipfile unpacks all that it reads before it holds an entry to its stated size.
_READ_BYTES = 4096
_DAMAGE = (zipfile.BadZipFile, zlib.error, ZstdError, EOFError, RuntimeError, ValueError)

Parse = Callable[[bytes], object]


def records(file: BinaryIO, parse: Parse) -> Iterator[Node]:
    """The header, and then each sample."""
    try:
        with zipfile.ZipFile(file) as archive:
            yield from _records(archive, parse)
    except BadFile:
        raise
    except _DAMAGE:
        raise BadFile("a damaged or incomplete zip archive; copy it again") from None


def _records(archive: zipfile.ZipFile, parse: Parse) -> Iterator[Node]:
    # A sample that was logged again has two entries of one name, and the later one stands.
    entries = {entry.filename: entry for entry in archive.infolist()}
    header = next((entries[name] for name in _HEADERS if name in entries), None)
    if header is None:
        raise NotALog("a zip archive, but not an Inspect log; unpack it, and import its files")
    samples: dict[str, list[tuple[str, int, zipfile.ZipInfo]]] = {}
    for name, entry in entries.items():
        if found := _SAMPLE.fullmatch(name):
            part = found["list"] or "", int(found["start"] or 0), entry
            samples.setdefault(found["id"], []).append(part)
    sizes = [sum(entry.file_size for *_, entry in parts) for parts in samples.values()]
    _refuse_over("a sample or the header", max([header.file_size, *sizes]), MAX_SAMPLE_BYTES)
    _refuse_over("the archive", sum(sizes), MAX_UNPACKED_BYTES)
    load = partial(_load, archive, parse)
    yield load(header)
    for parts in samples.values():
        (_, _, shell), *chunks = sorted(parts, key=lambda part: part[:2])
        sample = load(shell)
        sample["id"].required()
        # A large sample keeps its lists in entries of their own, and numbers its attachments.
        lists: dict[str, Any] = {}
        for name, _, entry in chunks:
            lists.setdefault(name, []).extend(item.value for item in load(entry).items())
        if lists:
            attachments = {str(at): text for at, text in enumerate(lists.get("attachments", ()))}
            sample.value |= lists | {"attachments": attachments}
        yield sample


def _load(archive: zipfile.ZipFile, parse: Parse, entry: zipfile.ZipInfo) -> Node:
    if entry.compress_type not in _METHODS:
        raise BadFile("the archive is not compressed with deflate or zstd; save it with Inspect")
    with archive.open(entry) as packed:
        data = b"".join(iter(partial(packed.read, _READ_BYTES), b""))
    try:
        return Node(parse(data), Node(None), entry.filename)
    except BadFile as error:
        raise BadFile(f"in {entry.filename}: {error}") from None


def _refuse_over(what: str, size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        limit = f"{limit_bytes // 2**20:,} MiB"
        raise BadFile(f"{what} unpacks to over the limit of {limit}; split the evaluation")
