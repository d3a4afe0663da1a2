from typing import get_args

from projections import events as ev


def test_every_named_event_of_a_run_is_in_the_closed_union():
    classes = [each for each in vars(ev).values() if isinstance(each, type)]
    named = {each for each in classes if issubclass(each, ev.Event) and "type" in vars(each)}
    assert named == set(get_args(ev.RunEvent))
    assert len(ev.EVENT_TYPES) == len(named)
