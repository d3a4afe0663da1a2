"""The audit of a keyed run, both ways."""

import pytest

from projections import events as ev
from tests.support.history import History


def keyed(**limits):
    run = History(**limits)
    run.events[0] = run.events[0].model_copy(update={"key": "k", "rules": 2})
    return run


def end_turn(run, status="completed", **more):
    run.add(ev.TurnEnded, status=status, **more)


def enter(run, turn=2, **more):
    run.add(ev.TurnStarted, turn=turn, owner="next", **more)


def halted_turn(run):
    run.step()
    run.refuse()
    run.events.pop()  # the end of the run


def honest(run):
    halted_turn(run)
    end_turn(run, "halted", reason="limit_steps")
    enter(run)
    run.step()
    end_turn(run)
    run.finish()


LIVE_LEASE = {"reason": "process_lost", "lapse": ev.Lapse(expired_ms=9, seen_ms=1)}


@pytest.mark.parametrize(
    ("write", "kind"),
    [
        (honest, None),
        (enter, "inconsistent"),
        (lambda run: (end_turn(run), run.step()), "inconsistent"),
        (lambda run: (end_turn(run), enter(run, 3)), "inconsistent"),
        (lambda run: (end_turn(run), enter(run, is_first=True)), "inconsistent"),
        (lambda run: (end_turn(run), enter(run), run.step(), run.step()), "halt_missed"),
        (lambda run: end_turn(run, "halted", reason="limit_steps"), "halt_not_due"),
        (lambda run: (halted_turn(run), end_turn(run)), "wrong_reason"),
        (lambda run: (halted_turn(run), run.finish("halted", "limit_steps")), "wrong_reason"),
        (lambda run: end_turn(run, "failed", **LIVE_LEASE), "wrong_takeover"),
        (lambda run: run.finish(), "wrong_reason"),
        (lambda run: run.add(ev.KeyReleased, by="ops"), "inconsistent"),
    ],
)
def test_a_forged_turn_is_a_finding(write, kind):
    write(run := keyed(max_steps=1))
    kinds = [kind for _, kind, *_ in run.findings()]
    assert kind in kinds if kind else kinds == []


def test_a_halt_of_the_whole_run_cannot_pass_for_a_turns():
    run = keyed(max_elapsed_time="1s")
    run.wait(2_000)
    run.refuse()
    run.events.pop()  # the end of the run
    end_turn(run, "halted", reason="limit_elapsed_time")
    assert "inconsistent" in [kind for _, kind, *_ in run.findings()]


def test_a_run_with_no_key_has_no_turns():
    end_turn(run := History())
    assert [kind for _, kind, *_ in run.findings()] == ["inconsistent"]
