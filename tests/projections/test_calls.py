import pytest

from projections.calls import tool_result


@pytest.mark.parametrize(
    ("outcome", "overdue", "late_outcome", "if_it_mutates", "if_read_only"),
    [
        (None, False, None, "unknown", "unknown"),
        ("tool_result", False, None, "done", "done"),
        ("tool_error", False, None, "failed", "failed"),
        ("unmarked", False, None, "unmarked", "unmarked"),
        ("interrupted", False, None, "unknown", "failed"),
        ("tool_error", True, None, "unknown", "failed"),
        ("tool_error", True, "tool_result", "done", "done"),
        ("interrupted", True, "tool_error", "failed", "failed"),
        ("tool_error", True, "interrupted", "unknown", "failed"),
    ],
)
def test_what_became_of_a_tool_call(outcome, overdue, late_outcome, if_it_mutates, if_read_only):
    assert tool_result("remote_mutation", outcome, overdue, late_outcome) == if_it_mutates
    assert tool_result(None, outcome, overdue, late_outcome) == if_it_mutates
    assert tool_result("read_only", outcome, overdue, late_outcome) == if_read_only
