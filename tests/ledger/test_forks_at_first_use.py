"""A fork while another thread loads or builds something for the first time."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace

import pytest

import ledger
from ledger.log.stream_cache import _Recent
from projections.values import Value
from tests.support.processes import PATIENCE_SECONDS, run_children


@pytest.fixture
def pause():
    """`here` stops the first thread that calls it, for as long as `during` lasts."""
    reached, released = threading.Event(), threading.Event()

    def here():
        if not reached.is_set():
            reached.set()
            released.wait(PATIENCE_SECONDS)

    @contextmanager
    def during(work):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(work)
            assert reached.wait(PATIENCE_SECONDS)
            try:
                yield
            finally:
                released.set()

    return SimpleNamespace(here=here, during=during)


def child_can(work):
    def limited():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(PATIENCE_SECONDS)
        work()

    return run_children(limited) == [0]


def test_during_the_build_of_a_schema(pause):
    class Slow(int):
        @classmethod
        def __get_pydantic_core_schema__(cls, source, handler):
            pause.here()
            return handler(int)

    class Late(Value):
        number: Slow

    with pause.during(lambda: Late(number=1)):
        assert child_can(lambda: Late(number=2))


def test_during_an_import(pause, tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text("import ledger\nledger.pause()\nvalue = 1\n")
    monkeypatch.setattr(ledger, "__path__", [*ledger.__path__, str(tmp_path)])
    monkeypatch.setattr(ledger, "pause", pause.here, raising=False)
    monkeypatch.setattr("ledger.forks._LONGEST_WAIT_SECONDS", 0.05)

    with pause.during(lambda: import_module("ledger.slow")):
        assert child_can(lambda: import_module("ledger.slow").value)
    del sys.modules["ledger.slow"], ledger.slow


def test_during_the_update_of_a_cache(pause):
    class Key:
        def __hash__(self):
            pause.here()
            return 0

    cache = _Recent()
    with pause.during(lambda: cache.put(Key(), None)):
        assert child_can(lambda: cache.put("other", None))
