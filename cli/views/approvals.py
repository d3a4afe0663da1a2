"""A request for approval, shown so that what a person reads is what will run."""

import json
from datetime import datetime

from cli.options import command_line
from cli.terminal import paragraph, say, to_json
from cli.views.actor import actor_words
from cli.views.formats import counted, moment, recorded, span
from ledger.queries.approvals import ApprovalRequest
from ledger.queries.rows import ShownContent
from projections.durations import MILLISECOND

INEXACT_WORDS = {
    "repr": "a value that is no JSON is shown as Python prints it.",
    "redacted": "the arguments were redacted, so this cannot be approved.",
    "cut": "only the start of the arguments was kept, so this cannot be approved.",
    "missing": "the arguments were not kept, so this cannot be approved.",
    "unreadable": "the arguments' record was altered, so this cannot be approved.",
}
_LEAD = 13


def say_approvals(requests: list[ApprovalRequest], now: datetime) -> None:
    undecided = [request for request in requests if request["decision"] is None]
    decided = [request for request in requests if request["decision"] is not None]
    for request in *undecided, *decided:
        _say_request(request, now)
        say()
    states = (
        (sum(not each["expired"] for each in undecided), "to decide"),
        (sum(not each["expired"] for each in decided), "to resume"),
        (sum(each["expired"] for each in requests), "expired"),
    )
    tally = ", ".join(f"{count:,} {state}" for count, state in states if count)
    say(f"{counted(len(requests), 'waiting run')}: {tally}.")
    if live := [request for request in undecided if not request["expired"]]:
        _suggest(live)


def _suggest(live: list[ApprovalRequest]) -> None:
    run, digest = (live[0]["id"], live[0]["digest"]) if len(live) == 1 else ("RUN", "DIGEST")
    terms = f"{run} --digest {digest} --by NAME"
    if any(each["second_try"] for each in live):
        say(f"  {command_line(f'approve {terms} --skip')}")
    if any(each["arguments"]["form"] in ("exact", "repr") for each in live):
        say(f"  {command_line(f'approve {terms}')}")
    say(f"  {command_line(f'reject {terms}')}")


def say_answer(request: ApprovalRequest) -> None:
    run_id, by, decision = request["id"], request["decided_by"], request["decision"]
    assert decision is not None  # it was just decided, or has expired
    if decision == "expired" and request["expires_at"]:
        when = moment(request["expires_at"])
        paragraph(f"Not approved: the request expired at {when}.", colour="red")
    else:
        paragraph(f"{decision.capitalize()} by {by}, in run {run_id} ({request['name']}).")
    _say_call(request)
    if request["note"]:
        _field("note", recorded(request["note"]))
    say()
    if request["status"] not in ("waiting", "expired"):
        if request["expired"] and decision == "rejected":
            say("The request had already expired.")
        paragraph(f"Run {run_id} is cancelled, and this call will not run.")
        return
    paragraph(next_step_words(request) + ("." if request["keyed"] else ":"))
    if not request["keyed"]:
        say(f'  driver.resume("{run_id}")')


def next_step_words(request: ApprovalRequest) -> str:
    """What follows from the decision, for a run that still waits."""
    decision, will = request["decision"], "The tool is not run again. The agent goes on"
    if decision == "rejected":
        will = "The tool does not run. The agent is told so"
    elif decision == "approved" and (request["late_result"] is None or request["keyed"]):
        will = "The tool runs once"
    limit = f", by {moment(request['expires_at'])}" if request["expires_at"] else ""
    if request["keyed"]:
        return f"{will} at the run's next turn{limit}"
    return f"{will} when your application resumes the run{limit}"


def from_now(at: datetime, now: datetime) -> str:
    length = span(round(abs(now - at) / MILLISECOND / 1_000) * 1_000)
    return f"in {length}" if at > now else f"{length} ago"


def _say_request(request: ApprovalRequest, now: datetime) -> None:
    def when(at: datetime) -> str:
        return f"{moment(at)} ({from_now(at, now)})"

    decision, expired = request["decision"], request["expired"]
    state = "waits for a decision" if decision is None else f"is {decision}, and awaits a resume"
    title = f"Run {request['id']} ({request['name']}) {'has expired' if expired else state}"
    say(title, "red" if expired else None, bold=True)
    _say_call(request)
    _field("why", recorded(request["why"]) if request["why"] else "the policy gave no reason")
    _field("asked", when(request["requested_at"]))
    if decision and request["decided_at"]:
        _field(decision, f"{when(request['decided_at'])} by {request['decided_by']}")
    if request["decided_actor"]:
        _field("from", actor_words(request["decided_actor"]))
    if request["note"]:
        _field("note", recorded(request["note"]))
    if expired and request["expires_at"]:
        _field("expired", f"{when(request['expires_at'])}; it can no longer run")
    else:
        _field("expires", when(request["expires_at"]) if request["expires_at"] else "never")
    _field("digest", request["digest"])


def _say_call(request: ApprovalRequest) -> None:
    _field("tool", f"{bare_name(request['tool'])} ({request['effect']})")
    _say_whole("arguments", request["arguments"])
    if request["asked_arguments"]:
        _say_whole("instead of", request["asked_arguments"])
    if (form := request["arguments"]["form"]) in INEXACT_WORDS:
        _field("NOT EXACT", INEXACT_WORDS[form], "yellow")
    if not request["second_try"]:
        return
    _field("SECOND TRY", second_try_words(request, "add --skip"), "yellow")
    if late := request["late_result"]:
        _say_whole("it gave", late["result"])


def second_try_words(request: ApprovalRequest, how_to_skip: str) -> str:
    late = request["late_result"]
    if late is None:
        words = "The first gave no result, and may have taken effect."
    else:
        ending = "succeeded" if late["outcome"] == "tool_result" else "failed"
        words = f"The first {ending} after all, at {moment(late['at'])}."
    if request["decision"] is None and (late is None or request["keyed"]):
        words += f" Approving runs it again, unless you {how_to_skip}."
    elif request["decision"] is None:
        words += " Approving gives the agent that result, and runs nothing."
    return words


def _say_whole(label: str, content: ShownContent) -> None:
    """Print a value whole, as JSON in ASCII, where no character can hide or pass for another."""
    value = content["value"]
    if content["form"] in ("missing", "unreadable", "withheld"):
        _field(label, recorded(content))
        return
    named = isinstance(value, dict) and value
    parts = (
        [(f"{bare_name(key)} = ", item) for key, item in value.items()] if named else [("", value)]
    )
    for number, (name, item) in enumerate(parts):
        say(_lead("" if number else label) + name + to_json(item))
        if not (legible := json.dumps(item, ensure_ascii=False)).isascii():
            say(f"{_lead('')}  which looks like {legible}")


def bare_name(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else to_json(name)


def _lead(label: str) -> str:
    return f"  {label} ".ljust(_LEAD)


def _field(label: str, text: str, colour: str | None = None) -> None:
    paragraph(text, _lead(label), colour)
