"""Read a PostgreSQL URL."""

import os
import re
from contextlib import suppress
from typing import Any, NamedTuple

import psycopg
from psycopg.conninfo import conninfo_to_dict

from ledger.errors import LedgerError

# A peer that has died without a word is noticed in about half a minute.
_KEEPALIVES = {
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 4,
    "tcp_user_timeout": 30_000,
}
_CONNECT_TIMEOUT_SECONDS = 10
_SEARCH_PATH = re.compile(r"(?i)(?<!\S)(?:-c\s*|--)search[_-]path=((?:\\.|\S)*)")


class Address(NamedTuple):
    parameters: dict[str, Any]  # for libpq
    # Kept out of the parameters, because a pooler refuses it there or silently drops it.
    search_path: str | None

    def printable(self) -> str:
        given = self.parameters
        server = ":".join(given[name] for name in ("host", "port") if name in given)
        return f"postgresql://{server}/{given.get('dbname', '')}"


def parse_url(url: str, *, for_writes: bool = False) -> Address:
    parameters: dict[str, Any] | None = None
    # libpq's own complaint quotes the password, so it must not even be our error's context.
    with suppress(psycopg.Error, ValueError):
        parameters = conninfo_to_dict(url)
    if parameters is None or _password_has_spilled(parameters):
        raise LedgerError(
            "the PostgreSQL URL is malformed; write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
            "with any @, / or % in the password percent-encoded, and only libpq parameters after ?"
        )
    if "PGCONNECT_TIMEOUT" not in os.environ:
        parameters.setdefault("connect_timeout", _CONNECT_TIMEOUT_SECONDS)
    hosts = parameters.get("host") or parameters.get("hostaddr") or os.environ.get("PGHOST", "")
    if for_writes and "," in hosts and "PGTARGETSESSIONATTRS" not in os.environ:
        # libpq would settle for the first host that answers, even a replica.
        parameters.setdefault("target_session_attrs", "read-write")
    options = parameters.get("options", os.environ.get("PGOPTIONS", ""))
    search_path = None
    if paths := _SEARCH_PATH.findall(options):
        search_path = re.sub(r"\\(.)", r"\1", paths[-1])
        parameters["options"] = _SEARCH_PATH.sub("", options).strip()
    return Address(_KEEPALIVES | parameters | {"client_encoding": "UTF8"}, search_path)


def with_host_first(parameters: dict[str, Any], host: str, port: int) -> dict[str, Any]:
    """The same servers, beginning with this one, so that a dead one is not waited for again."""
    lists = {name: parameters.get(name, "").split(",") for name in ("host", "hostaddr", "port")}
    ports = lists["port"]
    for place, each in enumerate(lists["host"]):
        if each == host and ports[place % len(ports)] in ("", str(port)):
            turned = {name: values[place:] + values[:place] for name, values in lists.items()}
            return parameters | {name: ",".join(v) for name, v in turned.items() if len(v) > 1}
    return parameters


def _password_has_spilled(parameters: dict[str, Any]) -> bool:
    """Whether a raw @ or /, or a missing host, left some of the password in what we print."""
    host, port, database = (parameters.get(name, "") for name in ("host", "port", "dbname"))
    return "@" in host + database or not re.fullmatch("[0-9,]*", port)
