import click
import pytest

from cli.main import SECTIONS
from cli.main import haltledger as group


def test_help_lists_every_command_in_exactly_one_section(haltledger):
    commands = group.list_commands(click.Context(group))
    listed = [name for names in SECTIONS.values() for name in names if name in commands]
    out = haltledger("--help").out

    assert sorted(listed) == commands
    assert all(f"\n{title}:\n" in out for title in SECTIONS)
    assert all(out.count(f"\n  {name}  ") == 1 for name in commands)


@pytest.fixture
def ended(book):
    with book.run("job") as run:
        pass
    return run.id


@pytest.mark.parametrize(
    ("command", "meant"), [(["hold"], "--ended-for"), (["erase", "--yes"], "runs --reason")]
)
@pytest.mark.parametrize(
    ("flag", "text", "warns"),
    [
        ("--note", "limit_steps", False),
        ("--reason", "case 9", False),
        ("--reason", "limit_steps", True),
    ],
)
def test_a_note_is_recorded_and_a_reason_code_draws_a_warning(
    cli, ended, command, meant, flag, text, warns
):
    done = cli(*command, ended, flag, text)
    shown = cli("show", ended, "--json").json

    assert done.code == 0
    assert (shown["hold"] or shown["erasure"])["reason"] == text
    assert (f"{meant} limit_steps" in done.err) if warns else done.err == ""


def test_a_note_under_both_names_is_refused(cli, ended):
    done = cli("hold", ended, "--note", "case 9", "--reason", "limit_steps")

    assert done.code == 2
    assert "--ended-for limit_steps" in done.err
    assert cli("hold", "--list", "--json").json == []


def test_group_by_is_another_name_for_by(cli):
    cli("demo")
    grouped = cli("cost", "--group-by", "model,status", "--json").json

    assert list(grouped["groups"][0])[:2] == ["model", "status"]
    assert grouped == cli("cost", "--by", "model,status", "--json").json


def test_a_dry_run_of_cancel_names_the_runs_and_writes_nothing(cli, book, ended):
    with book.run("job") as live:
        before = cli("events", live.id).out
        named = cli("cancel", ended, live.id, "--dry-run", "--json").json
        filtered = cli("cancel", "--name", "job", "--dry-run")

        assert cli("events", live.id).out == before
    assert [(run["cancelled"], run["would_cancel"]) for run in named] == [
        (False, False),
        (False, True),
    ]
    assert filtered.words == (
        f"Would cancel run {live.id}, which is running. This was a dry run. Nothing changed."
    )
