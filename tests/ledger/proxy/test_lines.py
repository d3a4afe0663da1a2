"""Lines of conversation under `exec`, where only the traffic tells agents apart."""

import sys
import threading
from itertools import count

import pytest

from tests.support.ledger_reader import findings
from tests.support.provider import chat_reply

AGENTS = """
import json, os, sys, threading, urllib.request

def agent(steps, keeps_history):
    messages = [{"role": "user", "content": "Go."}]
    for _ in range(steps):
        body = json.dumps({"model": "house", "messages": messages}).encode()
        url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
        request = urllib.request.Request(url, body, {"content-type": "application/json"})
        said = json.load(urllib.request.urlopen(request))["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "same"}
        messages += [said, result] * keeps_history

agents, *how = map(int, sys.argv[1:])
for _ in range(agents):
    threading.Thread(target=agent, args=how).start()
"""


@pytest.mark.parametrize(
    ("agents", "steps", "keeps_history", "code", "sent"),
    [(6, 3, 1, 0, 18), (6, 4, 1, 3, 18), (2, 6, 0, 0, 12), (1, 6, 0, 3, 3)],
    ids=["healthy agents", "looping agents", "samples", "dropped results"],
)
def test_each_agent_has_its_own_counts(
    shell, provider, db, agents, steps, keeps_history, code, sent
):
    together, ids = threading.Barrier(agents, timeout=20), count()

    def script(_):
        together.wait()
        return chat_reply(tools=[(f"c{next(ids)}", "read", {})])

    provider.script = script
    program = [sys.executable, "-S", "-c", AGENTS, *map(str, (agents, steps, keeps_history))]

    assert (shell("exec", *program).code, len(provider.requests), findings(db)) == (code, sent, [])
