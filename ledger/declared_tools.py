"""Which names have a decorated function, for as long as that function exists."""

from collections import Counter
from weakref import WeakSet


class DeclaredTools:
    """A set of names. It keeps no function alive."""

    def __init__(self) -> None:
        self._functions: dict[str, WeakSet[object]] = {}

    def add(self, name: str, function: object) -> None:
        self._functions.setdefault(name, WeakSet()).add(function)

    def __contains__(self, name: str) -> bool:
        return bool(self._functions.get(name))


decorated_in_process = DeclaredTools()
# By name, how often a decorated tool ran for no run that awaited it. It may have served any run.
unclaimed_entries: Counter[str] = Counter()
