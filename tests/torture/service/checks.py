"""Compare the ledger with the provider's bill and with what the clients saw."""

from collections import Counter, defaultdict
from typing import NamedTuple

from tests.support.ledger_reader import findings, rows

BUDGET_MICROS = 1_000_000
OPEN_RUNS = "SELECT id FROM runs WHERE finished_at IS NULL OR held_micros > 0"
CANCELLED, COMPLETED = ("cancelled", "caller_cancelled"), ("completed", None)
OVER_BUDGET, FAILED = ("halted", "limit_shared_cost"), ("failed", "store_unavailable")


class Run(NamedTuple):
    id: str
    user: str
    ending: tuple[str, str | None]
    micros: int
    calls: list[tuple[str | None, str, int]]  # the provider's id, the basis and the cost


def booked_runs(db):
    """The runs, by the id of their question."""
    calls, runs = defaultdict(list), defaultdict(list)
    for run_id, *call in rows(db, "SELECT run_id, request_id, basis, cost_micros FROM model_calls"):
        calls[run_id].append(tuple(call))
    for question, run_id, user, status, reason, micros in rows(
        db,
        "SELECT value, id, user_id, status, reason, cost_micros "
        "FROM runs JOIN run_tags ON run_id = id",
    ):
        runs[question].append(Run(run_id, user, (status, reason), micros, calls[run_id]))
    return runs


def broken_promises(db, questions):
    """Each is one sentence, which starts with its kind."""
    yield from (f"left open: run {run_id}" for (run_id,) in rows(db, OPEN_RUNS))
    yield from (f"audit: {finding}" for finding in findings(db))
    yield from disagreements(booked_runs(db), questions)


def disagreements(runs, questions):
    for question in questions:
        own = runs.get(question.id, [])
        for kind, detail in (*_reply(question), *_run(question, own), *_calls(question, own)):
            yield (
                f"{kind}: {detail} (question {question.id}, {question.generator}, "
                f"hangs up {question.hangs_up or 'never'}, runs {[run.id for run in own]})"
            )
    yield from _users(runs, questions)


def _reply(question):
    if question.trouble:
        yield "hung or broke", question.trouble
    elif question.status not in (None, 200, 429, 503):
        yield "wrong status", question.status
    elif question.status == 200 and not question.hung_up:
        words = [{"text": question.word(number)} for number in range(question.words)]
        *texts, last = question.lines or [{}]
        if texts != words or not last.keys() & {"done", "error"}:
            yield "wrong reply", f"{len(texts)} of {len(words)} words, and then {last}"


def _run(question, runs):
    if question.hung_up and question.calls:
        # After the last word, the run's end and the hang-up race.
        allowed = [CANCELLED] if question.is_endless else [CANCELLED, COMPLETED, FAILED]
    elif question.is_done:
        allowed = [COMPLETED]
    elif question.status == 429:
        allowed = [OVER_BUDGET]
    elif question.calls:  # the store was away for the reply's outcome, or for the run's end
        allowed = [FAILED, COMPLETED]
    else:
        allowed = [None, FAILED, CANCELLED, OVER_BUDGET]
    for ending in [run.ending for run in runs] or [None]:
        if ending not in allowed:
            yield "wrong ending", f"{ending}, and not one of {allowed}"
    if [run.user for run in runs] not in ([], [question.user]):
        yield "wrong user", f"{[run.user for run in runs]}, and not {question.user}"
    if question.status in (429, 503) and question.calls:
        yield "sent though refused", question.status


def _calls(question, runs):
    booked = [call for run in runs for call in run.calls]
    for call in question.calls:
        if call.sent_whole and question.is_endless:
            yield "read on after a hang-up", call.id
        # The outcome has the provider's id, unless the call was given up before any header came.
        matches = [match for match in booked if match[0] == call.id] or [
            match for match in booked if match[0] is None
        ]
        if not matches:
            yield "not booked", call.id
            continue
        booked.remove(matches[0])
        _, basis, micros = matches[0]
        arrived_whole = basis == "reported" or (call.sent_whole and not question.hung_up)
        if micros < call.micros or (arrived_whole and micros != call.micros):
            yield "wrong cost", f"{call.micros} billed, and {micros} booked as {basis}"
    yield from (("never billed", call) for call in booked if call[1] == "reported")


def _users(runs, questions):
    billed, booked = Counter(), Counter()
    for question in questions:
        billed[question.user] += sum(call.micros for call in question.calls)
    for own in runs.values():
        for run in own:
            booked[run.user] += run.micros
    for user in billed | booked:
        sums = f"{user} was billed {billed[user]}, and {booked[user]} is booked"
        if booked[user] < billed[user]:
            yield f"booked too little: {sums}"
        if max(booked[user], billed[user]) > BUDGET_MICROS:
            yield f"budget passed: {sums}"
