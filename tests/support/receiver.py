"""A webhook endpoint on loopback. It checks signatures with Standard Webhooks' own library."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from standardwebhooks import Webhook

SECRET = "whsec_" + "c2VjcmV0" * 5


class Received(NamedTuple):
    path: str
    headers: dict
    body: bytes

    @property
    def id(self):
        return self.headers["webhook-id"]

    @property
    def json(self):
        return json.loads(self.body)

    def verified(self, secret=SECRET):
        return Webhook(secret).verify(self.body, self.headers)


class Receiver(ThreadingHTTPServer):
    """Set `answer` to a function from a request to a status. It may wait for `released`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.released = [], threading.Event()
        self.answer, self.headers = lambda request: 204, {}

    def names(self, path="/pager"):
        """The names of the runs that it was told of."""
        return sorted(each.verified()["data"]["name"] for each in self.at(path))

    def at(self, path):
        return [each for each in self.requests if each.path == path]

    def hang(self, request):
        self.released.wait()
        return 500

    def handle_error(self, request, client_address):
        """A sender that was killed or gave up is no error."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests.append(request := Received(self.path, dict(self.headers), body))
        self.send_response(self.server.answer(request))
        for name, value in self.server.headers.items():
            self.send_header(name, value)
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@contextmanager
def receiving():
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.released.set()
            server.shutdown()
