import sys
from pathlib import Path

import pytest

from tests.support.ledger_reader import rows

AGENT = """
from openai import OpenAI
from ledger import Halted, Ledger, Limits

book = Ledger({db!r})
client = book.wrap(OpenAI(base_url={url!r}, api_key="none"))

def main():
    with book.run("support", Limits(max_steps=2)):
        for said in ("Hello", {prompt!r}, "Bye"):
            print("asking")
            client.chat.completions.create(model="m", messages=[dict(role="user", content=said)])
"""


@pytest.fixture
def write(db, provider, monkeypatch):
    """Records a run, and returns what writes its code as a module."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("ledger.replay.matcher.PATIENCE_POLLS", 5)
    program = {}
    exec(AGENT.format(db=db, url=provider.url, prompt="Why?"), program)
    with program["book"], pytest.raises(program["Halted"]):
        program["main"]()
    events = rows(db, "SELECT * FROM events")

    def module(prompt="Why?", more=""):
        sys.modules.pop("incident", None)
        code = AGENT.format(db="elsewhere.db", url=provider.url, prompt=prompt)
        Path("incident.py").write_text(code + more)

    yield module
    sys.modules.pop("incident", None)
    assert (len(provider.requests), rows(db, "SELECT * FROM events")) == (2, events)
    assert not Path("elsewhere.db").exists()


def test_replay_says_same_or_shows_the_difference(write, cli):
    write()
    assert "Same: run" in cli("replay", "last", "--agent", "incident:main").out
    same = cli("replay", "last", "--agent", "incident:main", "--json")
    assert (same.code, same.json["same"], same.json["reason"]) == (0, True, "limit_steps")

    write("How?\u202e")
    changed = cli("replay", "last", "--agent", "incident:main")
    assert changed.code == 1
    assert "At step 2, event 7: the model request differs." in changed.out
    assert '- "content": "Why?", + "content": "How?\\u202e",' in changed.words


def test_a_bundle_is_replayed_with_no_ledger(write, cli, haltledger):
    replay = "--db", "bundle", "replay", "last", "--agent", "incident:main"
    cli("export", "last", "--out", "bundle", "--content")
    write()
    assert "Same: run" in haltledger(*replay).out
    write("How?")
    assert haltledger(*replay).code == 1
    cli("export", "last", "--out", "bundle")
    assert haltledger(*replay).code == 2


@pytest.mark.parametrize("db", ["runs.db"])
@pytest.mark.parametrize(
    ("more", "agent", "cause"),
    [
        ("main()", "incident:main", '__name__ == "__main__"'),
        ("", "incident:mian", "no attribute 'mian'"),
        ("", "incident.py", "give MODULE:NAME"),
        ("", "incident:book", "a function with no arguments"),
    ],
)
def test_an_agent_that_cannot_be_used_is_an_error(write, cli, more, agent, cause):
    write(more=more)
    result = cli("replay", "last", "--agent", agent)
    assert result.code == 2
    assert cause in result.err
