"""The product asks which tools the frameworks have in the whole process, whoever made them."""

from contextlib import contextmanager

from ledger.frameworks import tools
from ledger.gate import tool_evidence


def _followed():
    return [*tools._loaded(tools._TOOL_CLASSES), *tools._loaded(tools._REVIEW_CLASSES)]


@contextmanager
def forgetting_new_tools():
    """Those made in this block can stay alive, in a framework's cache or as garbage."""
    before = {instances: dict(instances._by_id) for instances in _followed()}
    yield
    for instances in _followed():
        instances._by_id.clear()
        instances._by_id.update(before.get(instances, {}))
    tool_evidence._answers_by_definition.clear()
