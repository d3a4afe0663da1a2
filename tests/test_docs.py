"""The README and the manual run, link and list what they should."""

import inspect
import os
import re
import runpy
import shlex
from pathlib import Path

import pytest

import ledger
from cli.main import main
from projections.chain import ALL_EVENT_TYPES
from projections.reasons import ENDINGS
from tests.frameworks.model import play
from tests.support.ledger_reader import rows

ROOT = Path(__file__).parents[1]
README, MANUAL = ROOT / "README.md", sorted((ROOT / "docs").rglob("*.md"))
PAGES = [README, *MANUAL]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# A fragment that is no whole program has the fence `py`.
PROGRAMS = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(
        (code for language, code in FENCE.findall(page.read_text()) if language == "python"), 1
    )
]


@pytest.fixture
def loopback(provider, monkeypatch):
    for name, path in ("OPENAI_BASE_URL", "/v1"), ("ANTHROPIC_BASE_URL", ""), ("OLLAMA_HOST", ""):
        monkeypatch.setenv(name, provider.url + path)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
    play(provider, lambda n: [])
    return provider


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("code", PROGRAMS)
def test_a_python_block_runs_in_an_empty_folder_and_records_a_run(loopback, code):
    Path("program.py").write_text(code)

    runpy.run_path("program.py", run_name="__main__")

    (db,) = Path().glob("*.db")
    statuses = {status for (status,) in rows(db, "SELECT status FROM runs")}
    assert statuses and statuses <= {"completed", "halted"}


def test_the_readme_guards_a_real_call(loopback):
    exec(PROGRAMS[0].values[0], {})

    (run,) = rows("haltledger.db", "SELECT status, input_tokens, cost_micros > 0 FROM runs")
    assert tuple(run) == ("completed", 100, True)


def test_the_tutorial_prints_what_it_shows(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    files, ran = {"python": "agent.py", "toml": "haltledger.toml"}, []

    for language, block in FENCE.findall((ROOT / "docs" / "start.md").read_text()):
        if language in files:
            Path(files[language]).write_text(block)
            continue
        command, _, shown = block.removeprefix("$ ").partition("\n")
        program, *arguments = shlex.split(command)
        if program == "python":
            runpy.run_path(*arguments)["book"].close()
        else:
            assert main(arguments) == 0
        printed = capsys.readouterr().out
        assert [part for part in shown.split("...\n") if part not in printed] == [], printed
        ran.append(program)

    assert set(ran) == {"python", "haltledger"}


@pytest.mark.parametrize(
    "example", sorted(ROOT.glob("docs/examples/with_*.py")), ids=os.path.basename
)
@pytest.mark.parametrize(
    ("turns", "reason", "requests", "printed"),
    [(1, None, 2, "Done."), (99, "loop_detected", 3, "kept repeating itself")],
)
def test_a_framework_example_answers_or_is_stopped(
    loopback, monkeypatch, capsys, example, turns, reason, requests, printed
):
    import agents

    agents.set_tracing_disabled(True)
    # The Agents SDK keeps its default client for the whole process.
    monkeypatch.setattr("agents.models._openai_shared._default_openai_client", None)
    play(loopback, lambda n: [("find_order", {"order": "A1"})] * (n <= turns))

    runpy.run_path(str(example), run_name="__main__")

    assert printed in capsys.readouterr().out
    assert len(loopback.requests) == requests
    assert tuple(rows("runs.db", "SELECT reason, model_calls FROM runs")[0]) == (reason, requests)


@pytest.mark.parametrize("page", PAGES, ids=os.path.basename)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)

    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=os.path.basename)
def test_the_source_paths_that_a_page_names_exist(page):
    paths = re.findall(r"(?<![\w/.-])(?:cli|ledger|projections|tests)/[\w/.]*", page.read_text())

    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_pages_that_the_source_names_exist():
    folders = ("cli", "ledger", "projections", "docs/examples")
    source = "".join(file.read_text() for name in folders for file in (ROOT / name).rglob("*.py"))
    pages = re.findall(r"\bdocs/[\w/-]+\.md", source)

    assert pages and [page for page in pages if not (ROOT / page).exists()] == []


def test_internals_places_every_part_of_the_ledger():
    page = (ROOT / "docs" / "internals.md").read_text()
    parts = {file.relative_to(ROOT / "ledger").parts[0] for file in ROOT.glob("ledger/**/*.py")}

    assert [part for part in parts - {"__init__.py"} if f"`ledger/{part}" not in page] == []


def test_every_limit_and_reason_is_documented():
    page = (ROOT / "docs" / "limits.md").read_text()

    assert [
        name for name in (*ledger.Limits.model_fields, *ENDINGS) if f"`{name}" not in page
    ] == []


def test_every_exported_name_and_its_methods_are_documented():
    names = [f"| `{name}` |" for name in ledger.__all__] + [
        f"`{instance}.{name}"
        for instance, kind in (("book", ledger.Ledger), ("run", ledger.Run))
        for name, _ in inspect.getmembers(kind, inspect.isfunction)
        if not name.startswith("_")
    ]
    page = (ROOT / "docs" / "reference" / "python.md").read_text()

    assert [name for name in names if name not in page] == []


def test_every_event_type_is_documented():
    types = ALL_EVENT_TYPES
    page = (ROOT / "docs" / "reference" / "log-format.md").read_text()

    assert "run.started" in types
    assert [name for name in types if f"`{name}`" not in page] == []


def test_every_page_is_in_the_readmes_table():
    listed = re.findall(r"^\| \[[^\]]+\]\(docs/([^)]+)\)", README.read_text(), re.MULTILINE)

    assert sorted(ROOT / "docs" / name for name in listed) == MANUAL
