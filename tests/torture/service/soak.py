"""Clients use the program of the guide to web services, while faults fall on its database."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from random import Random

from tests.support import raw_sql
from tests.support.ledger_reader import rows
from tests.support.postgres import free_port
from tests.support.provider import serving
from tests.support.relay import relay_to
from tests.torture.service import checks
from tests.torture.service.traffic import (
    GENERATORS,
    HANG_UPS,
    HUNG_SECONDS,
    INPUT_MICROS,
    OUTPUT_MICROS,
    Question,
    Traffic,
)
from tests.torture.trial import PROJECT, Report

WORKERS = 2
QUESTIONS_PER_SECOND = 20  # at most, once every client has asked its first
QUESTIONS_PER_CLIENT = 200  # at most
START_SECONDS = 120
ANSWERS_TO_LOSE = 4
KILL_CONNECTIONS = """SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
    WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"""
ALARMS = ("Traceback", "Exception ignored", "never retrieved", "never awaited", "died")


def until(condition, seconds=HUNG_SECONDS):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return met


class Soak:
    """`calm_seconds` pass before each fault, and after the last."""

    def __init__(self, folder, server, *, seed, clients, outage_seconds, calm_seconds):
        self.folder, self.server, self.seed, self.clients = folder, server, seed, clients
        self.outage_seconds, self.calm_seconds = outage_seconds, calm_seconds
        self.traffic, self.log, self.port = Traffic(), folder / "service.log", free_port()
        self.hits, self.problems = Counter(), []
        self._numbers, self._closing_time = count(), threading.Event()

    @property
    def questions(self):
        return list(self.traffic.questions.values())

    def run(self):
        with serving() as provider, relay_to(self.server.url) as self.relay:
            provider.script = self.traffic.provide
            with self._service(provider):
                with self._clients():
                    self._calm("before any fault")
                    self._kill_connections()
                    self._calm("after the kills")
                    self._restart()
                    self._calm("after the restart")
                    self._outage()
                    self._calm("after the outage")
                    until(lambda: all(self._variety().values()))
                # The service is idle but still up, so neither traffic nor its exit can tidy up.
                if not until(lambda: not rows(self.server.url, checks.OPEN_RUNS)):
                    self.problems.append("left open: runs on the idle service")
        return self._report()

    @contextmanager
    def _service(self, provider):
        prices = f'[prices."gpt-4o-mini"]\ninput = {INPUT_MICROS}\noutput = {OUTPUT_MICROS}\n'
        (self.folder / "haltledger.toml").write_text(prices)
        environment = {
            "PYTHONPATH": os.pathsep.join([str(PROJECT), str(PROJECT / "docs" / "examples")]),
            "HALTLEDGER_DB": self.relay.url,
            "OPENAI_BASE_URL": f"{provider.url}/v1",
            "OPENAI_API_KEY": "none",
        }
        options = f"--host 127.0.0.1 --port {self.port} --workers {WORKERS} --no-access-log"
        patience = f"--timeout-worker-healthcheck {START_SECONDS}"
        command = [sys.executable, "-m", "uvicorn", "service:app", *f"{options} {patience}".split()]
        with self.log.open("w") as log:
            service = subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=log, stderr=log, process_group=0
            )
        try:
            until(lambda: self._all_logged("startup") or self._alarms(), START_SECONDS)
            assert self._all_logged("startup"), self.log.read_text()
            yield
            service.terminate()
            if not until(lambda: service.poll() is not None) or not self._all_logged("shutdown"):
                self.problems.append("hung or broke: the service did not shut down")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(service.pid, signal.SIGKILL)
            service.wait()

    def _all_logged(self, stage):
        return self.log.read_text().count(f"Application {stage} complete") == WORKERS

    def _alarms(self):
        lines = self.log.read_text().splitlines()
        return [line for line in lines if any(alarm in line for alarm in ALARMS)]

    @contextmanager
    def _clients(self):
        with ThreadPoolExecutor(self.clients) as pool:
            clients = pool.map(self._keep_asking, range(self.clients))
            try:
                yield
            finally:
                self._closing_time.set()
                self.traffic.barrier.open()
            list(clients)

    def _keep_asking(self, client):
        dice = Random(repr((self.seed, client)))
        for turn in range(client, client + QUESTIONS_PER_CLIENT):
            number = next(self._numbers)
            # Regular users reach their budgets. The others come and go, and keep calls flowing.
            regular = f"regular-{dice.randrange(1 + self.clients // 40)}"
            question = Question(
                id=f"q{number}",
                user=regular if dice.random() < 0.25 else f"visitor-{number // 6}",
                generator=GENERATORS[turn % len(GENERATORS)],
                hangs_up=None if client % 3 else HANG_UPS[turn % len(HANG_UPS)],
                words=dice.randint(4, 12),
                usage=(dice.randint(10, 200), dice.randint(20, 500)),
            )
            self.traffic.ask(self.port, question)
            if self._closing_time.wait(dice.uniform(0, 2 * self.clients / QUESTIONS_PER_SECOND)):
                return

    def _calm(self, when):
        """Wait until the service gives whole replies to new questions, from both generators."""
        earlier = len(self.questions)
        time.sleep(self.calm_seconds)
        until(lambda: len({q.generator for q in self.questions[earlier:] if q.is_done}) == 2)
        self.hits[f"whole replies {when}"] = sum(q.is_done for q in self.questions[earlier:])

    @contextmanager
    def _in_mid_stream(self, fault):
        """Replies end and clients hang up right after this block, which starts a fault."""
        barrier = self.traffic.barrier
        barrier.close()
        caught_both = until(lambda: barrier.waiting >= {"reply", "hang-up"}, HUNG_SECONDS / 2)
        self.hits[f"{fault} just before a reply's end and a hang-up"] += caught_both
        yield
        barrier.open()

    def _kill_connections(self):
        for _ in range(1 + self.clients // 50):
            with self._in_mid_stream("kills"), raw_sql.connect(self.server.url) as connection:
                self.hits["connections killed"] += connection.execute(KILL_CONNECTIONS).fetchone()[
                    0
                ]
            self.relay.answers_to_lose = ANSWERS_TO_LOSE
            time.sleep(self.calm_seconds / 2)
            until(lambda: self.relay.answers_to_lose <= 0)
            self.hits["commits' answers lost"] += ANSWERS_TO_LOSE - self.relay.answers_to_lose

    def _restart(self):
        with self._in_mid_stream("restarts"):
            self.server.stop()
        time.sleep(self.calm_seconds / 2)
        self.server.start()

    def _outage(self):
        with self._in_mid_stream("outages"):
            self.relay.is_silent = True
        before = self._told_of_outage()
        time.sleep(self.outage_seconds)
        # A busy service is late in telling its clients.
        until(lambda: all(n > before[what] for what, n in self._told_of_outage().items()), 10)
        for what, times in self._told_of_outage().items():
            self.hits[f"{what} during the outage"] = times - before[what]
        self.relay.is_silent = False

    def _told_of_outage(self):
        errors = Counter(q.status for q in self.questions for line in q.lines if "error" in line)
        return {"answers of 503": errors[503], "whole replies left to be booked later": errors[200]}

    def _variety(self):
        hang_ups = Counter(
            (q.generator, q.hangs_up) for q in self.questions if q.hung_up and q.calls
        )
        return {
            **{
                f"hang-ups {when}, {generator}": hang_ups[generator, when]
                for when in HANG_UPS
                for generator in GENERATORS
            },
            "users refused by their budget": len(
                {q.user for q in self.questions if q.status == 429}
            ),
        }

    def _report(self):
        happened = {
            "questions": len(self.questions),
            "calls billed": sum(len(question.calls) for question in self.questions),
            **self.hits,
            **self._variety(),
        }
        problems = [*self.problems, *checks.broken_promises(self.server.url, self.questions)]
        problems += [f"logged: {line}" for line in self._alarms()]
        problems += [f"never happened: {what}" for what, times in happened.items() if not times]
        return Report(happened, problems)
