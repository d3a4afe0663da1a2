"""Where two runs part. Digests are keyed for each run, so only the values can be compared."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from typing import Any, Literal, NamedTuple, TypedDict

from ledger.queries.audit import FindingRow, finding_row
from ledger.queries.content.envelope import NOT_COMPARED, without
from ledger.queries.content.outline import Fact, outline
from ledger.queries.content.requests import Numbering, fields_of
from ledger.queries.rows import ShownContent
from ledger.queries.run.history import History

_ABSENT = object()
_WHOLE, _PARTIAL = ("exact", "repr"), ("redacted", "cut")


class Difference(TypedDict):
    """`a` and `b` are None for a run that has nothing there."""

    of: str
    number: int | None
    what: str
    path: str
    version_a: int | None
    version_b: int | None
    a: ShownContent | None
    b: ShownContent | None


class RunDiff(TypedDict):
    run_a: str
    run_b: str
    verdict: Literal["same", "different", "unknown"]
    differences: list[Difference]
    not_compared: list[Difference]  # with the form of each side, and no value
    findings: list[FindingRow]


class _Parting(NamedTuple):
    path: str
    a: Any
    b: Any


def diff_runs(a: History, b: History) -> RunDiff:
    """Calls are paired by their order in each run. The earliest difference comes first."""
    differences, not_compared, comparer = list[Difference](), list[Difference](), _Comparer()
    for ours, theirs in _pairs(outline(a), outline(b)):
        left, right = _content(a, ours), _content(b, theirs)
        either = ours or theirs
        assert either is not None
        whole: Difference = {
            "of": either.of,
            "number": either.number,
            "what": either.what,
            "path": "",
            "version_a": ours.version if ours else None,
            "version_b": theirs.version if theirs else None,
            "a": left,
            "b": right,
        }
        if left is None or right is None:
            # An import keeps no request, and a call that one run lacks has a line of its own.
            if either.what != "prompt":
                differences.append(whole)
            elif (b if ours else a).state.started.is_imported:
                not_compared.append(_without_values(whole))
            continue
        forms = {left["form"], right["form"]}
        if forms.issubset(_WHOLE) or (len(forms) == 1 and forms.issubset(_PARTIAL)):
            for path, x, y in comparer.partings(either.what, left["value"], right["value"]):
                sides = _side(left, x), _side(right, y)
                differences.append({**whole, "path": path, "a": sides[0], "b": sides[1]})
        if not forms.issubset(_WHOLE):
            not_compared.append(_without_values(whole))
    findings = [finding_row(finding) for run in (a, b) for finding in run.all_findings]
    is_in_doubt = not_compared or findings
    return {
        "run_a": a.run_id,
        "run_b": b.run_id,
        "verdict": "different" if differences else "unknown" if is_in_doubt else "same",
        "differences": differences,
        "not_compared": not_compared,
        "findings": findings,
    }


def _pairs(ours: list[Fact], theirs: list[Fact]) -> list[tuple[Fact | None, Fact | None]]:
    """In the first run's order. What only the second has follows what came before it there."""
    places = {fact.key: place for place, fact in enumerate(ours)}
    partners = {fact.key: fact for fact in theirs}
    extras: dict[int, list[Fact]] = {}
    place = -1
    for fact in theirs:
        place = max(place, places.get(fact.key, place))
        if fact.key not in places:
            extras.setdefault(place, []).append(fact)
    pairs: list[tuple[Fact | None, Fact | None]] = [(None, fact) for fact in extras.get(-1, ())]
    for place, fact in enumerate(ours):
        pairs.append((fact, partners.get(fact.key)))
        pairs += [(None, extra) for extra in extras.get(place, ())]
    return pairs


def _content(history: History, fact: Fact | None) -> ShownContent | None:
    if fact is None:
        return None
    return history.content(fact.digest) if fact.digest else {"value": fact.value, "form": "exact"}


def _side(content: ShownContent, value: Any) -> ShownContent | None:
    return None if value is _ABSENT else {**content, "value": value}


def _without_values(whole: Difference) -> Difference:
    a, b = whole["a"], whole["b"]
    return {**whole, "a": a and _side(a, None), "b": b and _side(b, None)}


class _Comparer:
    def __init__(self) -> None:
        self._numbering = Numbering()
        self._compared: set[tuple[str, int, int]] = set()

    def partings(self, what: str, a: Any, b: Any) -> Iterator[_Parting]:
        if what == "prompt":
            return self._of_requests(a, b)
        if what == "reply":
            a, b = without(NOT_COMPARED, a), without(NOT_COMPARED, b)
        return _partings("", a, b, is_arguments=what == "arguments")

    def _of_requests(self, a: Any, b: Any) -> Iterator[_Parting]:
        """Requests repeat their conversation, so each difference is given only where it is new."""
        ours, theirs = fields_of(a), fields_of(b)
        for name in ours | theirs:
            if name in NOT_COMPARED or name == "model":
                continue
            x, y = ours.get(name, _ABSENT), theirs.get(name, _ABSENT)
            are_lists = isinstance(x, list) and isinstance(y, list)
            items = zip_longest(x, y, fillvalue=_ABSENT) if are_lists else [(x, y)]
            for place, (one, other) in enumerate(items):
                key = name, self._numbering.of(one), self._numbering.of(other)
                if key[1] != key[2] and key not in self._compared:
                    self._compared.add(key)
                    path = f"{name}[{place}]" if are_lists else name
                    yield from _partings(
                        path, without(NOT_COMPARED, one), without(NOT_COMPARED, other)
                    )


def _partings(path: str, a: Any, b: Any, *, is_arguments: bool = False) -> Iterator[_Parting]:
    """The innermost places where two values differ."""
    if is_arguments:
        a, b = _parsed(a), _parsed(b)
    if isinstance(a, dict) and isinstance(b, dict):
        for key in a | b:
            inner = f"{path}.{key}" if path else key
            x, y = a.get(key, _ABSENT), b.get(key, _ABSENT)
            yield from _partings(inner, x, y, is_arguments=key == "arguments")
    elif isinstance(a, list) and isinstance(b, list):
        for place, (x, y) in enumerate(zip_longest(a, b, fillvalue=_ABSENT)):
            yield from _partings(f"{path}[{place}]", x, y)
    elif a != b or isinstance(a, bool) != isinstance(b, bool):
        yield _Parting(path, a, b)


def _parsed(arguments: Any) -> Any:
    """Some providers send a tool's arguments as JSON inside a string."""
    # With more brackets it might nest too deeply to walk, so it is compared as text.
    if isinstance(arguments, str) and arguments.count("{") + arguments.count("[") < 200:
        with suppress(ValueError):
            if isinstance(value := json.loads(arguments, parse_constant=str), dict):
                return value
    return arguments
