"""A collection stops every thread, and under a budget's lock the whole fleet."""

import gc
import weakref

from ledger import Usage


def test_a_finished_call_is_freed_without_the_collector(book):
    gc.disable()
    try:
        with book.run("r") as run:
            with run.model_call("house", [{"content": "hi"}], max_output_tokens=5) as call:
                call.record("yo", Usage(input=3, output=2))
            call = weakref.ref(call)
            assert call() is None
    finally:
        gc.enable()
