"""Where two runs part, in words."""

from collections import Counter
from itertools import takewhile

from cli.terminal import clipped, heading, paragraph, say
from cli.views.formats import counted, recorded
from ledger.queries.content.diff import Difference, RunDiff

_MOST_SHOWN, _CONTEXT_CHARS = 10, 20
_FORM_WORDS = {"missing": "erased or not kept"}


def say_diff(diff: RunDiff) -> None:
    say(f"A is {diff['run_a']}, B is {diff['run_b']}.")
    for run_id in dict.fromkeys(finding["run_id"] for finding in diff["findings"]):
        paragraph(f"Run {run_id} fails its audit, so do not rely on what it holds.", colour="red")
    differences = diff["differences"]
    for number, difference in enumerate(differences[:_MOST_SHOWN]):
        heading(f"{'Then' if number else 'First difference'}: {_place(difference)}")
        _say_sides(difference)
    say()
    if (more := len(differences) - _MOST_SHOWN) > 0:
        say(f"And {counted(more, 'more difference')}, which --json lists.")
    if unknown := diff["not_compared"]:
        forms = Counter(
            side.get("fault", side["form"]) if side else "missing"
            for each in unknown
            for side in (each["a"], each["b"])
        )
        causes = [_FORM_WORDS.get(form, form) for form in forms if form not in ("exact", "repr")]
        paragraph(
            f"{counted(len(unknown), 'value')} could not be compared in full "
            f"({', '.join(causes)}), so the runs may part there. "
            f"The first is {_place(unknown[0])}."
        )
    if diff["verdict"] == "same":
        say("The runs are the same, apart from ids and times.")
    elif differences:
        say(f"{counted(len(differences), 'difference')} found.")
    else:
        say("No difference in what could be compared.")


def _place(difference: Difference) -> str:
    of, number = difference["of"], difference["number"]
    words = [f"{of} {number}"] if number else ["the refused request"] * (of == "refused")
    place = ", ".join([*words, difference["what"]]).replace("_", " ")
    return f"{place}, {difference['path']}" if difference["path"] else place


def _say_sides(difference: Difference) -> None:
    texts = [recorded(side) if side else "(none)" for side in (difference["a"], difference["b"])]
    if texts[0] == texts[1]:  # such as 1 and "1", or texts that differ only in their spaces
        texts = [ascii(side and side["value"]) for side in (difference["a"], difference["b"])]
    # A long text is shown from near where it parts.
    shared = sum(takewhile(bool, map(str.__eq__, *texts)))
    start = shared - _CONTEXT_CHARS if shared > 2 * _CONTEXT_CHARS else 0
    versions = difference["version_a"], difference["version_b"]
    for name, version, text in zip("AB", versions, texts, strict=True):
        event = f"event {version}" if version else ""
        clipped("..." * bool(start) + text[start:], f"  {name}  {event:<10} ")
