"""The proxy's address, which is known before anything is served or recorded."""

import secrets
import socket

from ledger.proxy.upstreams import LOOPBACK


class Listener:
    """A loopback port, and the secret path below which it serves."""

    def __init__(self) -> None:
        self.socket = socket.create_server((LOOPBACK, 0))
        self.secret = secrets.token_hex(16)
        self.url = f"http://{LOOPBACK}:{self.socket.getsockname()[1]}/{self.secret}"

    def close(self) -> None:
        self.socket.close()
