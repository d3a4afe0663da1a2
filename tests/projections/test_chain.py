import json
from hashlib import sha256

import pytest

from projections import events as ev
from projections.chain import UnreadableEvent, decode
from projections.full_dump import _FORMAT_1_FIELDS
from projections.limits import Limits
from projections.money import Usage
from projections.state import InconsistentLog, apply, fold
from tests.support.history import STEP, History, ask, chained


def a_halted_run():
    given = History(max_cost="0.40", max_active_time="1.5s", tools={"A": {"ignore_keys": ["pid"]}})
    given.step().dispatch(ask(9, 9)).answer(1, Usage(input=1, output=2)).observe("?AAA")
    given.add(ev.LoopDetected, request=STEP, detail="d", **vars(given.decide()))
    return given.add(ev.RunFinished, status="halted", reason="loop_detected")


def test_each_hash_covers_the_previous_one_and_the_whole_row():
    previous = "0" * 64
    for version, record in enumerate(chained(a_halted_run().events, "r1"), start=1):
        covered = "\n".join([previous, "r1", str(version), record.type, record.data.decode()])
        previous = sha256(covered.encode()).hexdigest()
        assert (record.version, record.hash) == (version, previous)


def test_events_read_back_as_they_were_written():
    events = a_halted_run().events
    assert [decode(record) for record in chained(events)] == events


def test_the_first_event_spells_out_every_limit_of_format_1_and_no_later_one_that_is_off():
    stored = json.loads(chained(History().events)[0].data)
    released = [name for name in Limits.model_fields if name in _FORMAT_1_FIELDS["Limits"]]
    assert list(stored["limits"]) == released
    assert len(released) == 14 < len(Limits.model_fields)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"type": "os.system"}, "'os.system' is unknown"),
        ({"data": b"\xff"}, "no valid run.started"),
    ],
)
def test_an_unreadable_record_is_an_error(change, cause):
    with pytest.raises(UnreadableEvent, match=cause):
        decode(chained(History().events)[0]._replace(**change))


def test_a_run_begins_with_its_start():
    with pytest.raises(InconsistentLog, match="must begin with"):
        fold(History().step().events[1:])


def test_no_event_but_a_fresh_one_can_follow_and_the_state_is_left_as_it_was():
    given = a_halted_run()
    state = given.state
    for event in given.events:
        with pytest.raises(InconsistentLog):
            apply(state, event)
    assert state == given.state


def test_a_copy_of_the_state_is_independent():
    given = History().step()
    state = given.state
    apply(state.copy(), given.start_tool("a").events[-1])
    assert state == History().step().state
