"""Names for runs and for their owners."""

import os
import secrets
import socket
import time

from projections.values import label

_ALPHABET = "0123456789abcdefghjkmnpqrstvwxyz"  # in byte order, without look-alike letters
TIME_CHARS, RANDOM_CHARS = 11, 7
_last_us = 0


def new_run_id() -> str:
    """A run's id: microseconds on the wall clock, then random bits, so ids sort by creation."""
    global _last_us
    _last_us = now_us = max(time.time_ns() // 1_000, _last_us + 1)
    return spelled(now_us << 5 * RANDOM_CHARS | secrets.randbits(5 * RANDOM_CHARS))


def spelled(number: int) -> str:
    places = reversed(range(TIME_CHARS + RANDOM_CHARS))
    return "".join(_ALPHABET[number >> 5 * place & 31] for place in places)


def new_owner() -> str:
    """A name for one claim on a run: unique, and enough for a person to find the process."""
    return label(f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(4)}")
