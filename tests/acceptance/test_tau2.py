import json

from tests.support import tau2
from tests.support.ledger_reader import findings, rows


def where_it_halted(book, db, steps):
    run_id = tau2.reenact(book, steps)
    [(status, reason, steps_run, calls)] = rows(
        db, "SELECT status, reason, steps, model_calls FROM runs WHERE id = ?", run_id
    )
    assert calls == steps_run
    if status == "completed":
        assert steps_run == len(steps)
        return None
    saved = steps[steps_run:]
    return {
        "reason": reason,
        "steps_run": steps_run,
        "steps_saved": len(saved),
        "tokens_saved": sum(step.usage.input + step.usage.output for step in saved if step.usage),
    }


def test_every_recorded_run_halts_where_the_corpus_says_or_not_at_all(book, db, corpus):
    runs = list(tau2.corpus_runs(corpus))
    halts = [where_it_halted(book, db, steps) for steps, _ in runs]

    assert halts == [expected["under_default_limits"] for _, expected in runs]
    assert None in halts and any(halts)
    assert findings(db) == []


def turn(role, *results, error=False):
    """A message that calls one tool for each result, all with one id, and their answers."""
    calls = [{"id": "c", "name": "find", "arguments": {"order": "A1"}} for _ in results]
    usage = {"prompt_tokens": 100, "completion_tokens": 5}
    answer = {"role": "tool", "id": "c", "requestor": role, "error": error}
    return [
        {"role": role, "content": "…", "tool_calls": calls or None, "usage": usage},
        *(answer | {"content": result} for result in results),
    ]


def test_scripted_runs_in_the_same_format_halt_only_with_a_step_to_refuse(book, db, tmp_path):
    talk, same = turn("assistant"), turn("assistant", "none")
    scripts = {
        "loops": [same, talk, turn("user", "other"), turn("assistant", "none", "none"), talk, talk],
        "fails": [turn("assistant", "x", "y", "z", error=True), talk],
        "ends in time": [same, same, same],
        "only the user repeats": [talk, turn("user", "on", "on", "on"), talk],
    }
    simulations = [
        {"id": name, "messages": [message for each in [talk, *turns] for message in each]}
        for name, turns in scripts.items()
    ]
    path = tmp_path / "results.json"
    path.write_text(json.dumps({"simulations": simulations}))

    assert [where_it_halted(book, db, steps) for steps in tau2.read_runs(path).values()] == [
        {"reason": "loop_detected", "steps_run": 3, "steps_saved": 2, "tokens_saved": 210},
        {"reason": "repeated_tool_failures", "steps_run": 1, "steps_saved": 1, "tokens_saved": 105},
        None,
        None,
    ]
    assert findings(db) == []
