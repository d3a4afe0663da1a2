"""Small jobs with round costs: an output token of the house model is ten micro-dollars."""

from ledger import Halted, Usage


def holding(run, cents):
    return run.model_call("house", "hi", max_output_tokens=cents * 1_000, input_tokens=0)


def spend(run, cents):
    with holding(run, cents) as call:
        call.record("ok", Usage(input=0, output=cents * 1_000))


def job(book, cents=0, steps=0, limits=None, **options):
    """Do one run, and return the halt that stopped it, if any."""
    try:
        with book.run("job", limits, **options) as run:
            if cents:
                spend(run, cents)
            take_steps(run, steps)
    except Halted as halt:
        return halt
    return None


def take_steps(run, count):
    for _ in range(count):
        with run.step():
            pass
