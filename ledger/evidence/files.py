"""Read and write the files that are kept outside the database."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple, Self, TextIO

from ledger.errors import LedgerError
from projections.evidence.checkpoint import Checkpoint, Note

MAX_NOTE_CHARS = 128 * 2**10


class SignedCheckpoint(NamedTuple):
    """A checkpoint as read from its file. Trust none of it until a key has checked the note."""

    note: Note
    checkpoint: Checkpoint

    @classmethod
    def parse(cls, whole: str) -> Self:
        note = Note.parse(whole)
        return cls(note, Checkpoint.parse(note.text))


@contextmanager
def reading(path: Path, what: str, fix: str, opened: TextIO | None = None) -> Iterator[TextIO]:
    """Read a file that should be a `what`. A `ValueError` in the block says why it is not.

    If it is `opened` already, `path` only names it in an error.
    """
    try:
        with nullcontext(opened) if opened else path.open(encoding="utf-8-sig") as file:
            if opened:
                file.seek(0)
            yield file
    except OSError as error:
        raise LedgerError(f"cannot read the {what} {path}: {error.strerror}; {fix}") from None
    except ValueError as error:
        cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
        raise LedgerError(f"{path} is no {what}: {cause}; {fix}") from None


def short_text(file: TextIO) -> str:
    text = file.read(MAX_NOTE_CHARS + 1)
    if len(text) > MAX_NOTE_CHARS:
        raise ValueError("it is over 128 KiB")
    # Pasting can pad lines, and no line that we sign ends with a space.
    return "\n".join(line.rstrip(" ") for line in text.strip().split("\n"))


def read_checkpoint(path: Path, fix: str = "give the file that `seal` wrote") -> SignedCheckpoint:
    with reading(path, "checkpoint", fix) as file:
        return SignedCheckpoint.parse(short_text(file))


def has_bytes(path: Path) -> bool:
    """Whether writing here would replace something. Only a plain file can be replaced."""
    if os.path.exists(path) and not path.is_file():
        raise LedgerError(f"{path} is not a plain file; give --out a file's name")
    return os.path.exists(path) and path.stat().st_size > 0


@contextmanager
def replacing(path: Path, mode: int) -> Iterator[TextIO]:
    """Write a file so that it appears whole, or stays as it was."""
    target = Path(os.path.realpath(path))
    try:
        with tempfile.TemporaryDirectory(prefix=".haltledger-", dir=target.parent) as folder:
            draft = Path(folder, "draft")
            with creating(draft, mode) as file:
                yield file
            draft.replace(target)
    except OSError as error:
        raise cannot_write(path, error) from None


@contextmanager
def creating(path: Path, mode: int) -> Iterator[TextIO]:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "w", encoding="utf-8", newline="\n") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
    except BaseException:
        path.unlink()
        raise


def cannot_write(path: Path, error: OSError) -> LedgerError:
    return LedgerError(
        f"cannot write {path}: {error.strerror}; check that its folder exists, that you may write "
        "there, and that the disk has room"
    )
