"""What release 9e3426b let a program name still works. Only additions are allowed."""

import json
from contextlib import closing

import pytest

from ledger.log.connect import open_store
from tests.formats import public_names, scenario
from tests.formats.releases import HERE, kept_files, restore
from tests.support.raw_sql import connect

RELEASED = json.loads((HERE / "released_names.json").read_text())
READ_MODELS = (
    "runs",
    "run_rows",
    "run_tags",
    "steps",
    "model_calls",
    "tool_calls",
    "tool_refusals",
)


def takes_the_same_calls(then, now):
    """Each parameter is "NAME KIND DEFAULT". New ones must be optional, and move no old one."""
    defaults_then, defaults_now = (dict(each.rsplit(" ", 1) for each in p) for p in (then, now))
    positional = [name for name in defaults_then if "POSITIONAL" in name]
    return (
        list(defaults_now)[: len(positional)] == positional
        and all(
            name in defaults_now and default in ("required", defaults_now[name])
            for name, default in defaults_then.items()
        )
        and all(
            defaults_then.get(name) == "required"
            for name, default in defaults_now.items()
            if default == "required" and "VAR_" not in name
        )
    )


@pytest.mark.parametrize(
    ("now", "is_same"),
    [
        (["a POSITIONAL_ONLY required", "b KEYWORD_ONLY 1", "c KEYWORD_ONLY 2"], True),
        (["a POSITIONAL_ONLY required", "b KEYWORD_ONLY 1", "c KEYWORD_ONLY required"], False),
        (["c POSITIONAL_ONLY 2", "a POSITIONAL_ONLY required", "b KEYWORD_ONLY 1"], False),
        (["a POSITIONAL_ONLY required", "b KEYWORD_ONLY 2"], False),
    ],
)
def test_only_an_optional_parameter_may_be_added(now, is_same):
    assert takes_the_same_calls(["a POSITIONAL_ONLY required", "b KEYWORD_ONLY 1"], now) == is_same


def test_names_and_signatures():
    today = public_names.describe()
    then = RELEASED["objects"] | {"ledger": RELEASED["exported"]}
    now = today["objects"] | {"ledger": today["exported"]}

    assert [
        (owner, name, signature, now[owner].get(name))
        for owner, members in then.items()
        for name, signature in members.items()
        if name not in now[owner] or not takes_the_same_calls(signature, now[owner][name])
    ] == []


def test_commands_and_flags():
    today = public_names.flags(public_names.haltledger, "haltledger")
    for command, then in RELEASED["commands"].items():
        now = today[command]
        for name, flag in then.items():
            assert now[name]["is_flag"] == flag["is_flag"], (command, name)
            assert now[name]["repeats"] >= flag["repeats"], (command, name)
        for name in (name for name in now if now[name]["is_required"]):
            assert then[name]["is_required"], (command, name)


def key_paths(value, place=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{place}.{key}"
            yield from key_paths(inner, f"{place}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from key_paths(inner, f"{place}[]")


def json_keys(answers):
    text = json.dumps(answers["lasting"] | answers["others"])
    for name, run_id in answers["ids"].items():  # some objects are keyed by run
        text = text.replace(run_id, name)
    return set(key_paths(json.loads(text)))


def test_a_released_program_runs_and_its_commands_give_every_json_key(db):
    then = json.loads(kept_files(1, db)["answers.json"])

    assert sorted(json_keys(then) - json_keys(scenario.play_all(db))) == []


def test_the_columns_of_read_models_keep_their_names_and_places(sqlite_db, tmp_path):
    def columns(db, table):
        with connect(db) as connection:
            return [
                column[0] for column in connection.execute(f"SELECT * FROM {table}").description
            ]

    restore(1, sqlite_db)
    with closing(open_store(new := str(tmp_path / "new.db"), "create")):
        for table in READ_MODELS:
            then = columns(sqlite_db, table)
            assert columns(new, table)[: len(then)] == then
