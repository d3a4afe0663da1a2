import sys
from pathlib import Path

from ledger import Ledger, Limits
from tests.conftest import PRICES
from tests.ledger.gate.test_observing import spend


def test_stats_why_and_whatif_show_what_the_files_limits_would_have_stopped(cli, db):
    Path("haltledger.toml").write_text(
        '[limits]\nenforce = false\nwarn_at = 0.5\nmax_cost = "0.25"\n'
    )
    with Ledger(db, prices=PRICES) as book:
        for calls in 1, 3, 4:
            with book.run("task", Limits()) as run:
                for _ in range(calls):
                    spend(run)
    [row] = cli("stats", "--json").json["observed"]
    assert (row["limit"], row["runs"], row["later_cost_micros"]) == ("max_cost", 2, 300_000)
    assert "max_cost run 2 2 3 $0.30" in cli("stats").words
    said = cli("why", run.id).words
    assert "would have stopped it" in said and "$0.20 is used or asked for" in said
    assert "limit_cost" in cli("whatif", run.id, "--set", "max_cost=0.35").out
    assert "enforce off [limits] warn_at 0.5 [limits]" in cli("limits").words
    assert [cli(name).code for name in ("audit", "rebuild", "audit")] == [0, 0, 0]
    assert "enforce=false" in cli("show", run.id).words


def test_exec_has_the_settings(haltledger):
    flags = "--enforce", "off", "--warn-at", "0.8", "--max-active-time", "1ms"
    flags += "--wrap-up-cost", "0.02", "--max-steps", "1"
    ran = haltledger("exec", *flags, "--", sys.executable, "-c", "raise SystemExit(7)")
    assert ran.code == 7
    assert "came near: max_active_time, max_steps" in ran.err
    assert "if enforced: max_active_time" in ran.err
    limits = haltledger("why", haltledger("runs", "--json").json[0]["id"], "--json").json["limits"]
    assert (limits["enforce"], limits["warn_at"]) == (False, "0.8")
    assert limits["wrap_up_cost"] == "0.02"
    assert haltledger("exec", "--wrap-up-cost", "some", "--", "true").code == 2


def test_a_budget_says_that_it_is_only_observed(haltledger):
    flags = "--window", "1h", "--max-cost", "1", "--enforce", "off", "--warn-at", "0.8"
    assert "warns at 80%; only observed" in haltledger("budget", "set", "trial", *flags).words
