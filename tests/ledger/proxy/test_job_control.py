"""A command under `exec` is a job of the user's shell like any other."""

import os
import select
import shlex
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from tests.support.processes import PATIENCE_SECONDS

PROGRAM = """
import os, select, signal, sys
signal.signal(signal.SIGWINCH, lambda *_: os.write(2, b"columns %d" % os.get_terminal_size(0)[0]))
signal.signal(signal.SIGCONT, lambda *_: os.write(2, b"continued"))
print("ready", flush=True)
while True:
    # Python misses a signal that comes just before a read blocks, so it polls.
    if not select.select([0], [], [], 0.05)[0]:
        continue
    if not (line := sys.stdin.readline()):
        break
    print("read", line.strip(), os.tcgetpgrp(0) == os.getpid(), flush=True)
"""
EXEC = [sys.executable, "-m", "cli", "exec", "--"]


class Screen:
    def __init__(self, descriptor):
        self.descriptor, self._unread = descriptor, b""

    def type(self, keys, until):
        os.write(self.descriptor, keys.encode())
        while until.encode() not in self._unread:
            assert select.select([self.descriptor], [], [], PATIENCE_SECONDS)[0], self._unread
            self._unread += os.read(self.descriptor, 4096)
        self._unread = self._unread.partition(until.encode())[2]


@pytest.fixture
def screen():
    ours, theirs = os.openpty()
    log_in = "import os; os.login_tty(0); os.execlp('bash', 'bash', '--norc', '--noediting', '-i')"
    settings = os.environ | {"PS1": "prompt>", "HISTFILE": ""}
    with subprocess.Popen([sys.executable, "-c", log_in], stdin=theirs, env=settings):
        os.close(theirs)
        try:
            yield Screen(ours)
        finally:
            os.close(ours)  # a hang-up ends the shell and its jobs


@pytest.mark.parametrize("after", ["", "| cat"], ids=["alone", "in a pipeline"])
def test_keys_and_job_control_reach_the_command(screen, after):
    Path("program.py").write_text(PROGRAM)
    guarded = shlex.join([*EXEC, sys.executable, "program.py"])
    Path("script").write_text(f"{guarded} {after}\ntouch went-on\n")
    screen.type("bash script\n", "ready")
    screen.type("one\n", "read one True")
    termios.tcsetwinsize(screen.descriptor, (24, 99))
    screen.type("", "columns 99")

    screen.type("\x1a", "Stopped")
    screen.type("fg\n", "continued")
    screen.type("two\n", "read two True")

    screen.type("\x03", "failed (agent_error)")
    screen.type("echo code $?\n", "code 130")
    assert not Path("went-on").exists()


def test_a_command_that_is_killed_leaves_the_terminal_as_it_was(screen):
    screen.type("", "prompt>")
    before = termios.tcgetattr(screen.descriptor)

    screen.type(f"{shlex.join(EXEC)} sh -c 'stty raw -echo; kill -KILL $$'\n", "failed")
    screen.type("", "prompt>")

    assert termios.tcgetattr(screen.descriptor) == before
