from ledger.driver import request_encoder
from ledger.driver.request_encoder import RequestEncoder
from ledger.log.json_value import to_json

FIRST, ODD = {"role": "user", "content": "é"}, {"content": "\ud800", "n": 2**70}


def test_it_gives_what_encoding_the_whole_request_gives():
    encode = RequestEncoder()
    for messages in [], [FIRST], [FIRST], [FIRST, ODD, FIRST], [ODD], [ODD, object()], [FIRST]:
        body = {"model": "house", "messages": messages, "stop": []}
        assert encode(body)[:2] == to_json(body)[:2]


def test_a_message_is_encoded_once(monkeypatch):
    encode, messages, seen = RequestEncoder(), [], []
    monkeypatch.setattr(request_encoder, "to_json", lambda v: seen.append(repr(v)) or to_json(v))
    for number in range(5):
        messages.append({"content": f"message {number}"})
        encode({"messages": messages})
    assert "".join(seen).count("message ") == 5
