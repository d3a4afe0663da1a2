from types import SimpleNamespace

import pytest

from ledger.queries.run.timeline import _prompt


@pytest.mark.parametrize("field", ["messages", "contents"])
def test_the_last_message_of_a_prompt_that_cannot_be_checked_says_so_too(field):
    marks = {"form": "redacted", "checked": False}
    history = SimpleNamespace(content=lambda digest: {"value": {field: ["first", "last"]}, **marks})

    assert _prompt(history, "digest") == {"value": "last", **marks}
