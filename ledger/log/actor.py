"""Find out where an act comes from."""

import getpass
import os
import socket
import sys

from ledger.log.store import Store
from projections.actor import Actor
from projections.values import label


def find_actor(store: Store) -> Actor:
    """This process's account, host and database role."""
    role = label(store.select("SELECT current_user")[0][0]) if store.has_server else None
    return Actor(login=label(_login()), host=label(socket.gethostname()), database_role=role)


def _login() -> str:
    if sys.platform == "win32":
        return getpass.getuser()
    import pwd

    try:
        return pwd.getpwuid(os.getuid()).pw_name  # not $USER, which anybody can set
    except KeyError:  # usual in a container
        return f"uid {os.getuid()}"
