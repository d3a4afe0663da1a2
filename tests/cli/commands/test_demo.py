import shlex


def test_the_demo_can_run_twice(cli):
    assert "scripted" in cli("demo").out

    again = cli("demo", "--json")
    assert (again.code, again.json["confirmed"]) == (0, 4)
    reasons = [run["reason"] for run in again.json["runs"]]
    assert reasons == [None, "loop_detected", "limit_cost", "repeated_tool_failures"]
    assert cli("audit", "--json").json["confirmed"] == 8


def test_what_the_demo_suggests_can_be_typed(haltledger):
    lines = haltledger("--db", "my runs.db", "demo").out.splitlines()

    suggested = [shlex.split(line)[1:] for line in lines if line.startswith("  haltledger ")]
    assert [haltledger(*words).code for words in suggested] == [0] * 5
    assert max(map(len, lines)) <= 80


def test_the_demo_never_suggests_a_password(haltledger, postgres_db):
    result = haltledger("--db", f"{postgres_db}&sslpassword=hunter2", "demo")

    assert "--db YOUR_URL runs" in result.out and "hunter2" not in result.out
