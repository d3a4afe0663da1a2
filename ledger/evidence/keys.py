"""Ed25519 keys for signed notes, in the text form of Go's sumdb/note.

public:  NAME+ID+base64(0x01, public key)
private: PRIVATE+KEY+NAME+ID+base64(0x01, seed)
"""

import os
import re
from base64 import b64decode, b64encode
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from ledger.errors import LedgerError
from ledger.evidence.files import cannot_write, creating, reading, short_text
from projections.evidence.checkpoint import KEY_ID_BYTES, Note, Signature
from projections.evidence.seals import Breach

_PRIVATE, _ED25519 = "PRIVATE+KEY+", b"\1"
_KEY = re.compile(r"(PRIVATE\+KEY\+)?([^\s+]+)\+([0-9a-f]{8})\+([A-Za-z0-9+/]{44})")


class PublicKey(NamedTuple):
    name: str
    raw: bytes

    @property
    def id(self) -> bytes:
        return sha256(f"{self.name}\n".encode() + _ED25519 + self.raw).digest()[:KEY_ID_BYTES]

    @property
    def label(self) -> str:
        return f"{self.name}+{self.id.hex()}"

    def __str__(self) -> str:
        return f"{self.label}+{b64encode(_ED25519 + self.raw).decode()}"

    def check(self, note: Note) -> Breach | None:
        """Check this key's signature. Those of other keys, such as a witness's, are ignored."""
        ours = [each.value for each in note.signatures if each[:2] == (self.name, self.id)]
        if not ours:
            name, key_id, _ = note.signatures[0]
            detail = f"It is signed by {name}+{key_id.hex()}, and the key given is {self.label}."
            return Breach("wrong_key", detail)
        try:
            for value in ours:
                Ed25519PublicKey.from_public_bytes(self.raw).verify(value, note.text.encode())
        except InvalidSignature:
            return Breach("bad_signature", "It was changed after it was signed.")
        return None


class PrivateKey:
    def __init__(self, name: str, key: Ed25519PrivateKey) -> None:
        self._key = key
        self.public = PublicKey(name, key.public_key().public_bytes_raw())

    def sign(self, text: str) -> Note:
        value = self._key.sign(text.encode())
        return Note(text, (Signature(self.public.name, self.public.id, value),))


def generate_keys(path: Path, public_path: Path) -> PublicKey:
    for each in path, public_path:
        if os.path.lexists(each):
            raise LedgerError(f"{each} exists, and a key is never overwritten; give another name")
    key = Ed25519PrivateKey.generate()
    public = PrivateKey("haltledger", key).public
    seed = b64encode(_ED25519 + key.private_bytes_raw()).decode()
    try:
        with creating(path, 0o600) as private_file, creating(public_path, 0o644) as public_file:
            private_file.write(f"{_PRIVATE}{public.label}+{seed}\n")
            public_file.write(f"{public}\n")
    except OSError as error:
        raise cannot_write(path, error) from None
    return public


def read_private_key(path: Path) -> PrivateKey:
    with reading(path, "private key", "give the file KEY that `keygen KEY` wrote") as file:
        name, key_id, seed = _parse(short_text(file), private=True)
        key = PrivateKey(name, Ed25519PrivateKey.from_private_bytes(seed))
        _check_id(key.public, key_id)
        return key


def read_public_key(path: Path) -> PublicKey:
    with reading(path, "public key", "give the file KEY.pub that `keygen KEY` wrote") as file:
        name, key_id, raw = _parse(short_text(file), private=False)
        key = PublicKey(name, raw)
        _check_id(key, key_id)
        return key


def _parse(text: str, *, private: bool) -> tuple[str, str, bytes]:
    # No message quotes the text, which may be a secret.
    if (parts := _KEY.fullmatch(text)) is None:
        raise ValueError(f"it is not one line of the form {_PRIVATE * private}NAME+ID+BASE64")
    if bool(parts[1]) != private:
        raise ValueError(f"it is the {'public' if private else 'private'} one of a pair")
    raw = b64decode(parts[4])
    if not raw.startswith(_ED25519):
        raise ValueError("its type is not Ed25519")
    return parts[2], parts[3], raw[1:]


def _check_id(key: PublicKey, key_id: str) -> None:
    if key.id.hex() != key_id:
        raise ValueError("it does not match its own id, so it is damaged")
