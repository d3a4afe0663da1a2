import csv
from datetime import UTC, datetime

from ledger import Usage
from tests.cli.scenes import abandon, ask, execute, one_store, play

PARTS = "cost_micros", "reported_micros", "estimated_micros", "held_micros", "unpriced_calls"


def costs(cli, by, *options):
    groups = cli("cost", "--by", by, *options, "--json").json["groups"]
    return {tuple(group[key] for key in by.split(",")): group["cost_micros"] for group in groups}


def test_every_grouping_adds_up_to_the_same_parts(book, db, cli):
    def parent(run):
        ask(run)
        play(book, lambda child: ask(child, usage=None), name="child", parent=run, user="bob")

    play(book, parent, user="ann", tags={"deploy": "a"})
    play(book, lambda run: (ask(run), ask(run, "my-deploy")), name="mixed", tags={"deploy": "b"})
    abandon(book, db)

    for by in "name", "model", "day", "route", "status,user", "tag:deploy,model,tag:other":
        total = cli("cost", "--by", by, "--json").json["total"]
        assert [total[part] for part in ("calls", *PARTS)] == [5, None, 400, 300, 300, 1], by
    assert costs(cli, "user") == {("ann",): 200, ("bob",): 300, (None,): None}
    assert costs(cli, "model,tag:deploy", "--tag", "deploy=b") == {
        ("house", "b"): 200,
        ("my-deploy", "b"): None,
    }
    words = cli("cost", "--by", "model").words
    assert "$0.001000 $0.000400 $0.000300 $0.000300 4 - house unknown - - - 1 1 my-deploy" in words
    assert ">=$0.001000 $0.000400 $0.000300 $0.000300 5 1 (total)" in words


def test_times_and_models_select_calls_and_not_their_runs(book, clock, cli):
    def overnight(run):
        ask(run)
        clock.now = datetime(2020, 11, 3, 0, 1, tzinfo=UTC)
        ask(run, usage=Usage(input=7, output=0))
        ask(run, "free")

    clock.now = datetime(2020, 11, 2, 23, 59, tzinfo=UTC)
    play(book, overnight)

    assert costs(cli, "day") == {("2020-11-02",): 200, ("2020-11-03",): 7}
    assert costs(cli, "name", "--since", "2020-11-03") == {("agent",): 7}
    assert costs(cli, "name", "--until", "2020-11-02") == {("agent",): 200}
    assert costs(cli, "name", "--model", "free") == {("agent",): 0}
    assert "calls sent at or after 2020-11-03 00:00:00 UTC" in (
        cli("cost", "--since", "2020-11-03").words
    )


def test_sums_stay_exact_past_the_largest_integer_of_a_store(book, cli):
    huge = 2**62 + 1
    for _ in range(3):
        play(book, lambda run: ask(run, usage=Usage(input=huge, output=0)))

    assert [*costs(cli, "name").values(), *costs(cli, "model").values()] == [3 * huge] * 2
    assert cli("stats", "--json").json["total"]["cost_micros"] == 3 * huge
    assert f",{3 * huge}," in cli("cost", "--csv").out


def test_what_an_import_does_not_record_stays_unknown(book, db, cli):
    play(book, name="theirs")
    unknown = "started_at = NULL, finished_at = NULL, input_tokens = NULL, cost_micros = NULL"
    execute(db, f"UPDATE model_calls SET {unknown}, basis = NULL, model = NULL")
    execute(
        db,
        f"UPDATE run_rows SET {unknown}, status = 'imported', reason = 'user_stop', "
        "active_ms = NULL, last_event_at = NULL, reported_micros = 0, unpriced_calls = 1",
    )

    assert cli("cost", "--json").json["total"]["input_tokens"] is None
    assert costs(cli, "day,model") == {(None, None): None}
    assert "1 imported call of unknown time" in cli("cost", "--since", "2h").words
    assert "no run is live" in cli("top").words
    own_reason = "--reason", "user_stop", "--status", "imported"
    for words in ["cost"], ["stats"], ["runs"], ["compare", "name:theirs", "name:theirs"]:
        result = cli(*words, *own_reason)
        assert result.code == 0 and "unknown" in result.out and "$0" not in result.out, words


@one_store
def test_csv_keeps_recorded_text_as_text(book, cli):
    names = ["=1+1", " @SUM(A1)", "-2", "+x", "\t=1", "\r=1", '\x1b[2J,"\n']
    for name in names:
        play(book, lambda run: ask(run, "my-deploy"), name=name)

    rows = list(csv.DictReader(cli("runs", "--csv").out.splitlines()))[::-1]
    expected = ["'=1+1", "' @SUM(A1)", "'-2", "'+x", r"\t=1", r"\r=1", r'\x1b[2J,"\n']
    assert [row["name"] for row in rows] == expected
    assert (rows[0]["cost_micros"], rows[0]["input_tokens"]) == ("", "100")
    assert cli("sql", "SELECT -2 AS a, '-2' AS b", "--csv").out == "a,b\n-2,'-2\n"


@one_store
def test_a_wrong_request_says_what_would_be_right(book, cli):
    for words, advice in {
        "cost --by modle": "did you mean 'model'?",
        "cost --json --csv": "not both",
        "compare v1 v2": "tag:deploy=v12",
        "compare name:a name:b --name c": "leave out --name",
        "tools last --since 1h": "not both",
        "top --watch --csv": "use --json",
        "events": "--follow",
    }.items():
        result = cli(*words.split())
        assert result.code == 2 and advice in result.err, words
