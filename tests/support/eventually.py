import time

from tests.support.processes import PATIENCE_SECONDS


def eventually(read, expected):
    """Wait for what another thread is about to write."""
    give_up_at = time.monotonic() + PATIENCE_SECONDS
    while (found := read()) != expected and time.monotonic() < give_up_at:
        time.sleep(0.01)
    assert found == expected
