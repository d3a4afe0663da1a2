"""Time every page of the console on 100 runs and on 100,000, all of which started today.

python -m tests.benchmarks.console [--runs N] [--only sqlite|postgres] [--ledgers SMALL LARGE]

A page may answer with status 202 while it works in the background. So there are three times for
the large ledger: its first answer, the wait for the whole page, and each answer after that.
Requests take turns, and a ratio is the median of the ratios within a turn.
"""

import argparse
import time
from contextlib import ExitStack, closing
from functools import partial
from statistics import median

from cli.console.routes import all_routes
from ledger.context import wall_clock
from ledger.log.connect import open_store
from tests.benchmarks.reading import SMALL_RUNS, multiply, write_runs
from tests.benchmarks.stores import Postgres, SQLite, postgres_server
from tests.cli.console.site import serving

TURNS, MOST_RATIO = 15, 3
PATIENCE_SECONDS = 20
VARIANTS = (
    "/?period=24h",
    "/runs?after={deep}",
    "/runs?before={deep}",
    "/runs?order=asc",
    "/runs?since=1d",
    "/runs?status=halted",
    "/runs?status=running",
    "/runs?status=failed",
    "/runs?name=job-1&model=house&tool=search",
    "/runs?tag=nowhere",
    "/runs?user=nobody",
    "/runs?q=job",
    "/runs?q={run}",
    "/runs?sort=cost",
    "/runs?sort=cost&after={deep}",
    "/runs?sort=duration&order=asc&status=halted",
    "/reviews?name=nowhere",
    "/search?q=question+42",
)
# These read the whole log for each request, and show their progress meanwhile.
LONG_WORK = ("/search?", "/whatif/", "/reports/")


def addresses():
    """A route that names anything but a run exists only after an act, such as a job's."""
    for route in all_routes():
        if route.path.startswith("/api/"):
            continue  # these are the commands, which `reading` times
        path = route.path.replace("{run_id}", "{run}").replace("{id}", "{run}")
        if route.method == "GET" and "{" in path.replace("{run}", ""):
            print(f"not timed: {path}")
        elif route.method == "GET":
            yield path
    yield from VARIANTS


def landmarks(db):
    with closing(open_store(db, "read")) as store:
        ids = [run_id for (run_id,) in store.select("SELECT id FROM run_rows ORDER BY id")]
    return {"run": ids[0], "deep": ids[50]}


def timed(client, address):
    began = time.perf_counter()
    status = client.get(address).status_code
    return (time.perf_counter() - began) * 1_000, status


def both_times(client, address):
    """By the clock and of CPU, which moves less on a busy machine but leaves out PostgreSQL."""
    began = time.process_time()
    return timed(client, address)[0], (time.process_time() - began) * 1_000


def until_whole(client, address):
    """The milliseconds of the first answer and until the whole page, and the last status."""
    began = time.perf_counter()
    first_ms, status = timed(client, address)
    while status == 202 and time.perf_counter() - began < PATIENCE_SECONDS:
        time.sleep(0.02)
        _, status = timed(client, address)
    return first_ms, (time.perf_counter() - began) * 1_000, status


def compare(address, dbs, marks):
    """Each address has new consoles, so that nothing is kept from the one before."""
    with ExitStack() as stack:
        sites = [stack.enter_context(serving(db, wall_clock)) for db in dbs]
        clients = [stack.enter_context(site.client()) for site in sites]
        small, large = ((c, address.format(**m)) for c, m in zip(clients, marks, strict=True))
        for client in clients:
            client.get("/runs?sort=none")  # which opens the ledger, and reads no run
        _, _, status = until_whole(*small)
        if status != 200:
            return f"not timed: status {status}"
        if address.startswith(LONG_WORK):
            (small_ms, _), (first_ms, status) = timed(*small), timed(*large)
            return f"{small_ms:7.1f} {first_ms:7.1f}   long work, status {status}"
        first_ms, whole_ms, status = until_whole(*large)
        if status != 200:
            return f"{'':7} {first_ms:7.1f}   status {status} after {whole_ms:.0f} ms"
        pairs = [(both_times(*small), both_times(*large)) for _ in range(TURNS)]
    small_ms, later_ms = (median(pair[side][0] for pair in pairs) for side in (0, 1))
    ratio, of_cpu = (median(ours[n] / theirs[n] for theirs, ours in pairs) for n in (0, 1))
    times = " ".join(f"{ms:7.1f}" for ms in (small_ms, first_ms, whole_ms, later_ms))
    return f"{times} {ratio:6.2f} x {of_cpu:6.2f} x{'  TOO SLOW' * (ratio > MOST_RATIO)}"


def report(dbs):
    marks, listed = [landmarks(db) for db in dbs], list(addresses())
    print(f"{'milliseconds':46}   small   first   whole   later    ratio   of CPU")
    for address in listed:
        print(f"{address:46} {compare(address, dbs, marks)}", flush=True)


def measure(new_store, runs):
    with closing(new_store()) as small, closing(new_store()) as large:
        for store in small, large:
            write_runs(store.db)
        multiply(large.db, runs)
        print(f"\n{small.kind}: {SMALL_RUNS} runs, then {runs:,}")
        report([small.db, large.db])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--only", choices=["sqlite", "postgres"])
    parser.add_argument("--ledgers", nargs=2, help="use these, to which page views add events")
    options = parser.parse_args()
    if options.ledgers:
        report(options.ledgers)
        return
    if options.only != "postgres":
        measure(SQLite, options.runs)
    if options.only != "sqlite":
        with postgres_server() as url:
            if url:
                measure(partial(Postgres, url), options.runs)


if __name__ == "__main__":
    main()
