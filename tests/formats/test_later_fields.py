"""A field that is added after format 1 is in an event only while it is on."""

from collections.abc import Mapping

from projections.full_dump import dump_in_full
from projections.limits import Limits as Released
from projections.limits import ToolLimits as ReleasedForTool


class ToolLimits(ReleasedForTool):
    max_later: int | None = None


class Limits(Released):
    later: bool = True
    tools: Mapping[str, ToolLimits] = {}


def test_it_is_left_out_while_it_is_off_and_the_defaults_of_format_1_are_not():
    dumped = dump_in_full(Limits(later=True, tools={"search": {}}))

    assert "later" not in dumped
    assert (dumped["max_steps"], dumped["max_cost"]) == (50, None)
    assert dumped["tools"] == {
        "search": {"max_calls": None, "loop_threshold": None, "ignore_keys": []}
    }


def test_it_is_written_while_it_is_on():
    limits = Limits(later=False, tools={"search": {"max_later": 2}})

    assert Limits.model_validate(dump_in_full(limits)) == limits
