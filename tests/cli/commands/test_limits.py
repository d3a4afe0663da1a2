from pathlib import Path

from tests.cli.operating import pick


def test_limits_gives_each_value_its_source_with_or_without_a_ledger(haltledger, monkeypatch):
    assert "max_steps 50 built-in" in haltledger("limits").words
    Path("haltledger.toml").write_text(
        "db = 'file.db'\n[limits]\nmax_cost = 0.29\ngrant_ttl = 90\ntools.poll.max_calls = 4\n"
        "[routes.deep]\nwhy = 'Reads a lot.'\nmax_steps = 80\ngrant_ttl = 0"
    )

    facts = haltledger("limits", "deep", "--json").json
    values = {row["limit"]: pick(row, "value source") for row in facts["limits"]}
    assert pick(values, "max_steps max_cost grant_ttl loop_threshold") == (
        (80, "[routes.deep]"),
        (290_000, "[limits]"),
        (None, "[routes.deep]"),
        (3, "built-in"),
    )
    assert pick(facts, "why ledger") == ("Reads a lot.", None)
    assert "poll max_calls 4 [limits]" in haltledger("limits", "deep").words
    assert "did you mean 'deep'?" in haltledger("limits", "dep").err
    assert [path.name for path in Path().iterdir()] == ["haltledger.toml"]

    haltledger("budget", "set", "hourly", "--window", "1h", "--max-cost", "12")
    assert "in file.db budget hourly: $12.00 in any 1h" in haltledger("limits").words
    monkeypatch.setenv("HALTLEDGER_DB", "haltledger.toml")
    assert haltledger("limits").code == 2
    assert haltledger("--db", "file.db", "limits", "--json").json["ledger"] == "file.db"
