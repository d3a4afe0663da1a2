"""A worker of the first release. It makes runs until it is killed, and no error is excused."""

import json
import sys
import traceback
from contextlib import closing
from http.client import HTTPConnection
from itertools import count

from tally import Tally  # as a neighbour, since `tests` would bring this release onto the path

from ledger import Ledger, Limits, Price, Usage


def ask(port, run_id):
    with closing(HTTPConnection("127.0.0.1", int(port))) as connection:
        connection.request("POST", "/", json.dumps({"messages": [{"content": run_id}]}))
        usage = json.load(connection.getresponse())["usage"]
    return Usage(input=usage["prompt_tokens"], output=usage["completion_tokens"])


def work(tally, db, port, seat):
    book = Ledger(db, prices={"house": Price(input=1, output=10)})
    for number in count():
        user = f"old-{seat}-{number // 2}"
        with book.run("old", Limits(max_output_tokens_per_call=1_000), user=user) as run:
            tally.note("began", run.id)
            with run.step():
                with run.model_call("house", "hi") as call:
                    call.record("yo", usage := ask(port, run.id))
                tally.note("answered", run.id, 1 + 10 * usage.output)
                with run.tool_call("send") as call:
                    tally.note("ran", run.id, "send")
                    call.record("done")
                tally.note("returned", run.id, "send")
        tally.note("ended", run.id, None)
        tally.note("old run", seat)


if __name__ == "__main__":
    tally = Tally(sys.argv[1])
    try:
        work(tally, *sys.argv[2:])
    except Exception:
        tally.note("unexpected", traceback.format_exc())
