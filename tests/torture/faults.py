"""The faults. Each is due after a seeded count of readings of the clock, rows or commits."""

import os
import signal
import socket
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import count
from select import select
from socketserver import BaseRequestHandler, ThreadingTCPServer

from tests.support import raw_sql

KILL, CLOCK, DISK = "writer killed", "clock stepped back", "write failed for lack of room"
CUT, CRASH = "commit's answer lost", "server stopped before answering a commit"
DOUBT = "writer killed just as a driven tool took effect"
ON_SQLITE = (KILL, DOUBT, CLOCK, DISK)
ON_POSTGRES = (*ON_SQLITE, CUT, CRASH)

_IDLE = b"Z\0\0\0\5I"  # the server is ready, and in no transaction
_DISK_FULL = b"C53100\0"


class Fate:
    """The faults of one writer process. It is also that process's clock.

    The ledger reads its clock inside its transactions, so that is where many faults fall.
    """

    def __init__(self, dice, tally, *, has_files):
        self._dice, self._tally, self._lock = dice, tally, threading.Lock()
        steps = [self._step_back, *[self._fill_disk] * has_files]
        self._steps = [*dice.sample(steps, len(steps)), self._kill]
        self._moments_left = self._gap()
        self._behind, self._disk_is_full = timedelta(), False

    def __call__(self):
        self.moment()
        return datetime.now(UTC) - self._behind

    def moment(self):
        with self._lock:
            if self._disk_is_full:
                # Sometimes there is room again in time to record the failure.
                if self._dice.random() < 0.3:
                    self._tally.limit_other_files(None)
                return
            self._moments_left -= 1
            if self._moments_left == 0 and self._steps:
                self._moments_left = self._gap()
                self._steps.pop(0)()

    def after_mutation(self):
        """The worst place to die is too narrow to leave to chance."""
        if self._dice.random() < 0.4 or (DOUBT,) not in self._tally.count("fault"):
            self._tally.note("fault", DOUBT)
            os.kill(os.getpid(), signal.SIGKILL)

    def between_jobs(self, *, failed):
        """A disk goes on filling up until a write has failed."""
        with self._lock:
            if self._disk_is_full and failed:
                self._disk_is_full = False
                self._tally.limit_other_files(None)
                self._tally.note("fault", DISK)
            elif self._disk_is_full:
                self._fill_disk()

    def _gap(self):
        return self._dice.randint(1, 40)

    def _step_back(self):
        self._behind += timedelta(milliseconds=10 ** self._dice.uniform(1, 6))
        self._tally.note("fault", CLOCK)

    def _fill_disk(self):
        self._disk_is_full = True
        self._tally.limit_other_files(self._dice.randrange(20_000))

    def _kill(self):
        die = (os.getpid(), signal.SIGKILL)
        if self._dice.random() < 0.5:
            os.kill(*die)
        # A moment later the process may be anywhere, such as in the middle of a commit.
        threading.Timer(self._dice.uniform(0, 0.005), os.kill, die).start()


@contextmanager
def disk_filling(db, dice):
    """PostgreSQL refuses some rows as they are inserted, in bursts, and others at their commit."""
    raw_sql.execute(
        db,
        "CREATE SEQUENCE inserted; CREATE SEQUENCE committed",
        """CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval(TG_ARGV[0]) % TG_ARGV[1]::int >= TG_ARGV[1]::int - TG_ARGV[2]::int THEN
                RAISE disk_full USING MESSAGE = 'No space left on device';
            END IF;
            RETURN NULL;
        END $$""",
        "CREATE TRIGGER early AFTER INSERT ON events FOR EACH ROW "
        f"EXECUTE FUNCTION no_room(inserted, {dice.randint(400, 600)}, 12)",
        "CREATE CONSTRAINT TRIGGER late AFTER INSERT ON events INITIALLY DEFERRED FOR EACH ROW "
        f"EXECUTE FUNCTION no_room(committed, {dice.randint(100, 200)}, 1)",
    )
    yield
    raw_sql.execute(db, "DROP FUNCTION no_room CASCADE")


class _Connection(BaseRequestHandler):
    def handle(self):
        relay = self.server
        try:
            upstream = socket.create_connection(("127.0.0.1", relay.postgres.port))
        except ConnectionError:
            relay.refusals.release()
            return
        with upstream, suppress(OSError):
            for end in upstream, self.request:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                self._pass_on(upstream)
            finally:  # closing is not enough: a seat that was forked meanwhile has the socket too
                upstream.shutdown(socket.SHUT_RDWR)

    def _pass_on(self, upstream):
        has_inserted = False
        while True:
            for source in select([upstream, self.request], [], [])[0]:
                if not (data := source.recv(2**16)):
                    return
                if source is self.request:
                    upstream.sendall(data)
                    continue
                has_inserted |= b"INSERT 0" in data
                if _DISK_FULL in data:
                    self.server.tally.note("fault", DISK)
                    has_inserted = False
                if has_inserted and data.endswith(_IDLE):
                    has_inserted = False
                    if b"ROLLBACK" not in data and self.server.loses_answer():
                        return
                self.request.sendall(data)


class Relay(ThreadingTCPServer):
    """Stands between the writers and PostgreSQL, and sees each commit before its writer does."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, postgres, dice, tally, crash_at):
        """`crash_at` gives, by the number of a commit, how many connections its outage refuses."""
        super().__init__(("127.0.0.1", 0), _Connection)
        self.postgres, self.tally, self.refusals = postgres, tally, threading.Semaphore(0)
        self._crash_at, self._commits = crash_at, count(1)
        self._cut_every, self._is_down = dice.randint(15, 30), threading.Lock()

    def loses_answer(self):
        commit = next(self._commits)
        if commit in self._crash_at:
            self._is_down.acquire()
            self.postgres.stop()
            self.tally.note("fault", CRASH)
            threading.Thread(target=self._restart, args=[self._crash_at[commit]]).start()
        elif commit % self._cut_every == 0:
            self.tally.note("fault", CUT)
        else:
            return False
        return True

    def _restart(self, refusals):
        try:
            # The timeout is for when the last writer has left.
            all(self.refusals.acquire(timeout=3) for _ in range(refusals))
            self.postgres.start()
        finally:
            self.refusals = threading.Semaphore(0)
            self._is_down.release()

    @contextmanager
    def serving(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield self.server_address[1]
        finally:
            self.shutdown()
            with self._is_down:
                self.server_close()
