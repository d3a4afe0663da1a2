"""A call belongs to the block that it was made in, also when a generator holds that block."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from contextvars import Context, copy_context

import anyio
import pytest
from anyio.from_thread import start_blocking_portal

from ledger import Halted, LedgerError, Limits, tool
from ledger.gate.scope import find_scope
from tests.support.ledger_reader import events_of, rows


@pytest.fixture
def db(sqlite_db):
    return sqlite_db


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def where():
    try:
        scope = find_scope()
    except LedgerError as error:
        return "unknown" if "run=run" in str(error) else error
    return scope and scope.run._options.name


async def awhere():
    await asyncio.sleep(0)
    return where()


def on_thread(work, *args):
    got = []
    thread = threading.Thread(target=lambda: got.append(work(*args)))
    thread.start()
    thread.join()
    return got[0]


def on_thread_with_context():
    got = []
    thread = threading.Thread(target=copy_context().run, args=(lambda: got.append(where()),))
    thread.start()
    thread.join()
    return got[0]


def in_pool():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(copy_context().run, where).result()


def on_another_threads_loop():
    with start_blocking_portal() as portal:
        loop = portal.call(asyncio.get_running_loop)
        return asyncio.run_coroutine_threadsafe(awhere(), loop).result()


def nested():
    def inner():
        yield where()

    return next(inner())


async def in_task_group():
    async with asyncio.TaskGroup() as group:
        task = group.create_task(awhere())
    return task.result()


async def after_a_failed_await():
    """The task resumes by `throw`, which leaves the outer generators off the stack."""

    async def inner():
        loop = asyncio.get_running_loop()
        failing = loop.create_future()
        loop.call_soon(failing.set_exception, OSError())
        with suppress(OSError):
            await failing
        yield where()

    return [found async for found in inner()].pop()


PLAIN = {
    "directly": where,
    "nested": nested,
    "pool": in_pool,
    "thread": on_thread_with_context,
    "other_loop": on_another_threads_loop,
    "new_loop": lambda: asyncio.run(awhere()),
    "new_loop_worker": lambda: asyncio.run(anyio.to_thread.run_sync(where)),
}
AWAITED = {
    "directly": awhere,
    "task": lambda: asyncio.create_task(awhere()),
    "task_with_context": lambda: asyncio.create_task(awhere(), context=copy_context()),
    "task_group": in_task_group,
    "to_thread": lambda: asyncio.to_thread(where),
    "anyio": lambda: anyio.to_thread.run_sync(where),
    "anyio_in_task": lambda: asyncio.create_task(anyio.to_thread.run_sync(where)),
    "thrown": after_a_failed_await,
}
READERS = {
    "next": next,
    "fresh_context": lambda items: copy_context().run(next, items),
    "other_thread": lambda items: on_thread(next, items),
}


def agent(book, name, ask=where):
    with book.run(name):
        while True:
            yield ask()


async def async_agent(book, name, ask=awhere):
    async with book.run(name):
        while True:
            yield await ask()


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("ask", PLAIN.values(), ids=PLAIN)
def test_generators_read_in_turn_keep_their_runs(book, ask, read):
    ann, bob = agent(book, "ann", ask), agent(book, "bob", ask)
    assert [read(ann), ask(), read(bob), ask()] == ["ann", None, "bob", None]
    with book.run("reader"):
        assert [read(ann), ask(), read(bob), ask()] == ["ann", "reader", "bob", "reader"]
        ann.close()
        assert [ask(), read(bob)] == ["reader", "bob"]
    bob.close()
    assert ask() is None


@pytest.mark.parametrize(
    "read", [anext, lambda items: asyncio.ensure_future(anext(items))], ids=["anext", "new_task"]
)
@pytest.mark.parametrize("ask", AWAITED.values(), ids=AWAITED)
def test_async_generators_read_in_turn_keep_their_runs(book, ask, read):
    async def main():
        ann, bob = async_agent(book, "ann", ask), async_agent(book, "bob", ask)
        assert [await read(ann), await read(bob), await ask()] == ["ann", "bob", None]
        async with book.run("reader"):
            assert [await read(ann), await read(bob), await ask()] == ["ann", "bob", "reader"]
            await ann.aclose()
            assert [await ask(), await read(bob)] == ["reader", "bob"]
        await bob.aclose()
        assert await ask() is None

    asyncio.run(main())


def test_a_task_keeps_its_run_while_the_generator_waits(book):
    async def main():
        go = asyncio.Event()

        async def later():
            await go.wait()
            return where()

        async def stream():
            async with book.run("ann"):
                yield asyncio.create_task(later())

        items = stream()
        own, readers = await anext(items), asyncio.create_task(later())
        go.set()
        assert await asyncio.gather(own, readers) == ["ann", None]
        await items.aclose()

    asyncio.run(main())


def test_a_generator_on_a_worker_can_call_back_into_the_loop(book):
    async def main():
        ann = agent(book, "ann", lambda: anyio.from_thread.run(awhere))
        async with book.run("reader"):
            assert [await anyio.to_thread.run_sync(next, ann) for _ in range(2)] == ["ann"] * 2
        ann.close()

    asyncio.run(main())


def test_a_loop_that_generators_share_keeps_their_tasks_apart(book):
    with asyncio.Runner() as runner:
        runner.get_loop()
        ann, bob = (agent(book, name, lambda: runner.run(awhere())) for name in ("ann", "bob"))
        assert [next(ann), next(bob), runner.run(awhere()), next(ann)] == [
            "ann",
            "bob",
            None,
            "ann",
        ]


@pytest.mark.parametrize("ask", PLAIN.values(), ids=PLAIN)
def test_the_innermost_block_wins(book, ask):
    def helper():
        with book.run("helper"):
            inner = agent(book, "inner", ask)
            return [ask(), next(inner), ask()]

    def outer():
        with book.run("outer"):
            yield [*helper(), ask()]
            yield from agent(book, "delegate", ask)

    items = outer()
    assert [*next(items), next(items)] == ["helper", "inner", "helper", "outer", "delegate"]
    items.close()


@contextmanager
def decorated(book, name):
    with book.run(name):
        yield


@contextmanager
def delegating(book, name):
    yield from decorated.__wrapped__(book, name)


@contextmanager
def stacked(book, name):
    with ExitStack() as stack:
        yield stack.enter_context(decorated(book, name))


class Wrapper:
    def __init__(self, book, name):
        self.run = book.run(name)

    def __enter__(self):
        return self.run.__enter__()

    def __exit__(self, *error):
        return self.run.__exit__(*error)


@pytest.mark.parametrize("wrapper", [decorated, delegating, stacked, Wrapper])
def test_a_wrapper_hands_its_block_to_its_user(book, wrapper):
    def stream():
        with wrapper(book, "ann"):
            yield where()
            yield where()

    with wrapper(book, "reader"):
        items = stream()
        assert [next(items), where(), on_thread(next, items)] == ["ann", "reader", "ann"]
        assert [*items, in_pool()] == ["reader"]
    assert where() is None


def test_a_block_belongs_to_the_holder_of_its_exit_stack(book):
    def begin(stack, name):
        return tuple(stack.enter_context(book.run(each)) for each in [name])

    def stream():
        with ExitStack() as stack:
            begin(stack, "ann")
            yield where()
            yield where()

    with ExitStack() as stack:
        begin(stack, "reader")
        items = stream()
        assert [next(items), where(), on_thread(next, items)] == ["ann", "reader", "ann"]
        items.close()


def test_an_async_wrapper_hands_its_block_to_its_user(book):
    async def opened(name):
        async with AsyncExitStack() as stack:
            yield await stack.enter_async_context(book.run(name))

    @asynccontextmanager
    async def wrapper(name):
        async for run in opened(name):
            yield run

    async def stream():
        async with wrapper("ann"):
            yield where()

    async def main():
        async with wrapper("reader"):
            assert [(found, where()) async for found in stream()] == [("ann", "reader")]
        assert where() is None

    asyncio.run(main())


@pytest.fixture
def fixtures_run(book):
    with book.run("fixture"):
        yield


def test_a_fixture_hands_its_block_to_the_test(fixtures_run):
    assert where() == "fixture"


def test_steps_in_generators_keep_their_calls(book, db):
    @tool
    def note(who):
        return who

    def turn(run, who):
        with run.step():
            yield note(who)
            yield note(who)

    with book.run("task") as run:
        list(zip(turn(run, "ann"), turn(run, "bob"), strict=True))
    started = [event for event in events_of(db, run.id) if hasattr(event, "arguments")]
    assert [event.step for event in started] == [1, 2, 1, 2]


def test_a_context_copied_by_hand_is_refused_unless_the_run_is_named(book):
    ran = []
    send = tool(lambda: ran.append(1))

    def attempt(function):
        with pytest.raises(LedgerError, match="run=run"):
            function()
        return "refused"

    def stream():
        with book.run("ann") as run:
            yield run, copy_context()

    items = stream()
    run, context = next(items)
    assert on_thread(context.run, attempt, send) == "refused"
    on_thread(context.run, book.tool(send, run=run))
    items.close()
    assert on_thread(context.run, attempt, send) == "refused"
    assert (ran, on_thread(copy_context().run, where)) == ([1], None)


@pytest.mark.parametrize("by_collector", [False, True], ids=["refcount", "collector"])
@pytest.mark.parametrize("delegates", [False, True], ids=["itself", "yield_from"])
def test_an_abandoned_generator_leaves_the_current_run_alone(
    book, db, no_collector, by_collector, delegates
):
    seen = []

    def inner():
        try:
            yield
        finally:
            seen.append(where())

    def stream():
        with book.run("ann"):
            try:
                yield from inner() if delegates else [None]
            finally:
                seen.append(where())

    held = [stream()]
    next(held[0])
    if by_collector:
        held.append(held)
    send = tool(lambda: None)
    with pytest.raises(Halted), book.run("bob", Limits(max_tool_calls=1)):
        del held
        gc.collect()
        send()
        send()
    assert seen == ["unknown" if by_collector else "ann"] * (1 + delegates)
    assert rows(db, "SELECT tool_calls FROM runs WHERE name = 'bob'")[0][0] == 1


def test_a_collected_async_generator_cleans_up_outside_the_current_run(book, no_collector):
    seen = []

    async def main():
        closed = asyncio.Event()

        async def stream():
            try:
                async with book.run("ann"):
                    try:
                        yield
                    finally:
                        seen.append(where())
            finally:
                seen.append(where())
                closed.set()

        held = [stream()]
        await anext(held[0])
        held.append(held)
        async with book.run("bob"):
            del held
            gc.collect()
            await closed.wait()
            seen.append(where())

    asyncio.run(main())
    assert seen == ["ann", "unknown", "bob"]


def test_a_run_that_its_generator_never_left_is_not_kept_alive(book):
    def stream():
        run = book.run("ann").__enter__()
        yield weakref.ref(run)

    context = Context()
    run = context.run(next, stream())
    gc.collect()
    assert run() is None
    assert on_thread(context.run, where) is None
