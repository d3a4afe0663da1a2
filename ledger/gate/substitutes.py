"""Tell a request what earlier replies showed about its model's price."""

from ledger.gate.draft import Draft
from ledger.prices import PriceList, PriceQuery
from projections.model_names import is_same_model
from projections.requests import ModelRequest
from projections.shared.budget_periods import longest_window


def with_substitutes(
    draft: Draft, request: ModelRequest, prices: PriceList, query: PriceQuery
) -> ModelRequest:
    """Mark a request whose model was served by one that still has no price, or was not free.

    The replies are those that its limits count: its run's, its family's, and its budgets'.
    """
    state, shared_state = draft.state, draft.shared_state(request)
    seen = set(state.substitutes)
    for run in (state, *shared_state.ancestors.values()):
        seen |= run.substitutes | run.descendants.substitutes
    for stream, budget in state.started.budgets.items():
        if stream in shared_state.meters:
            seen |= shared_state.meters[stream].substitutes(draft.at, longest_window(budget))
    seen = {each for each in seen if each.requested == request.model}
    if not seen or state.started.rules < 2:
        return request

    def has_price(name: str) -> bool:
        is_own = any(is_same_model(name, own) for own in prices.own_names)
        return is_own or prices.held(query._replace(model=name), 0, draft.at) is not None

    names = sorted(each.unpriced for each in seen if each.unpriced)
    unpriced = next((name for name in names if not has_price(name)), None)
    return request.model_copy(update={"unpriced_substitute": unpriced, "was_substituted": True})
