"""Which run and step the calling code is in.

A block in plain code sets a context variable, which tasks inherit and bare threads do not. A
generator shares its reader's context, so a block in one is bound to the generator's frame instead,
and is found on the stack. Leaving a block takes no lock, because the collector may do it.
"""

import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from ledger.background.threads import is_collecting
from ledger.errors import LedgerError
from ledger.gate import stack_frames
from ledger.gate.handle import RunHandle, is_wrap_up

T = TypeVar("T")


class Scope(NamedTuple):
    """A run, and the step of it that the code is in, if any."""

    run: RunHandle
    step: int | None = None


class Unknown(NamedTuple):
    """In place of a scope that cannot be known."""

    why: str


ABANDONED = Unknown("it was made while Python cleaned up an abandoned generator or object")
_COPIED = Unknown(
    "its context was copied while a generator had a block open, by the generator or by its reader"
)
Found = Scope | Unknown | None


class _Binding:
    """A block that is bound to frames. It refers to them and to the run only weakly."""

    def __init__(self, block: "OpenBlock", run_id: str | None) -> None:
        self.block, self.run_id = weakref.ref(block), run_id
        self.frame_ids = [id(frame) for frame in block.frames]
        self.host = _host()
        self.casts_doubt = True  # on the copies of a context that it was entered in
        for frame_id in self.frame_ids:
            _bindings[frame_id] = (*_bindings.get(frame_id, ()), self)

    def remove(self) -> None:
        frame_ids, self.frame_ids = self.frame_ids, []
        for frame_id in frame_ids:
            if rest := tuple(other for other in _bindings[frame_id] if other is not self):
                _bindings[frame_id] = rest
            else:
                del _bindings[frame_id]


class LaterReader:
    """A task or thread that may resume a generator which another began.

    Like the first reader, it cannot tell whether a copy of its context was made by the generator.
    """

    def __init__(self, binding: _Binding, host: int | None = None) -> None:
        self.binding, self.run_id = binding, binding.run_id
        self.host = host  # None until its task exists
        self.has_resumed = False

    @property
    def casts_doubt(self) -> bool:
        return self.host is not None and (self.has_resumed or bool(self.binding.frame_ids))


_Readings = tuple[_Binding | LaterReader, ...]


class _Setting(NamedTuple):
    """What a context says of the scope."""

    found: Found = None
    within: _Binding | None = None  # the bound block that it was made in, and so overrides
    host: int | None = None  # the task or thread that made it
    is_from_generator: bool = False


_bindings: dict[int, tuple[_Binding, ...]] = {}  # by the id of a frame, outermost first
_never_left: list[_Binding] = []  # of blocks that were dropped while open
_NO_SETTING = _Setting()
_setting: ContextVar[_Setting] = ContextVar("haltledger_scope", default=_NO_SETTING)
_entered_here: ContextVar[_Readings] = ContextVar("haltledger_generators", default=())


def _after_collection(phase: str, info: object) -> None:
    if _never_left and phase == "stop":  # newer Pythons skip the callback of a late weak reference
        _forget_lost_blocks()


def _forget_lost_blocks(_: object = None) -> None:
    for binding in _never_left.copy():
        if binding.block() is None:
            binding.casts_doubt = False
            binding.remove()
            with suppress(ValueError):  # another thread came first
                _never_left.remove(binding)


gc.callbacks.append(_after_collection)


class OpenBlock:
    """A scope, from entering its block to `leave`. Whoever enters the block must keep this."""

    def __init__(self, found: Found, holders: list[FrameType], *, sets_context: bool) -> None:
        self.found = found
        self.frames = holders  # kept, so that no other frame can take their ids
        self._binding = self._own = None
        if sets_context and not is_collecting():
            self._outer = _setting.get()
            self._own = _Setting(found, _innermost_binding(outside=holders), _host())
            _setting.set(self._own)
        if holders:
            self._binding = _Binding(self, _run_id(found))

    @classmethod
    def entered_at(cls, frame: FrameType, scope: Scope) -> "OpenBlock":
        """Open `scope` for the code whose `with` statement led to `frame`."""
        generators, in_plain_code = stack_frames.holders_of_block(frame)
        block = cls(scope, generators, sets_context=in_plain_code)
        if block._binding is not None and not in_plain_code and not is_collecting():
            earlier = (binding for binding in _entered_here.get() if binding.casts_doubt)
            _entered_here.set((*earlier, block._binding))
        return block

    def leave(self) -> None:
        """Any thread may do this, in the midst of another run, whose scope stays as it is."""
        self.frames, may_set = [], not is_collecting()
        if (binding := self._binding) is not None:
            binding.remove()
            entered = _entered_here.get()
            own = [
                r for r in entered if may_set and _binding_of(r) is binding and r.host == _host()
            ]
            binding.casts_doubt &= binding in own
            for reader in own:
                if isinstance(reader, LaterReader):
                    reader.has_resumed = True
            if own:
                _entered_here.set(tuple(other for other in entered if other not in own))
        if self._own is not None and may_set:
            now = _setting.get()
            if _run_id(now.found) == _run_id(self.found):
                # Not `reset`, which raises when a framework leaves the block in another context.
                _setting.set(self._outer)

    def __del__(self) -> None:
        # The collector has cleared the weak reference, but may yet revive an async generator
        # to close it. This one lasts until the block is really gone.
        if (binding := self._binding) is not None and binding.frame_ids:
            binding.block = weakref.ref(self, _forget_lost_blocks)
            _never_left.append(binding)


def _binding_of(reading: _Binding | LaterReader) -> _Binding:
    return reading.binding if isinstance(reading, LaterReader) else reading


def _run_id(found: Found) -> str | None:
    return found.run.id if isinstance(found, Scope) else None


def _host() -> int:
    task = stack_frames.current_task()
    return threading.get_ident() if task is None else id(task)


def _innermost_binding(outside: list[FrameType] | None = None) -> _Binding | None:
    if not _bindings:
        return None
    stack = stack_frames.enclosing_frames()
    is_incomplete = stack_frames.is_closing_generator() and any(
        map(stack_frames.is_delegating, _bound())
    )
    for frame in stack_frames.with_delegators(stack) if is_incomplete else stack:
        if (bound := _bindings.get(id(frame))) and frame not in (outside or ()):
            return bound[-1]
    return None


def _bound() -> Iterator[FrameType]:
    for bindings in _bindings.copy().values():
        if (block := bindings[-1].block()) is not None:
            yield from block.frames


def _look_up() -> _Setting:
    """The caller's scope, as a setting that holds without the caller's stack."""
    setting, binding = _setting.get(), _innermost_binding()
    if is_collecting() and (binding is not None or setting.found is not None):
        return _Setting(ABANDONED, binding, is_from_generator=True)
    if binding is not None:
        if setting.within is binding:
            return setting._replace(is_from_generator=True)
        block = binding.block()
        return _Setting(ABANDONED if block is None else block.found, binding, None, True)
    if (entered := _entered_here.get()) and setting.host != (host := _host()):
        run_id = _run_id(setting.found)
        if any(b.casts_doubt and b.host != host and b.run_id != run_id for b in entered):
            return _Setting(_COPIED, is_from_generator=True)
    return setting


def find_scope() -> Scope | None:
    """The caller's scope, or None outside any run. It raises rather than guess."""
    found = _look_up().found
    if isinstance(found, Unknown):
        raise LedgerError(
            f"cannot tell which run this call belongs to: {found.why}; name the run with "
            "book.wrap(client, run=run) or book.tool(function, run=run)"
        )
    return found


def set_scope(found: Found) -> None:
    """Put the rest of this context's work in a scope."""
    _setting.set(_Setting(found, _innermost_binding(), _host()))
    _entered_here.set(())


@contextmanager
def in_scope(scope: Scope) -> Iterator[None]:
    """Put the code in this block in a scope, without entering a run or a step."""
    block = OpenBlock(scope, [], sets_context=True)
    try:
        yield
    finally:
        block.leave()


def scoped_context() -> Context:
    """A copy of the context, for work that is done elsewhere on the caller's behalf."""
    context = copy_context()
    pin_scope(context)
    return context


def pin_scope(context: Context) -> Callable[[], None] | None:
    """Write the caller's scope into a context that would not tell it. Returns how to undo that."""
    pinned, before = _look_up(), context.get(_setting, _NO_SETTING)
    entered = context.get(_entered_here, ())
    is_readers_copy = entered and before is pinned and entered == _entered_here.get()
    if pinned is _setting.get() and not is_readers_copy:
        return None

    def write(setting: _Setting, bindings: _Readings) -> None:
        _setting.set(setting)
        _entered_here.set(bindings)

    def undo() -> None:
        if context.get(_setting) is pinned:
            context.run(write, before, entered)

    context.run(write, pinned, ())
    return undo


def pass_on_reading(context: Context) -> list[LaterReader]:
    """A reader's new task, which runs in `context`, may go on reading its open generators."""
    open_blocks = {b for b in map(_binding_of, _entered_here.get()) if b.frame_ids}
    if not open_blocks or context.get(_setting, _NO_SETTING).is_from_generator:
        return []
    readers = list(map(LaterReader, open_blocks))
    context.run(_entered_here.set, tuple(readers))
    return readers


def resuming(work: Callable[..., T], arguments: Iterable[object]) -> Callable[..., T]:
    """`work`, for a context that is used once, in which it reads the generators in `arguments`."""
    frames = stack_frames.generators_read_through(arguments) if _bindings else ()
    if not (bound := [binding for frame in frames for binding in _bindings.get(id(frame), ())]):
        return work

    def resume(*args: Any) -> T:
        readers = [LaterReader(binding, _host()) for binding in bound]
        for reader in readers:
            reader.has_resumed = True
        _entered_here.set((*_entered_here.get(), *readers))
        return work(*args)

    return resume


def carrying_scope(work: Callable[..., T]) -> Callable[..., T]:
    """`work`, to be run on another thread in the caller's scope, whatever context it runs in."""
    setting = _look_up()
    if not (setting.is_from_generator or _entered_here.get()):
        return work
    found = setting.found

    def carried(*args: Any, **kwargs: Any) -> T:
        block = OpenBlock(found, [sys._getframe()], sets_context=False)
        try:
            return work(*args, **kwargs)
        finally:
            block.leave()

    return carried


def named_run(run: RunHandle) -> RunHandle:
    """The run that the caller named, or its wrap-up if the caller is inside that."""
    found = _look_up().found
    is_inside = isinstance(found, Scope) and found.run.id == run.id and is_wrap_up(found.run)
    return found.run if isinstance(found, Scope) and is_inside else run


def callers_step(run: RunHandle) -> int | None:
    found = _look_up().found
    return found.step if isinstance(found, Scope) and found.run is run else None
