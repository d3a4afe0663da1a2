"""Find out where an act comes from."""

import getpass
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ledger.log.store import Store
from projections.actor import Actor
from projections.values import label

_named_by: ContextVar[str | None] = ContextVar("named_by", default=None)


@contextmanager
def named_by(source: str) -> Iterator[None]:
    """Have the acts in this block record what established the name of whoever does them."""
    token = _named_by.set(source)
    try:
        yield
    finally:
        _named_by.reset(token)


def find_actor(store: Store) -> Actor:
    """This process's account, host and database role."""
    role = label(store.select("SELECT current_user")[0][0]) if store.has_server else None
    login, host = label(account_name()), label(socket.gethostname())
    return Actor(login=login, host=host, database_role=role, named_by=_named_by.get())


def account_name() -> str:
    if sys.platform == "win32":
        return getpass.getuser()
    import pwd

    try:
        return pwd.getpwuid(os.getuid()).pw_name  # not $USER, which anybody can set
    except KeyError:  # usual in a container
        return f"uid {os.getuid()}"
