"""What the formats share whose path names the model, and on Vertex AI its region."""

import re
from copy import copy
from typing import ClassVar, Self

from ledger.providers.base import Json, WireFormat, text

_LOCATION = re.compile(r"/locations/([a-z][a-z0-9-]*)/")
# Vertex charges more in a region than at its global endpoint, but not for these older models.
_ONE_PRICE = re.compile(r"claude-(3|(opus|sonnet)-4(-1)?(@|$))|gemini-[12]\.")


def vertex_region(path: str) -> str | None:
    """The region that a path names, unless that is the global endpoint."""
    named = _LOCATION.search(path)
    return named[1] if named and named[1] != "global" else None


class NamedInPath(WireFormat):
    """A format that is known by a pattern for its path, with a group called `model`."""

    path_pattern: ClassVar[str]

    _named: re.Match[str]

    def for_path(self, path: str) -> Self | None:
        if (named := re.search(self.path_pattern, path)) is None:
            return None
        found = copy(self)
        found._named = named  # noqa: SLF001
        return found

    def model_name(self, body: Json) -> str | None:
        return self._named["model"] or text(body.get("model"))

    def _regional_fee(self) -> dict[str, int]:
        is_dearer = vertex_region(self._named.string) and not _ONE_PRICE.match(self._named["model"])
        return {"regional_endpoint": 1} if is_dearer else {}
