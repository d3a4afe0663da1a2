"""Find out where an act comes from."""

import os
import pwd
import socket

from ledger.log.store import Store
from projections.actor import Actor
from projections.values import label


def find_actor(store: Store) -> Actor:
    """This process's account, host and database role. $USER is not asked: anybody can set it."""
    try:
        login = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # usual in a container
        login = f"uid {os.getuid()}"
    role = label(store.select("SELECT current_user")[0][0]) if store.has_server else None
    return Actor(login=label(login), host=label(socket.gethostname()), database_role=role)
