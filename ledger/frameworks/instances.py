"""The live instances of a framework's class, which the framework itself does not list."""

import gc
from collections.abc import Iterator
from functools import cache, wraps
from typing import Any
from weakref import WeakValueDictionary


class Instances:
    """It searches the heap once, and from then on the class notes each new instance here."""

    def __init__(self, base: type) -> None:
        self._by_id: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._note_new_instances(base)
        kinds = set(_with_subclasses(base))
        referrers = gc.get_referrers(*kinds)
        # After `gc.freeze()` a search misses older objects. No instance is older than its class.
        self.is_complete = any(found is base.__mro__ for found in referrers)
        for found in referrers:
            if type(found) in kinds:
                self._note(found)

    def __iter__(self) -> Iterator[Any]:
        alive = (reference() for reference in self._by_id.valuerefs())
        return (instance for instance in alive if instance is not None)

    def _note(self, instance: object) -> None:
        try:
            self._by_id[id(instance)] = instance
        except TypeError:  # it takes no weak reference
            self.is_complete = False

    def _note_new_instances(self, base: Any) -> None:
        """In `__new__`, since a copy or an unpickled instance does not pass through `__init__`."""
        own = vars(base).get("__new__")

        @wraps(base.__init__, assigned=())  # so the class keeps its signature
        def new(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
            make = own or super(base, kind).__new__
            instance = make(kind) if make is object.__new__ else make(kind, *args, **kwargs)
            self._note(instance)
            return instance

        base.__new__ = staticmethod(new)


instances_of = cache(Instances)


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = type.__subclasses__(kind)
    for child in children:
        yield from _with_subclasses(child)
