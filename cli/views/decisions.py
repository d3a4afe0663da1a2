"""What a policy or a person decided about a driven run, and what a waiting run needs."""

from cli.options import command_line
from cli.terminal import clipped, paragraph, say
from cli.views.actor import actor_words, beside
from cli.views.formats import amount, at_length, moment, recorded, span
from ledger.queries.run.approvals import Answer, ApprovalRequest, Intervention
from ledger.queries.run.calls import Proposal
from ledger.queries.run.timeline import InterventionItem

_RULES = {
    "abort": "The policy sees each tool call first, and can abort the run.",
    "rejected": "A rejected tool call does not run, and its run is cancelled.",
    "approval_ttl": "A request that nobody decides within approval_ttl expires.",
    "grant_ttl": "An approved call expires unless its run is resumed within grant_ttl.",
}


def intervention_rule(stop: Intervention) -> str:
    rule = stop["ttl"] if stop["decision"] == "expired" and stop["ttl"] else stop["decision"]
    return _RULES.get(rule, rule)


def say_intervention(stop: Intervention) -> None:
    paragraph(intervention_rule(stop), "Rule     ")
    paragraph(_call(stop), "Refused  ")
    if stop["decision"] != "abort":
        _say_request(stop)
    say(f"When     {moment(stop['at'])}, event {stop['version']}")
    if stop["decision"] == "abort":
        paragraph(_reason(stop), "Because  ")
    elif stop["decision"] == "rejected":
        paragraph(answer_words(stop), "Because  ")
        paragraph(waited_words(stop), "Waited   ")
    else:
        paragraph(waited_words(stop), "Because  ")


def ending_words(stop: Intervention) -> str:
    if stop["decision"] == "abort":
        return f"the policy aborted the run at {stop['name']}: {_reason(stop)}"
    return f"{stop['name']} was {answer_words(stop)}"


def say_waiting(run_id: str, asked: ApprovalRequest) -> None:
    answer = asked["answer"]
    say(f"It waits {'to be resumed' if answer else 'for a person'}. Nothing runs until then.")
    paragraph(_call(asked), "Tool     ")
    _say_request(asked)
    paragraph(waited_words(asked), "Waited   ")
    if asked["expired"]:
        paragraph("It has expired: approving or resuming it now cancels the run.", colour="yellow")
    elif answer:
        step = "the run's next turn" if asked["keyed"] else f"driver.resume({run_id!r})"
        say(f"Next     in the application: {step}")
    else:
        approve = command_line(f"approve {run_id} --by NAME")
        say(f"Next     {approve}")
        if asked["repeats"]:
            say(f"     or  {approve} --skip")
        say(f"     or  {command_line(f'reject {run_id} --by NAME')}")


def say_intervention_item(item: InterventionItem, lead: str) -> None:
    under = " " * (len(lead) + 2)
    match item["kind"]:
        case "resume":
            paragraph(f"resumed by {item['owner']}", lead)
        case "takeover":
            paragraph(f"taken over by {item['owner']}, after the lease lapsed", lead, "yellow")
        case "approval_decision":
            by = f" by {item['by']}" if item["by"] else ""
            paragraph(f"{item['decision']}{by} after {span(item['waited_ms'])}", lead)
            if item["edited_arguments"]:
                clipped(recorded(item["edited_arguments"]), f"{under}edited to: ")
            if item["note"]:
                clipped(recorded(item["note"]), f"{under}note: ")
            if item["actor"]:
                paragraph(actor_words(item["actor"]), f"{under}from: ")
        case "policy_abort" | "approval_request":
            verb = "aborted at" if item["kind"] == "policy_abort" else "approval asked for"
            again = " (again)" if item.get("repeats") else ""
            clipped(recorded(item["arguments"]), f"{lead}{verb} {item['name']}{again} ")
            if item["reason"]:
                clipped(recorded(item["reason"]), f"{under}why: ")


def _say_request(asked: ApprovalRequest) -> None:
    paragraph(f"{moment(asked['requested_at'])}: {_reason(asked)}", "Asked    ")
    if asked["repeats"]:
        paragraph(f"tool call {asked['repeats']} may already have done this", "Careful  ", "yellow")
    if answer := asked["answer"]:
        paragraph(f"{moment(answer['at'])}: {answer_words(answer)}", "Decided  ")


def _call(item: Proposal) -> str:
    return f"{item['name']} {at_length(item['arguments'])} ({item['effect']})"


def _reason(item: Proposal) -> str:
    return at_length(item["reason"]) if item["reason"] else "no reason was given"


def answer_words(item: Answer) -> str:
    note = f": {at_length(item['note'])}" if item["note"] else ""
    edit = f" as {at_length(item['edited_arguments'])}" if item["edited_arguments"] else ""
    return f"{item['decision']}{edit} by {item['by']}{note}{beside(item['actor'])}"


def waited_words(asked: ApprovalRequest) -> str:
    waited_ms, ttl_ms = asked["waited_ms"], asked["ttl_ms"]
    words = f"{span(waited_ms)} since the {'decision' if asked['answer'] else 'request'}"
    if ttl_ms is None:
        return words
    margin = f"{span(abs(waited_ms - ttl_ms))} {'over' if asked['expired'] else 'left'}"
    return f"{words}, and {asked['ttl']} is {amount(ttl_ms, 'ms')}: {margin}"
