"""Compare the tally with the ledger. Each broken promise is one sentence."""

from collections import Counter

from projections.money import to_micros
from tests.ledger.log.test_rebuild import read_models, rebuilt
from tests.support.ledger_reader import findings, rows
from tests.torture.work import CALL_MICROS, EFFECTS, LIMITS


def broken_promises(db, tally, budgets):
    # First, because the checks after it read those rows.
    live = read_models(db)
    if rebuilt(db)[1] or read_models(db) != live:
        yield "the read models differ from a rebuild"
    yield from (f"the audit found: {finding}" for finding in findings(db))
    yield from (f"a writer met: {error}" for (error,) in tally.count("unexpected"))
    yield from _runs(db, tally)
    yield from _model_calls(db, tally)
    yield from _tools(db, tally)
    yield from _limits(db, tally, budgets)
    yield from _turns(db, tally)
    yield from _breaker_opens_in_time(tally, budgets["breaker"])
    yield from _breaker_waits_for_its_limit(db, tally, budgets["breaker"])


def _excess(what, these, those):
    for key in these - those:
        yield f"{what}: {key} has {these[key]} against {those[key]}"


def _counted(db, sql):
    return Counter(rows(db, sql))


def _once(notes):
    return Counter(notes.keys())


def _sums(notes, group=lambda run_id: run_id, amount=lambda value: value):
    """Add up (run, value) notes."""
    sums = Counter()
    for run_id, value in notes.elements():
        sums[group(run_id)] += amount(value)
    return sums


def _numbers(notes, group=lambda run_id: run_id):
    return _sums(notes, group, lambda value: 1)


def _runs(db, tally):
    began = tally.count("began") + _once(tally.count("driven"))
    yield from _excess("a run's start was lost", began, _counted(db, "SELECT id FROM runs"))
    endings = _counted(db, "SELECT id, reason FROM runs WHERE finished_at IS NOT NULL")
    yield from _excess("a run's end was lost", _once(tally.count("ended")), endings)
    for what, where in (
        ("is still open", "finished_at IS NULL OR held_micros > 0"),
        ("has a negative duration", "active_ms < 0 OR elapsed_ms < 0"),
    ):
        yield from (f"{run} {what}" for (run,) in rows(db, f"SELECT id FROM runs WHERE {where}"))


def _model_calls(db, tally):
    billed, calls = tally.count("billed"), "SELECT run_id, cost_micros FROM model_calls"
    charged, reported = _counted(db, calls), _counted(db, f"{calls} WHERE basis = 'reported'")
    yield from _excess("an answer was lost", tally.count("answered"), reported)
    yield from _excess("an answer was doubled or made up", reported, billed)
    yield from _excess("a request was sent without its event", _numbers(billed), _numbers(charged))
    yield from _excess("more was billed than charged", _sums(billed), _sums(charged))
    # A command that made no call has an unknown cost. A charge to it would still differ below.
    guarded = "COALESCE(reason, '') <> 'no_guarded_call'"
    totals = _sums(_counted(db, f"SELECT id, cost_micros FROM runs WHERE {guarded}"))
    if +totals != +_sums(charged):
        yield "the totals of runs differ from the sums of their calls"


def _tools(db, tally):
    ran, calls = tally.count("ran"), "SELECT run_id, name FROM tool_calls"
    results = _counted(db, f"{calls} WHERE 'tool_result' IN (outcome, late_outcome)")
    yield from _excess("a tool ran without its event", ran, _counted(db, calls))
    yield from _excess("a tool's result was lost", _once(tally.count("returned")), results)
    yield from _excess("a tool's result was doubled or made up", results, ran)
    mutations = Counter({key: n for key, n in ran.items() if EFFECTS.get(key[1]) != "read_only"})
    allowed = Counter(key for key in mutations if EFFECTS.get(key[1]) != "remote_mutation")
    allowed.update((run_id, name) for run_id, name, _ in tally.count("granted"))
    yield from _excess("a mutating tool ran unasked", mutations, allowed)


def _limits(db, tally, budgets):
    # A driven run's id is the ledger's choice, so its user is the ledger's word.
    users = dict(rows(db, "SELECT id, user_id FROM runs"))
    roots = {run_id: run_id for run_id in users}
    for run_id, user, root in tally.count("launched"):
        users[run_id], roots[run_id] = user, root
    users |= {run_id: key for key, run_id, _ in tally.count("turn")}
    charged = _counted(db, "SELECT run_id, cost_micros FROM model_calls")
    for name, used, limit in (
        ("the global budget", _sums(charged, lambda run_id: "everyone"), budgets["everyone"]),
        ("a user's budget", _sums(charged, users.get), budgets["each"]),
        ("max_cost", _sums(charged, roots.get), to_micros(LIMITS.max_cost)),
        ("max_model_calls", _numbers(tally.count("billed"), roots.get), LIMITS.max_model_calls),
        ("max_tool_calls", _numbers(tally.count("ran"), roots.get), LIMITS.max_tool_calls),
    ):
        yield from _excess(f"{name} was passed", used, Counter(dict.fromkeys(used, limit)))


def _turns(db, tally):
    runs, last_turns = {}, {}
    for kind, key, run_id, turn in tally.notes("turn", "in turn"):
        if runs.setdefault(key, run_id) != run_id:
            yield f"a key led to two runs: {runs[key]} and {run_id}"
        if kind == "turn":
            last_turns[run_id] = turn
        elif last_turns[run_id] != turn:
            yield f"two turns of {run_id} were under way at once"
    entered = Counter(run_id for _, run_id, _ in tally.count("turn"))
    recorded = Counter(dict(rows(db, "SELECT id, turns FROM runs WHERE turns > 0")))
    yield from _excess("a turn was lost", entered, recorded)


def _breaker_opens_in_time(tally, limit_micros):
    """It has counted at least the answers to what was sent since it last closed."""
    least_micros, billed, too_late, is_closed = 0, set(), set(), False
    notes = tally.notes("closing", "closed", "billed", "answered", "launched", "began")
    for kind, name, *rest in notes:
        if kind in ("closing", "closed"):
            least_micros, billed, too_late, is_closed = 0, set(), set(), kind == "closed"
        elif kind == "billed":
            billed.add((name, *rest))
        elif kind == "answered" and is_closed and (name, *rest) in billed:
            least_micros += rest[0]
        elif kind == "launched" and least_micros > limit_micros and rest[1] == name:
            too_late.add(name)
        elif kind == "began" and name in too_late:
            yield f"the breaker should have been open, and {name} began"


def _breaker_waits_for_its_limit(db, tally, limit_micros):
    """At its first refusal it has counted at most a whole hold for each call so far."""
    charged = _counted(db, "SELECT run_id, cost_micros FROM model_calls")
    unsent = _numbers(charged) - _numbers(tally.count("billed"))
    calls = 0
    for kind, *words in tally.notes("closed", "billed", "launched", "driven", "turn", "refused"):
        if kind == "closed":
            calls = 0  # it was set just now
        elif kind == "billed":
            calls += 1
        elif kind != "refused":
            calls += unsent.pop(words[kind == "turn"], 0)
        elif words == ["breaker"]:
            if (calls + 1) * CALL_MICROS <= limit_micros:  # one more for the input tokens
                yield "the breaker opened too early"
            return
