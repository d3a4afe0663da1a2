import os
import pty
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.cli.scenes import ask, execute, loop, one_store, play, use
from tests.support.postgres import free_port

HOSTILE = "\x1b[2J\x9b31m\u202e\r\n[bold]:smile:\ud800\x07"


def process(*arguments, environment=None, **options):
    command = [sys.executable, *arguments]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])} | (environment or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.run(command, env=env, **pipes | options)


def test_version(haltledger):
    assert haltledger("--version") == (0, f"haltledger {version('haltledger')}\n", "")


def test_looking_at_a_ledger_or_mending_it_creates_none(cli, tmp_path):
    for words in "runs", "audit", "rebuild", "why last", "cancel last", "runs":
        result = cli(*words.split())
        assert (result.code, result.out) == (2, "") and "there is no ledger" in result.err
    assert list(tmp_path.iterdir()) == []


def test_a_foreign_file_is_refused_and_left_alone(haltledger):
    Path("notes.txt").write_text("not a database, " * 20)
    with closing(sqlite3.connect("other.db")) as other:
        other.execute("CREATE TABLE orders (id)")

    for name in "notes.txt", "other.db":
        before = Path(name).read_bytes()
        for command in "runs", "demo":
            result = haltledger("--db", name, command)
            assert result.code == 2 and name in result.err and result.err.count("\n") == 1
        assert Path(name).read_bytes() == before


def test_a_newer_format_asks_for_an_upgrade(book, db, cli):
    execute(db, "UPDATE haltledger SET format = 99")

    result = cli("runs")
    assert result.code == 2 and "upgrade haltledger" in result.err


@pytest.mark.parametrize("words", ["--db {} runs", "{} runs", "runs {}", "runs --db={}"])
def test_an_unreachable_or_misplaced_url_prints_no_password(haltledger, words):
    url = f"postgresql://ann:hunter2@127.0.0.1:{free_port()}/ledger"

    result = haltledger(*words.format(url).split())
    assert result.code == 2 and result.err.count("\n") == 1
    assert "hunter2" not in result.out + result.err


def test_a_wrong_command_names_the_nearest(haltledger):
    assert "did you mean 'audit'?" in haltledger("adit").err


def test_an_empty_db_option_does_not_mean_the_default_ledger(haltledger, tmp_path):
    assert haltledger("--db", "", "demo").code == 2
    assert list(tmp_path.iterdir()) == []


@one_store
def test_recorded_text_cannot_control_the_terminal(book, cli):
    def body(run):
        ask(run, HOSTILE)
        for _ in range(4):
            with run.step():
                use(run, HOSTILE, {HOSTILE: HOSTILE}, HOSTILE)

    halted = play(book, body, name=HOSTILE, user=HOSTILE, tags={HOSTILE: HOSTILE})
    cancelled = play(book, lambda run: cli("cancel", run.id, "--by", HOSTILE, "--note", HOSTILE))

    for words in (
        ["runs", "--name", HOSTILE],
        ["runs", "--json"],
        ["show", halted],
        ["why", halted],
        ["events", halted],
        ["why", cancelled],
        ["why", HOSTILE],
        ["runs", HOSTILE],
    ):
        result = cli(*words)
        text = result.out + result.err
        assert text.isascii() and text.replace("\n", "").isprintable(), words
        assert "[bold]:smile:" in text, words


@one_store
def test_output_survives_an_encoding_that_lacks_a_character(book, db):
    play(book, name="返金")

    done = process("-m", "cli", "--db", db, "runs", environment={"PYTHONIOENCODING": "latin-1"})
    assert done.returncode == 0 and rb"\u8fd4\u91d1" in done.stdout


@one_store
def test_a_closed_pipe_is_silent_and_is_no_finding(book, db):
    play(book, loop)
    reader, writer = os.pipe()
    os.close(reader)

    done = process("-m", "cli", "--db", db, "events", "last", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (2, b"")


@one_store
def test_ctrl_c_is_one_line(book, cli, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("cli.commands.runs.list_runs", interrupt)
    assert cli("runs") == (2, "", "haltledger: interrupted\n")


@one_store
def test_progress_goes_to_the_terminal_and_not_into_piped_json(book, db):
    play(book)
    screen, terminal = pty.openpty()

    arguments = "-m", "cli", "--db", db, "audit", "--json"
    done = process(*arguments, stderr=terminal, environment={"TERM": "xterm"})
    os.close(terminal)
    drawn = b""
    with suppress(OSError), open(screen, "rb", buffering=0) as source:
        while chunk := source.read(4096):
            drawn += chunk
    assert b"Auditing" in drawn
    assert done.stdout.startswith(b'{"findings": [],') and b"\x1b" not in done.stdout


@one_store
def test_listing_runs_imports_only_what_it_needs(book, db):
    heavy = {"psycopg", "genai_prices", "httpx2", "cli.commands.demo", "ledger.gate"}
    play(book)
    script = "import sys, cli.main; cli.main.main(); print(*sys.modules)"

    loaded = set(process("-c", script, "--db", db, "runs").stdout.decode().split())
    assert "cli.commands.runs" in loaded and not heavy & loaded
