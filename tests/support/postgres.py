"""A PostgreSQL server for the tests: the one that the environment names, or a throwaway one."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from glob import glob
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

URL_VARIABLE = "HALTLEDGER_TEST_POSTGRES"
NOT_TESTED = f"PostgreSQL was NOT tested: install its server, or set {URL_VARIABLE} to a URL"
_SERVER_PARAMETERS = ("host", "port", "dbname", "user", "password")


def find_binaries():
    on_path = shutil.which("initdb")
    found = [on_path] if on_path else sorted(glob("/usr/lib/postgresql/*/bin/initdb"))
    return Path(found[-1]).resolve().parent if found else None


def free_port():
    """It is left in TIME_WAIT, so for a minute only a server that names it can get it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(address := listener.getsockname()):
            listener.accept()[0].close()
    return address[1]


class Server:
    def __init__(self, binaries, folder):
        self.binaries, self.folder, self.port = binaries, folder, free_port()
        self.url = f"postgresql://tester@127.0.0.1:{self.port}/postgres"

    def call(self, program, *arguments):
        # PostgreSQL refuses to run as root.
        user = "nobody" if os.geteuid() == 0 else None
        if user:
            shutil.chown(self.folder, user)
        command = [self.binaries / program, "-D", self.folder / "data", *arguments]
        done = subprocess.run(command, user=user, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, f"{program} failed: {done.stdout}{done.stderr}"

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -N 200"
        self.call("pg_ctl", "-w", "-l", self.folder / "log", "-o", options, "start")

    def stop(self):
        self.call("pg_ctl", "-w", "-m", "immediate", "stop")


@contextmanager
def throwaway_server(binaries):
    with tempfile.TemporaryDirectory(prefix="haltledger-pg-") as folder:
        server = Server(binaries, Path(folder))
        server.call("initdb", "-U", "tester", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")
        server.start()
        try:
            yield server
        finally:
            if (server.folder / "data" / "postmaster.pid").exists():
                server.stop()


def find_pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")


@contextmanager
def pgbouncer(url, server_connections):
    """The URL of a PgBouncer in transaction mode, in front of the database at `url`."""
    server, port = conninfo_to_dict(url), free_port()
    target = " ".join(f"{k}={server[k]}" for k in _SERVER_PARAMETERS if k in server)
    with tempfile.TemporaryDirectory(prefix="haltledger-pgbouncer-") as folder:
        settings, user = Path(folder, "pgbouncer.ini"), "nobody" if os.geteuid() == 0 else None
        settings.write_text(
            f"[databases]\npooled = {target}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = trust\n"
            f"auth_file = {folder}/users\npool_mode = transaction\n"
            f"default_pool_size = {server_connections}\nserver_round_robin = 1\n"
        )
        Path(folder, "users").write_text(f'"{server["user"]}" ""\n')
        if user:
            shutil.chown(folder, user)
        with subprocess.Popen([find_pgbouncer(), "-q", settings], user=user) as process:
            try:
                while not _is_listening(port):
                    assert process.poll() is None, "PgBouncer did not start"
                    time.sleep(0.01)
                yield f"postgresql://{server['user']}@127.0.0.1:{port}/pooled"
            finally:
                process.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
