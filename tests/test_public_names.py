"""Every public name is supported for good, so none comes or goes unnoticed."""

import os
from contextlib import suppress
from pathlib import Path

from ledger import ApprovalNeeded, Halted, Ledger, Limits
from ledger.queries.keywords import Filters
from tests.formats import public_names

LIST = Path(__file__).parent / "formats" / "public_names.txt"


def later_objects():
    """What a program is handed, and the first release did not have."""
    with Ledger(":memory:") as book:

        @book.tool(needs_approval=True)
        def refund() -> str:
            return "refunded"

        with suppress(ApprovalNeeded), book.run("chat", key="k") as run:
            refund()
        book.approve(run.id, by="ops")
        with book.run("chat", key="k") as run:
            met = {"decided": book.run_approved(run, [refund]), "run.spent": run.spent}
        try:
            with book.run("short", Limits(max_tool_calls="nothing")) as run, run.tool_call("find"):
                pass
        except Halted as halt:
            met["wrap_up"] = book.wrap_up(halt)
    return met


def signature(parameters):
    words = []
    for name, kind, default in (each.split(" ", 2) for each in parameters):
        if kind == "KEYWORD_ONLY" and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}.get(kind, "")
        words.append(stars + name if default == "required" else f"{name}={default}")
    return f"({', '.join(words)})" if words else ""


def flag(name, given):
    value = "" if given["is_flag"] or name.startswith("argument") else "=X"
    text = name.replace("argument ", "ARG") + value + ("..." if given["repeats"] else "")
    return text if given["is_required"] else f"[{text}]"


def lines():
    today = public_names.describe()
    later = {name: public_names.members(thing) for name, thing in later_objects().items()}
    for owner, members in ({"ledger": today["exported"]} | today["objects"] | later).items():
        for name, parameters in members.items():
            yield f"{owner}.{name}{signature(parameters)}"
    yield f"**filters {' '.join(sorted(Filters.__annotations__))}"
    for command, flags in today["commands"].items():
        yield " ".join([command, *(flag(*each) for each in sorted(flags.items()))])


def test_the_public_names_are_those_listed():
    today = sorted(lines())
    if os.environ.get("HALTLEDGER_WRITE_DOCS"):
        LIST.write_text("\n".join(today) + "\n")

    assert today == LIST.read_text().splitlines(), (
        "A released name must stay, and a new one stays for good. If the change is meant, run: "
        "HALTLEDGER_WRITE_DOCS=1 pytest tests/test_public_names.py"
    )
