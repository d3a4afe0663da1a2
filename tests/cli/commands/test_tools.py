import threading

import pytest

from ledger import Call, Complete, Driver, tool
from tests.ledger.driver.scene import scripted


@pytest.mark.parametrize(
    ("effect", "result"), [("read_only", "failed"), ("local_mutation", "unknown")]
)
def test_tools_and_show_agree_on_whether_a_timeout_leaves_doubt(book, cli, effect, result):
    release = threading.Event()

    @tool(effect=effect, timeout="20ms")
    def slow() -> None:
        release.wait(30)

    script = [Call("slow"), Complete("done")]
    try:
        run_id = Driver(book, lambda turn: script[len(turn.steps)], [slow]).run("a", "b").run_id
        (call,) = cli("tools", run_id, "--json").json
        (total,) = cli("tools", "--json").json
        in_doubt = cli("show", run_id, "--json").json["unknown_tools"]
    finally:
        release.set()
    assert (call["result"], call["cause"], total[result]) == (result, "timed_out", 1)
    assert len(in_doubt) == total["unknown"] == (result == "unknown")


def test_an_unanswered_read_only_tool_is_not_said_to_have_taken_effect(book, cli):
    seen = []

    def look():
        seen.extend([cli("tools").words, cli("tools", "last").words])

    for effect in "read_only", "local_mutation":
        tools = [tool(name=effect, effect=effect)(look)]
        Driver(book, scripted(Call(effect, {}), Complete()), tools).run("busy", "look")

    assert ["changed nothing" in words for words in seen] == [True, True, False, False]
    assert ["may have taken effect" in words for words in seen] == [False, False, True, True]
