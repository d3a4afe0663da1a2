"""A pytest plugin that removes the costs which have nothing to do with what a test checks."""

import gc
import os
import shutil
import sys
import tempfile

import pytest

MEMORY_FOLDER, NEEDED_BYTES = "/dev/shm", 2 * 2**30
MANY_MODULES = 50
_frozen_modules = 0


def _can_hold_the_tests_files(folder):
    return (
        os.access(folder, os.W_OK)
        and shutil.disk_usage(folder).free >= NEEDED_BYTES
        and not os.statvfs(folder).f_flag & os.ST_NOEXEC
    )


def pytest_configure():
    # Many images switch this off, and each worker and subprocess would compile the project anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # Every commit still syncs, but waits for no disk. Only a loss of power could tell.
    if "TMPDIR" not in os.environ and _can_hold_the_tests_files(MEMORY_FOLDER):
        os.environ["TMPDIR"] = tempfile.tempdir = MEMORY_FOLDER


def _freeze_heap():
    """Keep the collector off the imported libraries."""
    from ledger.frameworks.tools import watch_tools

    global _frozen_modules
    _frozen_modules = len(sys.modules)
    watch_tools()  # as an application's decorators would have done
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()
    try:
        return (yield)
    finally:
        _freeze_heap()
        gc.enable()


def pytest_collection_modifyitems(items):
    """The fault tests wait out real outages. Run last, they would leave the other workers idle."""
    items.sort(key=lambda item: not item.nodeid.startswith("tests/torture/"))


def pytest_runtest_logfinish():
    if len(sys.modules) > _frozen_modules + MANY_MODULES:
        gc.collect()
        _freeze_heap()
