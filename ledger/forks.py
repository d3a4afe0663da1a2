"""Keep a forked child from waiting for a lock that another thread of its parent held.

Much is loaded and built on first use, to keep the commands quick, so a fork can fall in the middle.
Neither Python's locks for imports nor pydantic's for schemas have a public name.
"""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from importlib import import_module
from typing import Any

_LONGEST_WAIT_SECONDS = 5
# Not the application's own modules: importing one may last as long as the program does.
_LIBRARIES = sys.stdlib_module_names | {
    *("ledger", "projections", "eventsourcing", "genai_prices", "psycopg", "pydantic"),
    *("anthropic", "anyio", "httpcore", "httpcore2", "httpx", "httpx2", "openai"),
}

_import_locks = import_module("importlib._bootstrap")._module_locks
_cache_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def on_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there are forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def cache_lock() -> threading.Lock:
    """A lock that is free in a child. What it guards must be usable when half updated."""
    lock = threading.Lock()
    _cache_locks.add(lock)
    return lock


def _imports_by_other_threads() -> list[str]:
    return [
        name
        for name, reference in _import_locks.copy().items()
        if name.partition(".")[0] in _LIBRARIES
        and getattr(reference(), "owner", None) not in (None, threading.get_ident())
    ]


def _wait_for_imports() -> None:
    give_up_at = time.monotonic() + _LONGEST_WAIT_SECONDS
    while _imports_by_other_threads() and time.monotonic() < give_up_at:
        time.sleep(0.005)


def _free_locks() -> None:
    # An import that began after the wait starts over in the child, and so does a schema's build.
    for name in _imports_by_other_threads():
        del _import_locks[name]
        if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
            del sys.modules[name]
    if hasattr(pydantic := sys.modules.get("pydantic.main"), "_rebuild_lock"):
        vars(pydantic)["_rebuild_lock"] = threading.RLock()
    for lock in _cache_locks:
        lock._at_fork_reinit()


on_fork(before=_wait_for_imports, after_in_child=_free_locks)
