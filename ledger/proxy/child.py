"""Run a command in a process group of its own, and end that group when its run is over."""

import asyncio
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from math import inf
from typing import NamedTuple

from ledger.errors import LedgerError
from ledger.proxy.job_control import Terminal

KILL_AFTER_SECONDS = 2.0
_TICK_SECONDS = 0.05
_PASSED_ON = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "WINCH", "TSTP")


class Command(NamedTuple):
    """A program to run, and how long it gets to end by itself once its run is over."""

    words: Sequence[str]
    grace_seconds: float
    stdout: int | None = None  # a descriptor to write to in place of ours

    def check(self) -> None:
        """Raise `LedgerError` if there is no such program."""
        if shutil.which(self.words[0]) is None:
            raise LedgerError(
                f"cannot start {self.words[0]!r}: there is no such executable file; "
                "check its name, its permissions and PATH"
            )


class CommandFailed(Exception):
    """The command exited with a code other than 0."""


class Signalled(CommandFailed):
    """A signal ended the command."""


def failure_of(returncode: int) -> CommandFailed | None:
    if returncode < 0:
        return Signalled(f"the command was ended by signal {-returncode}")
    return CommandFailed(f"the command exited with code {returncode}") if returncode else None


class Child:
    """Runs a command, passes signals on to it, and ends it once `is_over` says so."""

    def __init__(self, command: Command, is_over: Callable[[], bool]) -> None:
        self._command, self._is_over = command, is_over
        self._signals: asyncio.Queue[int] = asyncio.Queue()
        self._terminate_at = self._kill_at = inf
        self._was_told_to_stop = self._was_told_to_interrupt = False
        self.took_ctrl_c = False  # which the rest of our job then missed

    async def run(self, environment: Mapping[str, str]) -> int:
        """Return its exit code, or minus the signal that ended it."""
        words = self._command.words
        with self._hearing_signals():
            try:
                self._process = subprocess.Popen(
                    words,
                    env=environment,
                    stdout=self._command.stdout,
                    close_fds=False,  # what we inherited is the child's; ours close on exec
                    process_group=0,
                )
            except OSError as error:
                raise LedgerError(
                    f"cannot start {words[0]!r}: {error.strerror}; "
                    "if it is a script, check its #! line"
                ) from None
            terminal = Terminal(self._process.pid)
            try:
                await self._supervise(terminal)
            except BaseException:
                self._send(signal.SIGKILL)
                raise
            finally:
                code = self._process.returncode
                held_terminal = terminal.close(was_killed=code is None or code < 0)
        is_interrupted = code == -signal.SIGINT and not self._was_told_to_interrupt
        self.took_ctrl_c = held_terminal and is_interrupted
        return self._process.wait()

    async def _supervise(self, terminal: Terminal) -> None:
        while True:
            terminal.lend()
            self._reap(terminal)
            now = time.monotonic()
            if self._kill_at == inf and self._is_over():
                self._terminate_at = now + self._command.grace_seconds
                self._kill_at = self._terminate_at + KILL_AFTER_SECONDS
            # What it started outlives it only if the run was not stopped.
            if self._process.returncode is not None and (self._kill_at == inf or not self._send(0)):
                return
            if now >= self._kill_at:
                self._send(signal.SIGKILL)
                return
            if now >= self._terminate_at:
                self._terminate_at = inf
                self._send(signal.SIGTERM)
                self._send(signal.SIGCONT)
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    self._pass_on(await self._signals.get())

    def _pass_on(self, number: int) -> None:
        if number == signal.SIGCHLD:
            return
        self._send(number)
        self._was_told_to_stop |= number == signal.SIGTSTP
        self._was_told_to_interrupt |= number == signal.SIGINT
        if number == signal.SIGTERM and self._kill_at != inf:
            # An `exec` that started us is about to kill us, and cannot reach our child.
            self._kill_at = min(self._kill_at, time.monotonic() + KILL_AFTER_SECONDS / 2)

    def _reap(self, terminal: Terminal) -> None:
        if self._process.returncode is not None:
            return
        pid, status = os.waitpid(self._process.pid, os.WNOHANG | os.WUNTRACED)
        if pid and os.WIFSTOPPED(status):
            by_us, self._was_told_to_stop = self._was_told_to_stop, False
            terminal.child_stopped(os.WSTOPSIG(status), by_us=by_us)
        elif pid:
            self._process.returncode = os.waitstatus_to_exitcode(status)

    def _send(self, number: int) -> bool:
        """Signal the group, and say whether any of it is left."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)
            return True
        return False

    @contextmanager
    def _hearing_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        numbers = [signal.Signals[f"SIG{name}"] for name in _PASSED_ON]
        # One that we were told to ignore, as by nohup, stays ignored for the child too.
        heard = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
        before = {number: signal.getsignal(number) for number in (*heard, signal.SIGCHLD)}
        for number in before:
            loop.add_signal_handler(number, self._signals.put_nowait, number)
        try:
            yield
        finally:
            for number, handler in before.items():
                loop.remove_signal_handler(number)
                signal.signal(number, handler)
