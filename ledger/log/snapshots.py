"""A keyed run as its last turn left it, so that the next need not fold the whole stream.

It is only a cache, and no audit reads it. One that is altered, that names a head which the log
lacks, or that another release wrote is passed over.
"""

import dataclasses
import hmac
import json
import sys
import zlib
from collections.abc import Mapping
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

import projections
from ledger.log.store import Store
from projections.chain import Head
from projections.run_state import RunState

_SEAL_BYTES = 16
_MICROSECOND = timedelta(microseconds=1)
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "list": list, "frozenset": frozenset}


class Snapshot(NamedTuple):
    head: Head
    state: RunState
    requests: Mapping[str, list[str]]  # the pieces of its latest requests, all by digest


def dump(snapshot: Snapshot, secret: bytes) -> bytes:
    head, state, requests = snapshot
    data = zlib.compress(json.dumps([head, _encoded(state), requests]).encode(), 1)
    return _seal(secret, data) + data


def load(store: Store, run_id: str, stored: bytes, secret: bytes) -> Snapshot | None:
    seal, data = stored[:_SEAL_BYTES], stored[_SEAL_BYTES:]
    if not hmac.compare_digest(seal, _seal(secret, data)):
        return None
    (version, head_hash), state, requests = json.loads(zlib.decompress(data))
    sql = "SELECT hash FROM events WHERE originator_id = ? AND originator_version = ?"
    if store.select(sql, (run_id, version)) != [(head_hash,)]:
        return None
    return Snapshot(Head(version, head_hash), _decoded(state), requests)


def _seal(secret: bytes, data: bytes) -> bytes:
    return blake2b(_source_digest() + data, key=secret, digest_size=_SEAL_BYTES).digest()


@cache
def _source_digest() -> bytes:
    """Of the code that folds a state and keeps it, since any change can give another state."""
    sources = [*sorted(Path(projections.__file__).parent.rglob("*.py")), Path(__file__)]
    return blake2b(b"".join(path.read_bytes() for path in sources)).digest()


def _encoded(value: Any) -> Any:
    """JSON, in which each value that JSON lacks is a list that begins with its kind."""
    kind = type(value)
    match value:
        case None | str() | int() | float():
            return value
        case datetime() | Decimal():
            return [kind.__name__, str(value)]
        case timedelta():
            return ["timedelta", value // _MICROSECOND]
        case Mapping():
            return ["dict", [[_encoded(key), _encoded(item)] for key, item in value.items()]]
        case _ if kind in _COLLECTIONS.values():
            return [kind.__name__, list(map(_encoded, value))]
    fields = value._asdict() if hasattr(value, "_asdict") else vars(value)
    given = sorted(value.model_fields_set) if isinstance(value, BaseModel) else []
    named = {name: _encoded(field) for name, field in fields.items()}
    return [f"{kind.__module__}:{kind.__name__}", [named, given]]


def _decoded(value: Any) -> Any:
    match value:
        case ["datetime", text]:
            return datetime.fromisoformat(text)
        case ["Decimal", text]:
            return Decimal(text)
        case ["timedelta", microseconds]:
            return microseconds * _MICROSECOND
        case ["dict", pairs]:
            return {_decoded(key): _decoded(item) for key, item in pairs}
        case [name, items] if name in _COLLECTIONS:
            return _COLLECTIONS[name](map(_decoded, items))
        case [name, [named, given]]:
            kind, fields = _record_type(name), {key: _decoded(named[key]) for key in named}
            if issubclass(kind, BaseModel):
                return kind.model_construct(set(given), **fields)
            return kind(**fields)
    return value


def _record_type(name: str) -> Any:
    """Only the plain records of `projections` can be made, so a row can run no code."""
    module, _, kind_name = name.partition(":")
    kind = getattr(sys.modules.get(module), kind_name, None)
    if isinstance(kind, type) and kind.__module__.startswith("projections."):  # noqa: SIM102
        if issubclass(kind, BaseModel | tuple) or dataclasses.is_dataclass(kind):
            return kind
    raise TypeError(f"a snapshot cannot hold a {name}")
