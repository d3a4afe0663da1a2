import pytest

from ledger.importers.detect import read_file
from ledger.importers.source_run import BadFile, NotALog

SAID = {"role": "assistant", "content": "Hi"}


@pytest.mark.parametrize(
    ("name", "record"),
    [
        ("LangSmith", {"run_type": "llm", "inputs": {"messages": [SAID]}}),
        ("SWE-agent", {"trajectory": [], "history": [SAID], "info": {"model_stats": {}}}),
        ("OpenHands", [{"timestamp": "", "source": "agent", "action": "run"}]),
        ("opencode", {"info": {}, "messages": [{"info": SAID, "parts": []}]}),
        ("opencode", {"role": "assistant", "sessionID": "s", "time": {}}),
        ("Phoenix", {"context.span_id": "1", "span_kind": "LLM"}),
        ("ChatGPT", [{"mapping": {}, "current_node": "a"}]),
        ("Qwen", {"sessionId": "s", "type": "user", "message": {"parts": [{"text": "Hi"}]}}),
    ],
)
def test_a_known_format_is_refused_by_name_even_in_a_folder(saved, name, record):
    with pytest.raises(BadFile, match=name) as caught:
        read_file(saved(record))
    assert not isinstance(caught.value, NotALog)


def test_so_is_one_that_is_not_json(tmp_path):
    (tmp_path / "history.md").write_text("\n# aider chat started at 2026-01-01 09:00:00\n")
    with pytest.raises(BadFile, match="aider chat history"):
        read_file(tmp_path / "history.md")


def test_a_list_of_prompts_beside_the_sessions_is_no_log(saved):
    with pytest.raises(NotALog, match="Gemini CLI"):
        read_file(saved([{"sessionId": "s", "messageId": 0, "type": "user", "message": "Hi"}]))


def test_a_message_list_is_read_whatever_is_beside_it(run_in):
    assert run_in({"messages": [SAID], "trajectory": [], "history": []}).format == "openai-chat"
