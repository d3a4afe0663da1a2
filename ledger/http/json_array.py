"""Find the objects in a JSON array whose bytes come in pieces, and end one early."""

import re

_OUTSIDE_STRING = re.compile(rb'["{}]')
_INSIDE_STRING = re.compile(rb'["\\]')


class ObjectEnds:
    """Remembers how far it has read, so that a long object is scanned once."""

    def __init__(self) -> None:
        self._read = self._depth = 0
        self._is_in_string = False

    def next_in(self, unframed: bytearray) -> int | None:
        """Where the first object ends. The caller then takes off the bytes up to there."""
        while mark := (_INSIDE_STRING if self._is_in_string else _OUTSIDE_STRING).search(
            unframed, self._read
        ):
            self._read = mark.end()
            if mark[0] == b"\\":
                self._read += 1
            elif mark[0] == b'"':
                self._is_in_string = not self._is_in_string
            else:
                self._depth += 1 if mark[0] == b"{" else -1
                if self._depth <= 0:
                    self._read = self._depth = 0
                    return mark.end()
        self._read = max(self._read, len(unframed))
        return None


def as_last_element(element: bytes, last_byte: bytes) -> bytes | None:
    """What ends an array that was sent up to `last_byte`. None unless that is between objects."""
    before = {b"": b"[", b"}": b","}.get(last_byte)
    return before and before + element + b"]"
