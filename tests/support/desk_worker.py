"""One worker of the guide's support desk, on a socket that it inherits and the time in a file."""

import logging
import socket
import sys
from datetime import datetime
from pathlib import Path

import uvicorn
from pytest import MonkeyPatch
from support_desk import create_app

from ledger import Price
from tests.support.waits import skip_retry_pauses

if __name__ == "__main__":
    logging.basicConfig(filename="desk.log", format="%(name)s %(message)s")
    skip_retry_pauses(MonkeyPatch())
    app = create_app(
        timeout="30s",
        clock=lambda: datetime.fromisoformat(Path("now").read_text()),
        prices={"gpt-4o": Price(input="1", output="10")},
    )
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    server.run([socket.socket(fileno=int(sys.argv[1]))])
