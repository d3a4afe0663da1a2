"""Whole programs under `haltledger exec` and `haltledger replay`."""

import json
import os
import signal
import sys
import threading
from contextlib import redirect_stderr
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from ledger import Budget, Ledger
from ledger.gate import operations
from ledger.gate.writer import RunWriter
from ledger.proxy.child import Child
from tests.cli.scenes import unlock
from tests.ledger.providers.dialects import CHAT, MESSAGES, OLLAMA, column
from tests.support import raw_sql
from tests.support.eventually import eventually
from tests.support.ledger_reader import events_of, findings, rows
from tests.support.provider import Response

FIND = [("c", "find", {"order": "A1"})]
HALTLEDGER = [sys.executable, "-m", "cli"]


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr("ledger.proxy.child.KILL_AFTER_SECONDS", 0.2)
    monkeypatch.setattr("ledger.proxy.exec.POLL_SECONDS", 0.02)
    monkeypatch.setattr("ledger.replay.matcher.PATIENCE_POLLS", 25)


def an_hour_passes_with(monkeypatch, file_name):
    def clock():
        return datetime.now(UTC) + timedelta(hours=Path(file_name).exists())

    monkeypatch.setattr("ledger.api.wall_clock", clock)


def endings(db):
    return [tuple(row) for row in rows(db, "SELECT status, reason FROM runs ORDER BY id")]


@pytest.mark.parametrize(
    ("kind", "dialect"),
    [("openai", CHAT), ("anthropic", MESSAGES), ("ollama", OLLAMA), ("node", CHAT)],
    ids=lambda value: getattr(value, "name", value),
)
@pytest.mark.parametrize(
    ("flag", "reason", "sent"), [("", "loop_detected", 3), ("--max-cost 0.0025", "limit_cost", 2)]
)
def test_an_unchanged_agent_is_stopped(
    shell, agent, provider, db, kind, dialect, flag, reason, sent
):
    provider.answers(dialect.reply(FIND, usage=(500, 40)))

    code, out, err = shell(f"exec --max-output-tokens-per-call 50 {flag}", *agent(kind))

    assert (code, out, len(provider.requests)) == (3, "", sent)
    *theirs, ours = err.splitlines()
    assert any(f"haltledger: {reason}" in line and "Error" in line for line in theirs)
    assert f"halted ({reason}), cost $0.00{9 * sent}00, {sent} model calls" in ours
    assert column(db, "step") == [1, 2, 3][:sent] and findings(db) == []
    assert not any(b"a-secret-key" in file.read_bytes() for file in Path().glob("runs.db*"))


@pytest.mark.parametrize(
    ("script", "code", "status"),
    [("exit 0", 0, "failed"), ("exit 7", 7, "failed"), ("kill -USR1 $$", 138, "failed")],
)
def test_the_exit_code_is_the_commands(shell, db, script, code, status):
    result = shell("exec", "sh", "-c", f"echo out; {script}")

    warning, line = result.err.splitlines()
    assert (result.code, result.out, endings(db)[0][0]) == (code, "out\n", status)
    assert "no model call came through" in warning and status in line


def test_a_run_with_no_guarded_call_is_not_completed_at_no_cost(shell, db):
    code, _, err = shell("exec", "true")

    assert code == 0 and "failed (no_guarded_call), cost unknown, 0 model calls" in err
    assert endings(db) == [("failed", "no_guarded_call")] and findings(db) == []
    assert "no_guarded_call" in shell("runs").out and "not guarded" in shell("why last").out
    (listed,) = json.loads(shell("runs --json").out)
    assert listed["cost_micros"] is json.loads(shell("show last --json").out)["cost_micros"] is None
    assert "unpriced" not in shell("show last").out
    stats = json.loads(shell("stats --json").out)
    assert stats["total"]["cost_micros"] is None
    assert stats["percentiles"]["cost_micros"]["unknown_runs"] == 1
    assert (shell("replay last", "true").code, shell("replay last", "false").code) == (0, 1)


def test_the_coding_preset_gives_way_to_a_flag(shell, agent, provider, db):
    provider.answers(CHAT.reply())
    assert shell("exec --preset coding --max-cost 2", *agent("urllib")).code == 0

    [(run_id,)] = rows(db, "SELECT id FROM runs")
    limits = events_of(db, run_id)[0].limits
    assert (limits.max_steps, limits.max_cost, limits.max_output_tokens_per_call) == (
        1000,
        2,
        32000,
    )


def test_a_system_without_posix_gets_a_message(shell, monkeypatch):
    monkeypatch.setitem(sys.modules, "termios", None)
    assert "needs POSIX" in shell("exec", "true").err


def test_our_input_and_a_signal_to_us_are_passed_on(shell):
    reading, writing = os.pipe()
    os.write(writing, b"9\n")
    os.dup2(reading, 0)  # capfd puts it back
    os.close(reading)
    os.close(writing)
    script = "read code; trap 'exit $code' TERM; kill $PPID; while :; do sleep 0.1; done"
    assert shell("exec", "sh", "-c", script).code == 9


def test_a_closed_standard_error_leaves_the_exit_code(shell):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w", buffering=1) as closed, redirect_stderr(closed):
        assert shell("exec", "sh", "-c", "exit 7").code == 7


def test_only_the_flags_that_are_given_override_the_file(shell, db):
    Path("haltledger.toml").write_text("[limits]\nmax_steps = 7\nmax_cost = 1\nmax_tool_calls = 2")
    flags = "--max-cost off --loop-threshold 9 --tool-max-calls a=1 --tool-ignore-keys a=pid,at"

    shell(f"exec {flags} --name n --user u --route r --tag k=v=w", "true")

    [(run_id, user)] = rows(db, "SELECT id, user_id FROM runs")
    started = events_of(db, run_id)[0]
    assert (started.name, user, started.route, started.tags) == ("n", "u", "r", {"k": "v=w"})
    assert started.limits.model_dump(exclude_defaults=True) == {
        "max_steps": 7,
        "max_tool_calls": 2,
        "loop_threshold": 9,
        "tools": {"a": {"max_calls": 1, "ignore_keys": ("pid", "at")}},
    }


@pytest.mark.parametrize(
    ("flags", "command", "cause"),
    [
        ("exec --max-steps off", "true", "--max-steps: 'off' is not allowed"),
        ("exec --tool-max-calls a=x", "true", "--tool-max-calls: 'x' is not allowed"),
        ("exec --tag a", "true", "give NAME=VALUE"),
        ("exec --grace soon", "true", "--grace: "),
        ("exec", "no-such-agent", "cannot start 'no-such-agent'"),
        ("replay last --agent a:b", "true", "give either"),
    ],
)
def test_a_mistake_starts_nothing(shell, db, flags, command, cause):
    result = shell(flags, command)
    assert result.code == 2 and cause in result.err and not os.path.exists(db)


def test_a_missing_extra_is_named(shell, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    assert "pip install '.[exec]'" in shell("exec", "true").err


def test_a_refused_start_runs_no_command(shell, db):
    with Ledger(db) as book:
        book.set_budget(Budget("once", max_runs=1, window="1h"))
    assert shell("exec", "true").code == 0
    code, out, err = shell("exec", "echo", "ran")
    assert (code, out, err.count("\n")) == (3, "", 1) and "limit_shared_runs" in err


def test_a_time_limit_ends_a_silent_group_that_will_not_go(shell, db, monkeypatch):
    def kill_once_it_has_answered(group, number):
        if number == signal.SIGKILL:
            eventually(Path("answered").exists, True)
        killpg(group, number)

    killpg = os.killpg
    monkeypatch.setattr(os, "killpg", kill_once_it_has_answered)
    an_hour_passes_with(monkeypatch, "ready")
    reading, writing = os.pipe()
    os.set_inheritable(writing, True)
    script = (
        "trap 'echo terminated; : > answered' TERM;"
        "(trap '' TERM; : > ready; sleep 600) & wait; wait"
    )

    result = shell("exec --max-active-time 10m --grace 0", "sh", "-c", script)

    os.close(writing)
    with open(reading) as pipe:
        assert pipe.read() == ""  # it ends once every process that inherited it is gone
    assert (result.code, result.out) == (3, "terminated\n")
    assert endings(db) == [("halted", "limit_active_time")] and findings(db) == []
    assert shell("replay last", "true").code == 0


def test_a_time_limit_ends_a_command_while_the_store_is_stalled(shell, db, monkeypatch):
    async def run_in_a_stall(child, environment):
        with raw_sql.writers_held(db), monkeypatch.context() as patch:
            patch.setattr("ledger.context._LEAST_WAIT_SECONDS", 0.1)
            Path("stalled").touch()
            return await run(child, environment)

    run = Child.run
    monkeypatch.setattr(Child, "run", run_in_a_stall)
    an_hour_passes_with(monkeypatch, "stalled")

    result = shell("exec --max-active-time 10m --grace 0", "sh", "-c", "sleep 20; echo outlived")

    assert (result.code, result.out) == (3, "")
    assert endings(db) == [("halted", "limit_active_time")] and findings(db) == []


def test_a_command_is_ended_once_the_log_has_lost_its_events(shell, db, monkeypatch):
    async def run_after_a_restore(child, environment):
        unlock(db)
        raw_sql.execute(db, "DELETE FROM events WHERE topic = 'step.started'")
        return await run(child, environment)

    run = Child.run
    monkeypatch.setattr(Child, "run", run_after_a_restore)

    code, out, err = shell("exec --grace 0", "sh", "-c", "sleep 20; echo outlived")

    assert (code, out) == (2, "") and "no longer has event 2" in " ".join(err.split())


def test_a_temporary_folder_that_cannot_be_written_is_named(shell, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:  # pytest needs the real one again
        patch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
        code, out, err = shell("exec", "echo", "started")

    assert (code, out) == (2, "") and "TMPDIR" in err


def test_a_cancel_ends_a_silent_command_and_its_replay(shell, db, monkeypatch):
    def cancel():
        run_id = json.loads(Path("told").read_text())["run_id"]
        with Ledger(db) as book:
            RunWriter.load(book._context, run_id).commit(
                lambda draft: operations.cancel(draft, "ann", None)
            )

    os.mkfifo("told")
    threading.Thread(target=cancel, daemon=True).start()

    code, _, err = shell("exec --grace 0", "sh", "-c", "printenv HALTLEDGER_EXEC >told; sleep 600")

    assert code == 3 and "cancelled by ann" in err
    monkeypatch.setattr("cli.commands.replay.GRACE", "0s")
    assert shell("replay last", "sleep", "600").code == 0


def test_a_nested_exec_is_a_sub_run_whose_calls_count_once(shell, agent, provider, db):
    provider.answers(CHAT.reply(FIND))

    code, _, err = shell("exec --max-model-calls 2", *HALTLEDGER, "exec", *agent("urllib"))

    assert (code, column(db, "cost_micros"), findings(db)) == (3, [200, 200], [])
    assert endings(db) == [("halted", "limit_model_calls")] * 2
    assert "warning" not in err and "cost $0.000400, 2 model calls" in err.splitlines()[-1]


def test_the_commands_own_http_proxy_is_not_used_to_reach_us(shell, monkeypatch):
    monkeypatch.delenv("no_proxy")
    monkeypatch.setenv("NO_PROXY", "intranet")
    out = shell("exec", "printenv", "no_proxy", "NO_PROXY").out
    assert out.split() == ["intranet,127.0.0.1"] * 2


@pytest.mark.parametrize("last", [CHAT.reply(), CHAT.reply(FIND)], ids=["completed", "halted"])
def test_a_command_is_replayed_with_no_provider(shell, agent, provider, db, last):
    provider.answers(CHAT.reply(FIND), last)
    recorded = shell("exec", *agent("urllib"))
    provider.requests.clear()

    same = shell("replay last", *agent("urllib"))
    other = shell("replay last --json", *agent("urllib", "Find order A1."))
    early = shell("replay last", "true")

    assert same.code == 0 and same.out.startswith(f"{recorded.out}Same: run")
    assert "tools really run" in same.err
    assert other.code == 1 and "Find order A1." in json.loads(other.out)["divergence"]["diff"]
    assert early.code == 1 and "the code ended" in early.out
    assert provider.requests == [] and len(endings(db)) == 1


def test_a_replayed_failure_blames_no_provider(shell, agent, provider):
    provider.answers(Response(None))
    assert "lost the provider" in shell("exec", *agent("urllib")).err

    code, _, err = shell("replay last", *agent("urllib"))

    assert code == 0 and "as it did in the recording" in err and provider.url not in err


def test_an_sdks_retry_keeps_its_step_and_is_replayed(shell, agent, provider, db):
    provider.answers(Response({}, 429, headers={"retry-after-ms": "1"}), CHAT.reply(FIND))

    assert shell("exec --max-steps 1", *agent("openai")).code == 3

    assert [tuple(row) for row in column(db, "step", "attempt")] == [(1, 1), (1, 2)]
    assert shell("replay last", *agent("openai")).code == 0
