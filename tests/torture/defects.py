"""Defects to plant, each with the problem by which a trial must give it away."""

import os
import secrets
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple
from unittest.mock import patch

from ledger.gate.run_start import RunOptions
from ledger.log.store import Store
from ledger.proxy.prepare import Prepared
from projections.shared import breaker
from tests.torture import work


class Defect(NamedTuple):
    trial: str
    plant: Callable
    problem: str


def _streams_go_around_the_gate():
    return patch.object(work.Writer, "_stream_client", property(work.Writer.plain_client))


def _the_program_goes_around_the_proxy():
    environment = Prepared.environment
    return patch.object(
        Prepared,
        "environment",
        lambda *given: environment(*given) | {"OPENAI_BASE_URL": os.environ["OPENAI_BASE_URL"]},
    )


def _the_breaker_reads_low():
    hourly_micros = breaker.hourly_micros
    return patch.object(breaker, "hourly_micros", lambda *all_: hourly_micros(*all_) * 2 // 5)


def _each_process_has_its_own_keys():
    identity, salts = RunOptions.key_identity.fget, {}

    def salted(options):
        return identity(options) + salts.setdefault(os.getpid(), secrets.token_bytes(8))

    return patch.object(RunOptions, "key_identity", property(salted))


def _a_migration_is_no_transaction():
    transact = Store.transact

    def unless_migration(store, streams, job):
        return job() if "admin:migration" in streams else transact(store, streams, job)

    return patch.object(Store, "transact", unless_migration)


DEFECTS = {
    "unguarded stream": Defect("sqlite", _streams_go_around_the_gate, "sent without its event"),
    "bypassed proxy": Defect("sqlite", _the_program_goes_around_the_proxy, "without its event"),
    "late breaker": Defect("sqlite", _the_breaker_reads_low, "should have been open"),
    "unshared keys": Defect("sqlite", _each_process_has_its_own_keys, "a key led to"),
    "piecemeal migration": Defect("sqlite-upgrade", _a_migration_is_no_transaction, "raised"),
    "asynchronous replica": Defect("lossy-failover", nullcontext, "was lost"),
}
