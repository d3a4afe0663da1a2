"""A network between a ledger and its PostgreSQL server, which a test can slow, silence or cut."""

import socket
import threading
import time
from contextlib import contextmanager, suppress
from select import select
from socketserver import BaseRequestHandler, ThreadingTCPServer

from psycopg.conninfo import conninfo_to_dict

_IDLE = b"Z\0\0\0\5I"  # the server is ready, and in no transaction


class Relay(ThreadingTCPServer):
    """Give `url` to the ledger, and set the attributes below at any time."""

    daemon_threads, request_queue_size = True, 128

    delay_seconds = 0.0  # added to each round trip
    is_silent = False  # holds back all bytes, both ways, but passes on a client's hang-up
    is_down = False  # hangs up on each new connection
    answers_to_lose = 0  # so many commits of an insert succeed, and get a hang-up for an answer
    vanishes_at = None  # of a request with these bytes, only what comes before them arrives
    round_trips = 0

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), _Connection)
        address = conninfo_to_dict(url)
        self.target = (address["host"], int(address.get("port", 5432)))
        here = f"sslmode=disable&gssencmode=disable&host=127.0.0.1&port={self.server_address[1]}"
        self.url = f"{url}{'&' if '?' in url else '?'}{here}"
        self.clients = set()

    def cut(self):
        """Break every connection that is open now."""
        for client in self.clients.copy():
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def outage(self):
        self.is_down = True
        self.cut()
        try:
            yield
        finally:
            self.is_down = False

    @contextmanager
    def silence(self):
        self.is_silent = True
        try:
            yield
        finally:
            self.is_silent = False


class _Connection(BaseRequestHandler):
    def handle(self):
        relay = self.server
        relay.clients.add(self.request)
        with suppress(OSError):
            if not relay.is_down:
                with socket.create_connection(relay.target) as upstream:
                    for end in upstream, self.request:
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._pass_on(relay, upstream)
        relay.clients.discard(self.request)

    def _pass_on(self, relay, upstream):
        other = {self.request: upstream, upstream: self.request}
        held, was_answered, has_inserted = [], True, False
        while True:
            wait_seconds = max(0, held[0][2] - time.monotonic()) if held else None
            if held and relay.is_silent:
                wait_seconds = 0.01
            for source in select(list(other), [], [], wait_seconds)[0]:
                if not (data := source.recv(2**16)):
                    return
                delay_seconds = 0 if source is upstream else relay.delay_seconds
                held.append((source, data, time.monotonic() + delay_seconds))
            while held and not relay.is_silent and held[0][2] <= time.monotonic():
                source, data, _ = held.pop(0)
                if source is upstream:
                    has_inserted |= b"INSERT 0" in data
                    if has_inserted and data.endswith(_IDLE):
                        has_inserted = False
                        if relay.answers_to_lose and b"ROLLBACK" not in data:
                            relay.answers_to_lose -= 1
                            return
                elif was_answered:
                    relay.round_trips += 1
                if source is self.request and relay.vanishes_at and relay.vanishes_at in data:
                    upstream.sendall(data.partition(relay.vanishes_at)[0])
                    relay.vanishes_at = None
                    while upstream.recv(2**16):  # no hang-up reaches the server
                        pass
                    return
                was_answered = source is upstream
                other[source].sendall(data)


@contextmanager
def relay_to(url):
    with Relay(url) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
            relay.cut()
