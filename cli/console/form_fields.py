"""What a form sent, as plain values."""

import re

from cli.console.visit import Problem, Visit


def sent_text(visit: Visit, name: str) -> str | None:
    """None for a field that was left empty."""
    return visit.form.get(name, "").strip() or None


def sent_count(visit: Visit, name: str) -> int:
    """A hidden field that says which state of the ledger the form was made for."""
    if not re.fullmatch(r"[0-9]{1,18}", text := visit.form.get(name, "")):
        raise Problem(400, f"the form lacks its field {name}; open the page again")
    return int(text)
