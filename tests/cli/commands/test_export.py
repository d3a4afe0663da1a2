import json
import re
from hashlib import sha256
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ledger import Breaker, Budget, Limits
from projections.chain import Head, link_hash
from tests.cli.scenes import ask, loop, one_store, play, rewrite

KEY = "--key", "key.pub"


@pytest.fixture
def family(book, cli):
    """A stranger, and a parent whose child is halted by the parent's limit. All are sealed."""
    book.set_budget(Budget("all", max_cost="1", window="1h"))
    book.set_breaker(Breaker(max_cost_per_hour="9"))
    stranger = play(book, name="stranger")
    with book.run("parent", Limits(max_model_calls=2)) as parent:
        child = play(book, loop, name="child", parent=parent, user="ann@example.com")
    cli("keygen", "key")
    cli("seal", "--key", "key", "--out", "seal")
    return stranger, parent.id, child


@pytest.fixture
def export(cli):
    return lambda *more: cli("export", "--out", "bundle", "--checkpoint", "seal", *more)


@pytest.fixture
def verify(haltledger):
    return lambda *more: haltledger("verify", "--bundle", "bundle", *more)


def read():
    return [json.loads(line) for line in Path("bundle").read_text().splitlines()]


def write(lines, rehash=False):
    for line in lines * rehash:
        if line["kind"] == "stream":
            stream, link = line["id"], Head().hash
        elif line["kind"] == "event":
            parts = line["version"], line["type"], line["data"].encode()
            link = line["hash"] = link_hash(link, stream, *parts)
    if lines[-1].get("checksum"):  # as a forger would
        texts = (json.dumps(line, sort_keys=True, separators=(",", ":")) for line in lines[:-1])
        lines = [*lines[:-1], lines[-1] | {"checksum": sha256("".join(texts).encode()).hexdigest()}]
    Path("bundle").write_text("".join(json.dumps(line) + "\n" for line in lines))


def replaced(lines, old, new):
    return [
        line | {"data": line["data"].replace(old, new)} if "data" in line else line
        for line in lines
    ]


def kinds(result):
    assert result.code == 1, result
    return {finding["kind"] for finding in result.json["findings"]}


def test_a_bundle_proves_a_halt_that_other_streams_caused(family, book, export, verify):
    stranger, parent, child = family
    later = play(book)

    written = export("--name", "child", "--json").json
    assert written["brought_along"] == [parent, "admin:limits", "breaker:2", "budget:all:1:"]
    assert written["other_run_ids"] == [stranger, parent]
    assert not re.search(f"ann@|refund|hello|stranger|{later}", Path("bundle").read_text())
    assert {line.get("secret") for line in read()} == {None}
    checked = verify(*KEY, "--json").json
    assert (checked["verified"], checked["audit"]["confirmed_halts"]) == (True, 1)
    assert "the signature was not checked" in verify().words
    assert export(parent).code == 0 and verify(*KEY).words.startswith("Verified.")

    assert f"not proven: 11 events of {later}" in export(child, later).words
    assert verify(*KEY).words.startswith("Only partly proven.")
    assert (verify(*KEY).code, verify().code) == (1, 0)
    assert not verify(*KEY, "--json").json["verified"] and not Path("haltledger.db").exists()


@one_store
def test_a_bundle_without_a_checkpoint_proves_nothing_but_is_audited(family, cli, verify):
    assert "It has no proofs" in cli("export", "--out", "bundle").words
    assert verify().words.startswith("Not proven: the bundle has no checkpoint")
    assert kinds(verify(*KEY, "--json")) == {"no_checkpoint"}
    write(replaced(read(), '"max_model_calls":2', '"max_model_calls":3'), rehash=True)
    assert kinds(verify("--json")) == {"halt_not_due"}


@one_store
def test_a_forged_bundle_is_caught(family, db, cli, export, verify):
    export(family[0], "--content")
    lines = read()
    header, stream, *rest = lines
    cli("keygen", "other")

    assert kinds(verify("--key", "other.pub", "--json")) == {"wrong_key"}
    stray = {"kind": "content", "digest": "0" * 32, "form": "redacted", "data": "1"}
    backdated = header | {"time": header["time"] | {"at": "2001-01-01T00:00:00Z"}}
    for kind, forged in [
        ("edited", replaced(lines, "stranger", "friend")),
        ("cut_tail", [header, stream | {"events": 4}, *rest[:4], *rest[5:]]),
        ("bad_proof", [header, stream | {"proof": stream["proof"] | {"version": 4}}, *rest]),
        ("bad_proof", [backdated, stream, *rest]),
        ("altered_content", replaced(lines, "hello", "howdy")),
        ("altered_content", [header, stream, stray, *rest]),
    ]:
        write(forged)
        assert kinds(verify(*KEY, "--json")) - {"broken_chain"} == {kind}
    unproven = [header, stream | {"proof": None}, *rest]
    write(replaced(unproven, "stranger", "friend"), rehash=True)
    assert (verify(*KEY).code, verify(*KEY, "--json").json["findings"]) == (1, [])
    write(lines[:-1])
    assert "its end was cut off" in verify().err
    rewrite(db, family[0], b"stranger", b"friend", rehash=True)
    assert kinds(export(family[0], "--json")) == kinds(verify(*KEY, "--json")) == {"rewritten"}
    assert cli("export", "--out", "key").code == export("--name", "nobody").code == 2


def test_content_comes_only_for_the_selected_runs_and_is_checked(family, book, cli, verify):
    def chat(run):
        ask(run)
        for turns in 1, 2, 3:
            request = {"messages": [f"caf\u00e9\u2028{n}" for n in range(turns)], "top_p": 1e-7}
            with run.model_call("house", request, max_output_tokens=1) as call:
                call.record("ok")

    cli("export", play(book, chat), "--out", "bundle", "--content")

    checked = verify("--json").json
    stored = sum(line["kind"] == "content" for line in read())
    assert (checked["findings"], checked["secrets"], checked["content_unchecked"]) == ([], 1, 0)
    assert checked["content_confirmed"] == stored >= 10
    write(replaced(read(), "[0,2]", "[0,1]"))
    assert kinds(verify("--json")) == {"altered_content"}


@one_store
def test_damaged_files_give_a_finding_or_a_clear_error(family, cli, export, verify):
    export(family[2], "--content")
    whole = {name: Path(name).read_bytes() for name in ("bundle", "seal", "key.pub", "key")}
    lines = read()
    events = [n for n, line in enumerate(lines) if line["kind"] == "event"]
    commands = {
        "bundle": ("verify", "--bundle", "bundle", *KEY),
        "key": ("seal", "--key", "key", "--out", "other"),
    }

    @settings(max_examples=120)
    @given(st.sampled_from(list(whole)), st.randoms(use_true_random=True), st.binary(max_size=3))
    def spliced(name, random, patch):
        start = random.randrange(len(whole[name]))
        damaged = whole[name][:start] + patch + whole[name][start + random.choice([1, 9, 999]) :]
        Path(name).write_bytes(damaged)
        result = cli(*commands.get(name, ("verify", "--checkpoint", "seal", *KEY)))
        Path(name).write_bytes(whole[name])
        assert (result.code == 2) == result.err.startswith("haltledger: ")
        assert result.code or name == "bundle" or damaged.split() == whole[name].split()

    @settings(max_examples=40)
    @given(st.randoms(use_true_random=True))
    def hashed_again(random):
        forged = [dict(line) for line in lines]
        line = forged[random.choice(events)]
        old = random.choice(re.findall(r'(?<=:)(?:\d+(?=[,}])|"[^"]*")', line["data"]))
        new = random.choice(["0", "-1", "9" * 30, "null", '"x"', '"0001-01-01T00:00:00Z"'])
        line["data"] = line["data"].replace(old, new)
        write(forged, rehash=True)
        assert verify(*KEY).code or new == old

    spliced()
    hashed_again()
