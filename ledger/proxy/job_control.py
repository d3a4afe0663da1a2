"""Job control for a child that has a process group of its own.

The shell sees only us. So we lend the child the terminal while we are in the foreground, and stop
when it stops.
"""

import os
import signal
import stat
import termios
from contextlib import suppress
from typing import Any


class Terminal:
    """The controlling terminal, which is lent to the child's process group."""

    def __init__(self, group: int) -> None:
        self._group = group
        self._tty: int | None = None
        self._modes: list[Any] | None = None  # as they were when the child first got it
        with suppress(OSError):  # there is none
            self._tty = os.open(os.ctermid(), os.O_RDWR | os.O_NOCTTY)
        # In a pipeline a pager may need the terminal, so the child gets it only once it asks.
        self._is_wanted = os.isatty(0) and not _is_pipe(1)
        # Otherwise a write from the background, or taking the terminal back, would stop us.
        self._on_output = signal.signal(signal.SIGTTOU, signal.SIG_IGN)

    def lend(self) -> bool:
        """Give the child the terminal, if it wants it and we have it."""
        if self._is_wanted and self._modes is None:
            with suppress(OSError, termios.error):  # it was hung up
                if self._tty is not None and os.tcgetpgrp(self._tty) == os.getpgrp():
                    self._modes = termios.tcgetattr(self._tty)
        is_lent = self._is_wanted and self._move(os.getpgrp(), self._group)
        if is_lent:
            self._resume()  # it may have touched the terminal a moment too early
        return is_lent

    def child_stopped(self, number: int, *, by_us: bool) -> None:
        """Stop as the child did, and return once the shell has resumed us."""
        if number in (signal.SIGTTIN, signal.SIGTTOU):
            self._is_wanted = True
            if not self.lend():
                self._suspend(signal.SIGTTIN, whole_job=True)
        elif self._move(self._group, os.getpgrp()):
            self._suspend(signal.SIGTSTP, whole_job=True)
        elif by_us:
            self._suspend(signal.SIGTSTP, whole_job=False)

    def close(self, *, was_killed: bool) -> bool:
        """Take the terminal back, and say whether the child held it."""
        was_held = self._move(self._group, os.getpgrp())
        if self._tty is not None:
            # A shell does this for a job that was killed, but it will see us exit.
            if was_held and was_killed and self._modes:
                with suppress(termios.error):
                    termios.tcsetattr(self._tty, termios.TCSANOW, self._modes)
            os.close(self._tty)
        signal.signal(signal.SIGTTOU, self._on_output)
        return was_held

    def _suspend(self, number: int, *, whole_job: bool) -> None:
        handler = signal.signal(number, signal.SIG_DFL)
        os.kill(0 if whole_job and self._tty is not None else os.getpid(), number)
        signal.signal(number, handler)
        if not self.lend():
            self._resume()

    def _resume(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._group, signal.SIGCONT)

    def _move(self, holder: int, taker: int) -> bool:
        with suppress(OSError):  # it was hung up, or the taker is gone
            if self._tty is not None and os.tcgetpgrp(self._tty) == holder:
                os.tcsetpgrp(self._tty, taker)
                return True
        return False


def die_of_interrupt(*, whole_job: bool) -> None:
    """A shell leaves a loop or a script only if its command died of SIGINT, not for code 130."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.kill(0 if whole_job else os.getpid(), signal.SIGINT)


def _is_pipe(descriptor: int) -> bool:
    with suppress(OSError):
        mode = os.fstat(descriptor).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
    return False
