"""Say what a model call's charge rests on."""

from cli.views.formats import dollars
from ledger.queries.run.calls import ModelCallFigures
from projections.model_names import is_same_model


def charge_grounds(call: ModelCallFigures) -> str:
    """Empty for the usual case: the reply's own usage, at the requested model's price."""
    grounds, served, stated = [], call["served_model"], call["stated_micros"]
    if served and not is_same_model(served, call["model"]):
        has_no_price = call["cost_micros"] is None
        grounds.append(f"served by {served}{', which has no price' if has_no_price else ''}")
    if call["rests_on"] == "stated_cost":
        grounds.append("as the provider stated")
        if call["listed_micros"] not in (None, stated):
            grounds.append(f"the rates give {dollars(call['listed_micros'])}")
    elif stated is not None:
        grounds.append(f"at your own price; the provider stated {dollars(stated)}")
    elif call["rests_on"] == "partial_usage":
        grounds.append("the counts that came, and the projection for the rest")
    elif call["rests_on"] == "refusal" and call["outcome"] == "answered":
        grounds.append("an error came before any output")
    if call["usage_came_later"]:
        grounds.append("from a later poll")
    return "; ".join(grounds)
