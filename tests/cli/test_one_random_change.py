"""After one change to a ledger or a bundle, evidence gives the same answer, or is not green."""

import io
import re
import shutil
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from random import Random

import pytest

from cli.main import main
from tests.cli.tampering import KINDS, TABLES, change_bundle, change_table, write_runs
from tests.support.raw_sql import connect

SEALED = "--checkpoint", "seal.txt", "--key", "key.pub"
# What follows from the time of asking.
_NOW = re.compile(r'"(made_at|older_than|age_ms|waited_ms)": [^,\n]+')


def answer(db, *arguments):
    out = io.StringIO()
    with redirect_stdout(out), redirect_stderr(out):
        code = main(["--db", db, *arguments])
    text = _NOW.sub("", out.getvalue())
    if arguments[0] == "hold" and "--list" not in arguments:
        text = re.sub(r'"at": [^,\n]+', "", text)
    if arguments[0] == "export" and not code:
        text += Path(arguments[2]).read_text()
    return code, text


def ledger_questions(runs):
    return [
        ("audit",),
        ("audit", "--user", "u-1"),
        ("verify", *SEALED),
        ("report", *SEALED),
        ("report", "--user", "u-1"),
        ("export", "--out", "out.jsonl", "--content", "--checkpoint", "seal.txt"),
        ("erase", "--user", "u-1"),
        ("erase", runs["chat"]),
        ("erase", "--older-than", "7d"),
        ("hold", "--list"),
        *((command, run) for run in runs.values() for command in ("why", "show")),
        ("hold", "--name", "chat", "--matter", "new"),  # last, as it writes
    ]


def bundle_questions(runs):
    return [
        ("verify", "--bundle", "all.jsonl", "--key", "key.pub"),
        ("report", *SEALED),
        ("audit",),
        ("show", runs["chat"]),
        ("why", runs["held"]),
    ]


def make_original():
    runs = write_runs("runs.db")
    Path("chat.json").write_text('[{"role": "assistant", "content": "hi"}]')
    for arguments in [
        ("import", "chat.json"),
        ("review", runs["held"], "--note", "As it should."),
        ("hold", runs["held"], "--matter", "claim 88"),
        ("review", runs["erased"], "--note", "Too many."),
        ("erase", runs["erased"], "--keep-review-notes", "--yes"),
        ("keygen", "key"),
        ("seal", "--key", "key", "--out", "seal.txt"),
        ("export", "--out", "all.jsonl", "--content", "--checkpoint", "seal.txt"),
    ]:
        code, text = answer("runs.db", *arguments)
        assert code == 0, text
    return runs


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The folder of the sealed ledger, and the answers before any change."""
    folder, scratch = tmp_path_factory.mktemp("original"), tmp_path_factory.mktemp("scratch")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setattr("secrets.token_bytes", Random(0).randbytes)
        runs = make_original()
    shutil.copytree(folder, scratch, dirs_exist_ok=True)
    asked = {"runs.db": ledger_questions(runs), "all.jsonl": bundle_questions(runs)}
    with chdir(scratch):
        answers = {db: {q: answer(db, *q, "--json") for q in asked[db]} for db in asked}
    assert [said for each in answers.values() for code, said in each.values() if code] == []
    return folder, answers


@pytest.fixture
def answers(original, tmp_path):
    shutil.copytree(original[0], tmp_path, dirs_exist_ok=True)
    return original[1]


def assert_same_or_not_green(db, answers, change, same=str):
    for question, (_, before) in answers.items():
        code, now = answer(db, *question, "--json")
        assert code or same(now) == same(before), (change, question)


# Every table once, and every kind of change to those that answers rest on.
CASES = {(table, KINDS[place % 3]) for place, table in enumerate(TABLES)}
CASES |= {(table, kind) for table in ("events", "content", "secrets") for kind in KINDS}


@pytest.mark.parametrize(("table", "kind"), sorted(CASES))
def test_a_changed_table_gives_the_same_answer_or_is_not_green(answers, table, kind):
    dice = Random(f"{table} {kind}")
    before = last_versions("runs.db")
    change = change_table(dice, "runs.db", table, kind)
    # Showing every run each time would be slow, so take those that the change names.
    asked = {
        question: said
        for question, said in answers["runs.db"].items()
        if question[0] not in ("why", "show") or question[1] in str(change) or dice.random() < 0.1
    }
    after = last_versions("runs.db")
    if any(after.get(stream, 0) < version for stream, version in before.items()):
        # What is left of a chain without its end is whole, so only a checkpoint can tell.
        asked = {question: said for question, said in asked.items() if "--checkpoint" in question}
    if table == "leases":
        # No event says whether a process is alive.
        killed = re.compile("interrupted|running")
        assert_same_or_not_green("runs.db", asked, change, lambda text: killed.sub("", text))
    else:
        assert_same_or_not_green("runs.db", asked, change)


@pytest.mark.parametrize("seed", range(8))
def test_a_changed_bundle_gives_the_same_answer_or_is_not_green(answers, seed):
    dice = Random(seed)
    change = change_bundle(dice, "all.jsonl", dice.choice([*KINDS, "edit", "edit"]))
    assert_same_or_not_green("all.jsonl", answers["all.jsonl"], change)


def last_versions(db):
    sql = "SELECT originator_id, MAX(originator_version + 0) FROM events GROUP BY 1"
    with connect(db) as database:
        return dict(database.execute(sql))
