"""An answer too big for memory. Its file has no name, so a killed console leaves nothing behind."""

import mmap
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from typing import TextIO

from aiohttp import web

from ledger.errors import StoreUnavailable

_CHUNK_BYTES = 2**18


@contextmanager
def unnamed_file() -> Iterator[TextIO]:
    with room_on_disk():
        file = TemporaryFile("w+", encoding="utf-8", newline="\n", prefix="haltledger-")  # noqa: SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # on a full disk, closing tries the failed write again
            file.close()


@contextmanager
def room_on_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreUnavailable(
            f"the console cannot write its answer ({error.strerror}); check that TMPDIR has room"
        ) from None


def size_bytes(file: TextIO) -> int:
    file.flush()
    return os.fstat(file.fileno()).st_size


def file_response(file: TextIO, headers: Mapping[str, str]) -> web.Response:
    """It can be sent to several at once, and the file may be closed meanwhile."""
    if not (size := size_bytes(file)):
        return web.Response(headers=headers)
    mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)

    async def chunks() -> AsyncIterator[bytes]:
        with mapped:
            while chunk := mapped.read(_CHUNK_BYTES):
                yield chunk

    return web.Response(body=chunks(), headers={**headers, "Content-Length": str(size)})
