"""Tell another name for a model from the name of another model."""

import re

# A vendor's path, or Bedrock's region and vendor: "openai/", "us.anthropic.".
_PREFIX = re.compile(r"^(.*/)?([a-z-]+\.(?=[a-z]))*")
# A date or a revision, and a word that chooses a route and not a model.
_SUFFIX = re.compile(
    r"([-@](20\d\d-\d\d-\d\d|\d\d-20\d\d|\d\d-\d\d|20\d{6}|\d{4}|0\d\d|latest|preview)"
    r"|-v\d:\d|(?<=\d)-v1|:(latest|free|nitro|floor|online|exacto)|\[\d+[km]\])+$"
)


def is_same_model(one: str, other: str) -> bool:
    """Whether two names differ only by a date, a vendor's prefix or the order of their parts."""
    return one == other or _parts(one) == _parts(other)


def _parts(name: str) -> tuple[list[str], list[str]]:
    bare = _SUFFIX.sub("", _PREFIX.sub("", name.lower()))
    parts = re.split(r"[-._: ]", bare)
    # Numbers keep their order: 4.5 is not 5.4.
    return sorted(p for p in parts if not p.isdigit()), [p for p in parts if p.isdigit()]
