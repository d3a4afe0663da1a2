import pytest
from openai import OpenAI

from ledger import Halted, LedgerError, Limits, Usage


def spend(run, micros=1_000):
    with run.model_call("house", "hi", max_output_tokens=10, input_tokens=micros - 100) as call:
        call.record("ok", Usage(input=micros - 100, output=10))


def search(run, query):
    with run.tool_call("search", {"q": query}) as call:
        call.record(query)


def test_an_amendment_from_another_process_binds_the_next_request(book, db, cli, tmp_path):
    with pytest.raises(Halted), book.run("job", Limits(max_cost="0.001", max_steps=7)) as run:
        spend(run)
        said = cli("amend", run.id, "--set", "max_cost=0.002", "--by", "ops", "--note", "ticket 41")
        spend(run)
        spend(run)
    assert "max_cost from $0.001 to $0.002" in said.words
    why = cli("why", run.id, "--json").json
    assert (why["confirmed"], why["cost_micros"], why["limits"]["max_steps"]) == (True, 2_000, 7)
    assert why["halt"]["replayed"]["value"] == 2_000
    (row,) = why["amendments"]
    assert (row["by"], row["note"], bool(row["actor"]["host"])) == ("ops", "ticket 41", True)
    for command in "why", "show":
        assert "Amended by ops" in cli(command, run.id).words
    cli("report", "--out", "report.html")
    cli("show", run.id, "--html", "run.html")
    for page in "report.html", "run.html":
        assert "icket 41" in (tmp_path / page).read_text()
    (tried,) = cli("whatif", "--set", "max_cost=0.001", "--json").json["runs"]
    assert (tried["verdict"], tried["cost_saved_micros"]) == ("halts", 1_000)
    assert cli("audit").code == 0


def test_a_default_or_off_can_be_set_and_the_same_again_writes_nothing(book, cli):
    with book.run("job", Limits(max_cost="0.001", max_steps=1)) as run:
        for _ in range(2):
            book.amend(run.id, Limits(max_cost=None, max_steps=50), by="ops")
        spend(run)
        spend(run)
    (row,) = cli("show", run.id, "--json").json["amendments"]
    assert [(c["field"], c["value"]) for c in row["changes"]] == [
        ("max_steps", 50),
        ("max_cost", None),
    ]


def test_a_new_limit_on_a_tool_counts_earlier_calls_and_binds_sub_runs(book, cli):
    with book.run("job", Limits(tools={"search": {"loop_threshold": 9}})) as run:
        search(run, "a")
        with pytest.raises(Halted, match="max_calls"), book.run("part", parent=run) as part:
            search(part, "b")
            book.amend(run.id, Limits(tools={"search": {"max_calls": 2}}), by="ops")
            search(part, "c")
    own = cli("show", run.id, "--json").json["limits"]["tools"]["search"]
    assert (own["max_calls"], own["loop_threshold"], cli("audit").code) == (2, 9, 0)


def test_a_call_in_flight_keeps_its_hold_and_sub_runs_get_a_lower_cap(book, cli):
    with book.run("job", Limits(max_output_tokens_per_call=100)) as run:
        with book.run("part", parent=run) as part:
            with pytest.raises(TimeoutError), run.model_call("house", "hi", input_tokens=5):
                book.amend(run.id, Limits(max_output_tokens_per_call=10), by="ops")
                raise TimeoutError
            with part.model_call("house", "hi") as live:
                live.record("ok", Usage(input=1, output=1))
        with book.run("later", parent=run) as later, later.model_call("house", "hi") as new:
            new.record("ok", Usage(input=1, output=1))
    assert (live.max_output_tokens, new.max_output_tokens) == (10, 10)
    shown = cli("show", run.id, "--json").json
    calls = [item for item in shown["timeline"] if item["kind"] == "model_call"]
    assert [shown["cost_micros"], *(call["cost_micros"] for call in calls)] == [1_005, 1_005]
    price = "--model", "house", "--input", "2", "--output", "20"
    assert cli("reprice", *price, "--note", "dearer", "--yes").code == 0
    assert cli("show", run.id, "--json").json["cost_micros"] == 2_010
    assert cli("audit").code == 0


def test_what_cannot_be_amended_says_why(book, cli):
    with book.run("job", Limits(max_cost="1")) as run:
        assert "give a share up to 1" in cli("amend", run.id, "--set", "warn_at=2").err
        with pytest.raises(ValueError, match="names nobody"):
            book.amend(run.id, Limits(max_steps=2), by=" ")
        with pytest.raises(ValueError, match="sets no field"):
            book.amend(run.id, Limits(), by="ops")
    with pytest.raises(LedgerError, match="ended as completed"):
        book.amend(run.id, Limits(max_steps=2), by="ops")
    assert "did you mean 'max_cost'" in cli("amend", run.id, "--set", "max_cots=1").err


def test_an_erased_run_takes_no_note_that_could_name_its_user(book, cli):
    with pytest.raises(Halted), book.run("job", Limits(max_cost="0.000001"), user="u-17") as run:
        spend(run)
    assert cli("erase", "--user", "u-17", "--yes").code == 0
    with pytest.raises(LedgerError, match="it was erased"):
        book.amend(run.id, Limits(max_cost="2"), by="ops", note="for u-17")


def test_a_raised_limit_warns_again(book, cli):
    with book.run("job", Limits(max_cost="0.002", warn_at=0.5)) as run:
        spend(run)
        book.amend(run.id, Limits(max_cost="0.004"), by="ops")
        spend(run)
        spend(run)
    assert (cli("events", run.id).out.count("limit.approached"), cli("audit").code) == (2, 0)


def test_a_wrapped_client_sends_the_amended_cap_and_replays(book, provider):
    client = book.wrap(OpenAI(base_url=f"{provider.url}/v1", api_key="none"))

    def agent(between):
        with book.run("job", Limits(max_output_tokens_per_call=100)) as run:
            client.chat.completions.create(model="house", messages=[])
            between(run)
            client.chat.completions.create(model="house", messages=[])
        return run.id

    run_id = agent(lambda run: book.amend(run.id, Limits(max_output_tokens_per_call=30), by="ops"))
    caps = [r.body.get("max_tokens") or r.body["max_completion_tokens"] for r in provider.requests]
    assert caps == [100, 30]
    assert book.replay(run_id, lambda: agent(lambda run: None)).same


def test_a_limit_can_be_amended_to_nothing(book, cli):
    with pytest.raises(Halted, match="limit_cost"), book.run("job") as run:
        assert "from off to nothing" in cli("amend", run.id, "--set", "max_cost=nothing").words
        spend(run)
    assert cli("audit").code == 0
