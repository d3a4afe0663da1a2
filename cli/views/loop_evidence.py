"""The calls that a run repeated."""

from cli.terminal import heading, paragraph, say
from cli.views.formats import counted
from cli.views.run import latest, say_observation
from ledger.queries.run.calls import ObservationItem
from ledger.queries.run.loop_evidence import LoopEvidence


def event_of(item: ObservationItem) -> str:
    return str(item.get("outcome_version") or item["version"])


def say_loop(loop: LoopEvidence, period: int) -> None:
    """Each batch once, with all the events at which it came."""
    heading("The observations behind it")
    for place in range(period):
        alike = loop["batches"][place::period]
        events = ", ".join("+".join(map(event_of, batch)) for batch in alike)
        size = f" (a batch of {counted(len(alike[-1]), 'call')})" if len(alike[-1]) > 1 else ""
        paragraph(events + size, "  events " if len(alike) > 1 else "  event ")
        if loop["ignored"] and len(alike) > 1:  # they may differ, so show how
            for title, batch in (("first", alike[0]), ("last", alike[-1])):
                say(f"    the {title} time:")
                _say_batch(batch, "      ")
        else:
            _say_batch(alike[-1], "    ")
    say()
    paragraph("; ".join(loop["ignored"]) or "nothing", "Ignored in comparing: ")


def _say_batch(batch: list[ObservationItem], lead: str) -> None:
    for item in latest(batch, "call"):
        say_observation(item, lead)
