import json

import pytest

from ledger.importers.detect import read_file


@pytest.fixture
def saved(tmp_path):
    def saved(*records, name="log.jsonl"):
        (tmp_path / name).write_text("".join(f"{json.dumps(record)}\n" for record in records))
        return tmp_path / name

    return saved


@pytest.fixture
def run_in(saved):
    def run_in(*records):
        (run,) = read_file(saved(*records))
        return run

    return run_in


@pytest.fixture
def counts():
    return lambda run: [(s.input_tokens, s.output_tokens, len(s.tools)) for s in run.steps]


@pytest.fixture
def read(tmp_path):
    def read(*records):
        path = tmp_path / "log"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return read_file(path)

    return read
