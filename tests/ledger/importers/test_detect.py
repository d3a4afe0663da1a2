import json

import pytest

from ledger.importers import detect, json_records
from ledger.importers.detect import read_file
from ledger.importers.source_run import BadFile, NotALog

MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "€\u2028"}]
USER, REPLY = (json.dumps(message, ensure_ascii=False).encode() + b"\n" for message in MESSAGES)
DOCUMENT = json.dumps(MESSAGES, indent=1).encode()


@pytest.fixture
def read(tmp_path):
    def read(data, *arguments):
        (tmp_path / "log").write_bytes(data)
        return read_file(tmp_path / "log", *arguments)

    return read


@pytest.mark.parametrize("data", [USER + REPLY, DOCUMENT, json.dumps(MESSAGES).encode()])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r", b"\n\n"])
def test_layout_changes_nothing_and_progress_adds_up_to_the_size(read, data, newline):
    saved, told = b"\xef\xbb\xbf\n" + data.replace(b"\n", newline), []
    assert read(saved, None, told.append) == read(USER + REPLY) != []
    assert sum(told) == len(saved)


def test_a_last_line_cut_at_any_byte_is_left_for_later(read):
    last = REPLY[:-2] + rb', "more": [true, false, null, -1.5e-3, "\ud83d\ude00\n"]}' + b"\n"
    counts = [len(read(USER + REPLY + last[:cut])[0].steps) for cut in range(len(last) + 1)]
    assert counts == [1] * (len(last) - 1) + [2, 2]


@pytest.mark.parametrize(
    ("data", "line", "cause"),
    [
        (USER + REPLY[:9] + b"\n", 2, "not valid JSON"),
        (USER + REPLY + b"Killed\n" * 3, 3, "not valid JSON"),
        (DOCUMENT.decode().encode("utf-16"), 1, "UTF-8"),
        (DOCUMENT[:-2], 9, "ends in the middle"),
        (USER + b'{"note": 1}\n' * 3 + REPLY, 2, "role is missing"),
        (USER + b"[" * 201 + b"]" * 201, 2, "200 levels"),
        (USER + b"[" * 100_000, 2, "200 levels"),
        (USER + b"1" * 5000, 2, "digits"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(read, data, line, cause):
    with pytest.raises(BadFile, match=cause) as caught:
        read(data)
    assert (type(caught.value) is NotALog, caught.value.line) == (False, line)


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (USER + REPLY[:9] + b"\n" + REPLY, 2),
        (USER[:15] + b"\n" + REPLY, 1),
        (USER[:16] + b"\n" + USER + REPLY, 1),
        (USER + REPLY + b"Killed", 3),
        (USER + b'{"note": 1}\n' + REPLY, 2),
        (b'{"note": 1}\n' + USER + REPLY, 1),
        (USER + REPLY + REPLY[:12] + REPLY[:-1], 3),
        (USER + REPLY.replace("€".encode(), b"\x80") + REPLY, 2),
        (USER + b"\0" * 200 + REPLY, 2),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_damaged_line_costs_no_other_and_is_named(read, data, line):
    [run] = read(data)
    [warning] = run.warnings
    assert (len(run.steps), f"line {line} is damaged" in warning) == (1, True)


@pytest.mark.parametrize("data", [b"", b" \n", b"[]", b'{"steps": [1]}', b'{"role": "admin"}\n7'])
def test_other_json_is_not_a_log(read, data):
    with pytest.raises(NotALog):
        read(data)


def test_a_named_format_is_the_only_one_tried(read):
    assert read(DOCUMENT, "openai-chat") == read(DOCUMENT)
    with pytest.raises(NotALog, match="not in the format atif"):
        read(DOCUMENT, "atif")


@pytest.mark.parametrize(
    ("module", "limit", "data", "most"),
    [
        (detect, "MAX_FILE_BYTES", DOCUMENT, len(DOCUMENT)),
        (json_records, "MAX_DOCUMENT_BYTES", DOCUMENT, len(DOCUMENT)),
        (json_records, "MAX_LINE_BYTES", USER + REPLY, len(REPLY)),
    ],
)
def test_input_one_byte_past_a_limit_is_refused(read, monkeypatch, module, limit, data, most):
    monkeypatch.setattr(module, limit, most)
    assert len(read(data)) == 1
    monkeypatch.setattr(module, limit, most - 1)
    with pytest.raises(BadFile, match="over the limit"):
        read(data)


def test_what_is_not_a_readable_file_is_refused(tmp_path):
    with pytest.raises(BadFile, match="No such file"):
        read_file(tmp_path / "absent")
    with pytest.raises(BadFile, match="not a regular file"):
        read_file(tmp_path)
