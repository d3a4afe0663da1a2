"""A bundle against somebody who edits it and puts its checksum right, and as a ledger to read."""

import gzip
import json
import os
import random
from base64 import b64decode
from contextlib import suppress
from datetime import datetime, timedelta
from hashlib import sha256
from pathlib import Path

import pytest

from ledger import Breaker, Budget, Halted, Ledger, LedgerError, Limits
from tests.cli.commands.test_export import KEY, kinds, read, write
from tests.cli.scenes import loop, one_store, play

OLD = Path(__file__).parents[2] / "formats/format-1/sqlite"
FEBRUARY = "--since", "2020-02-01T00:00Z", "--until", "2020-03-01T00:00Z"


@pytest.fixture
def months(db, cli):
    """Runs of January, February and March, of which February's are exported with content."""
    now, runs = datetime.fromisoformat("2020-01-01T00:00Z"), []
    with Ledger(db, clock=lambda: now) as book:
        book.set_budget(Budget("all", max_cost="9", window="1h"))
        for name in "january", "february", "february", "march":
            now += timedelta(days=19)
            tags, limits = {"of": name}, Limits(max_steps=1)
            with suppress(Halted), book.run(name, limits, user=f"{name}@x", tags=tags) as run:
                runs.append(run.id)
                for _ in range(2):
                    with run.step(), run.tool_call("refund", {"for": name}) as call:
                        call.record("ok")
    assert cli("review", runs[1], "--by", "ann", "--note", "seen it").code == 0
    assert cli("review", runs[2], "--by", "ann", "--note", "kept").code == 0
    assert cli("erase", runs[2], "--by", "ann", "--keep-review-notes", "--yes").code == 0
    cli("keygen", "key")
    cli("seal", "--key", "key", "--out", "seal")
    written = cli("export", "--out", "bundle", "--checkpoint", "seal", "--content", *FEBRUARY)
    assert written.code == 0, written
    return runs


@pytest.fixture
def verify(haltledger):
    return lambda *more: haltledger("verify", "--bundle", "bundle", *KEY, *more)


def without(lines, *streams):
    kept, current = [], None
    for line in lines:
        current = line.get("id", current if line["kind"] in ("event", "content") else None)
        kept += [line] * (current not in streams)
    return [*kept[:-1], kept[-1] | {"streams": sum("id" in line for line in kept)}]


def test_a_period_is_proved_whole_and_shows_no_other_run(months, cli, verify):
    assert verify().words.startswith(
        "Verified. It holds the whole of the period from 2020-02-01 00:00:00 UTC until before "
        "2020-03-01 00:00:00 UTC"
    )
    text = Path("bundle").read_text()
    assert "january" not in text and "march" not in text
    assert all(word in text for word in ("seen it", "custody.erased", "admin:limits"))

    for chosen, completeness in [
        (FEBRUARY[:2], "up_to_seal"),
        ((), "up_to_seal"),
        (("--name", "february", *FEBRUARY), "other_filters"),
        (months[:1], "other_filters"),
    ]:
        cli("export", "--out", "bundle", "--checkpoint", "seal", *chosen)
        checked = verify("--json").json
        assert (checked["verified"], checked["completeness"]) == (True, completeness)
        assert "It has no content." in verify().words


@one_store
def test_what_is_left_out_or_relabelled_is_found(months, verify):
    lines = read()
    header, rest = lines[0], lines[1:]
    reviewed, erased = months[1:3]
    entries = [n for n, line in enumerate(lines) if line["kind"] == "entry"]

    def period(**ends):
        return [header | {"period": header["period"] | ends}, *rest]

    def flagged(**fields):
        return [line | fields if line.get("id") == reviewed else line for line in lines]

    relabelled = {"form": "redacted", "data": '"forged"'}
    no_index = header | {"time": header["time"] | {"index": None}}
    no_content = [line for line in flagged(secret=None) if line["kind"] != "content"]
    for kind, forged in [
        ("incomplete", without(lines, erased, f"custody:{erased}")),
        ("incomplete", without(lines, f"custody:{reviewed}")),
        ("incomplete", without(lines, "admin:limits")),
        ("incomplete", flagged(selected=False)),
        ("incomplete", period(since="2020-01-01T00:00:00Z")),
        ("incomplete", period(until=None)),
        ("wrong_period", period(since="2020-02-20T00:00:00Z")),
        ("bad_proof", [no_index, *rest]),
        ("wrong_secret", no_content),
        ("removed_content", [line for line in lines if line.get("data") != '"ok"']),
        ("removed_content", [line for line in lines if line.get("data") != '"kept"']),
        ("altered_content", [line | relabelled if "form" in line else line for line in lines]),
        *(("incomplete", lines[:n] + lines[n + 1 :]) for n in entries),
    ]:
        write(forged)
        assert kind in kinds(verify("--json"))


@one_store
def test_a_period_carries_its_acts_on_runs_of_other_periods(months, book, cli, verify):
    book.set_breaker(Breaker(max_cost_per_hour="9"))
    assert cli("breaker", "open", "--by", "ann").code == 0
    play(book, loop)
    cli("seal", "--key", "key", "--out", "seal")
    cli("export", "--out", "bundle", "--checkpoint", "seal", "--since", "2021-01-01")

    text = Path("bundle").read_text()
    assert "custody.erased" in text and "breaker.opened" in text and "february" not in text
    assert verify().code == cli("--db", "bundle", "report", "--json").code == 0
    write(without(read(), f"custody:{months[2]}"))
    assert kinds(verify("--json")) == {"incomplete"}


@one_store
def test_any_one_change_gives_the_same_answer_or_is_noticed(months, haltledger, verify):
    def answers():
        return verify("--json"), haltledger("--db", "bundle", "runs", "--json")

    whole, expected, chance = Path("bundle").read_text(), answers(), random.Random(16)
    for _ in range(80):
        lines = list(map(json.loads, whole.splitlines()))
        holder, key = lines, chance.choice([0, chance.randrange(len(lines))])
        while isinstance(inner := holder[key], dict | list) and inner and chance.random() < 0.9:
            holder, key = inner, chance.choice(list(inner) if type(inner) is dict else [0, -1])
        holder[key] = chance.choice([None, True, False, 1, 2, "", "redacted", "0" * 64])
        if chance.random() < 0.3:
            del holder[key]
        Path("bundle").write_text("".join(json.dumps(line) + "\n" for line in lines))
        for answer, due in zip(answers(), expected, strict=True):
            assert answer.code or answer.out == due.out


@one_store
def test_the_documented_bytes_give_the_signed_root(months):
    """It follows docs/reference/evidence-formats.md, with nothing but the standard library."""

    def root(leaf, proof, size):
        node, place, last = sha256(b"\0" + leaf.encode()).digest(), proof["leaf"], size - 1
        for sibling in map(bytes.fromhex, proof["path"]):
            while place == last and place % 2 == 0:
                place, last = place // 2, last // 2
            node = sha256(b"\1" + (sibling + node if place % 2 else node + sibling)).digest()
            place, last = place // 2, last // 2
        return node

    def digest(*leaves):
        return sha256("\n".join(leaves).encode()).hexdigest()

    def time(text):
        return datetime.fromisoformat(text).isoformat(timespec="microseconds")

    header, *lines, end = read()
    _, size, signed = header["checkpoint"].split("\n")[:3]
    index, heads, starts, proofs = header["time"]["index"], {}, {}, {}
    assert header["time"]["at"].endswith("Z")
    last = f"time\n{time(header['time']['at'])}\n{index['size']}\n{index['root']}\n{index['admin']}"
    assert root(last, header["time"], int(size)) == b64decode(signed)
    for line in lines:
        if line["kind"] == "stream":
            stream, link, proofs[line["id"]] = line["id"], "0" * 64, line["proof"]
        elif line["kind"] == "event":
            link = digest(link, stream, str(line["version"]), line["type"], line["data"])
            heads[stream] = f"head\n{line['version']}\n{link}\n{stream}"
            starts.setdefault(stream, time(json.loads(line["data"])["at"]))
    assert {root(heads[each], proofs[each], int(size)) for each in heads} == {b64decode(signed)}
    assert digest(heads["admin:limits"]) == index["admin"]
    entries = {f"entry\n{e['at']}\n{e['digest']}": e for e in lines if e["kind"] == "entry"}
    assert {root(*each, index["size"]).hex() for each in entries.items()} == {index["root"]}
    assert list(entries)[1:-1] == [
        f"entry\n{starts[run]}\n{digest(heads[run], heads[f'custody:{run}'])}"
        for run in months[1:3]
    ]
    texts = (json.dumps(line, sort_keys=True, separators=(",", ":")) for line in [header, *lines])
    assert sha256("".join(texts).encode()).hexdigest() == end["checksum"]


def test_reading_commands_answer_from_a_bundle_as_from_its_ledger(months, cli, haltledger):
    files = sorted(os.listdir())
    for words in [
        ("runs", *FEBRUARY),
        ("runs", "--user", "february@x", "--status", "halted", "--until", "2020-02-20"),
        ("cost", *FEBRUARY),
        ("why", months[1]),
        ("show", months[1]),
        ("show", months[2]),
        ("audit", *FEBRUARY),
        ("sql", "SELECT id, steps FROM runs WHERE name = 'february' ORDER BY 1"),
    ]:
        answer = haltledger("--db", "bundle", *words, "--json")
        assert (answer.code, answer.json) == (0, cli(*words, "--json").json)
        assert "reading a bundle" in answer.err
    assert sorted(os.listdir()) == files
    for content in ["--content"], []:
        cli("export", "--out", "bundle", "--checkpoint", "seal", *FEBRUARY, *content)
        for words in "audit", "report --json", f"show {months[1]}", f"why {months[1]}":
            assert haltledger("--db", "bundle", *words.split()).code == 0
        signed = "--checkpoint", "seal", *KEY
        assert haltledger("--db", "bundle", "verify", *signed).words.startswith("Verified.")
        report = "--db", "bundle", "report", "--out", "page.html", *signed
        assert haltledger(*report, *FEBRUARY).code == 0
        assert "does not prove" in haltledger(*report).err
    assert "no user ids" in haltledger("--db", "bundle", "runs", "--user", "february@x").err


@one_store
def test_a_bundle_is_never_written_to_nor_read_when_damaged(months, haltledger):
    whole = Path("bundle").read_text()
    for words in "rebuild", "migrate", f"hold {months[1]} --by a", "seal --key key --out other":
        assert (
            "is a bundle, which can only be read"
            in haltledger("--db", "bundle", *words.split()).err
        )
    with pytest.raises(LedgerError, match="is a bundle"):
        Ledger("bundle")
    assert Path("bundle").read_text() == whole
    Path("bundle").write_text(whole.replace("seen it", "saw it"))
    refused = haltledger("--db", "bundle", "runs")
    assert (refused.code, refused.out) == (2, "") and "is damaged" in refused.err


def test_an_old_bundle_is_read_and_its_flags_hide_no_halt(haltledger, verify):
    for name in "bundle", "key.pub":
        Path(name).write_bytes(gzip.decompress((OLD / f"{name}.gz").read_bytes()))
    lines, before = read(), verify("--json").json
    assert len(haltledger("--db", "bundle", "runs", "--json").json) == before["audit"]["runs"]
    assert haltledger("--db", "bundle", "audit").code == 0
    for run in [line for line in lines if line.get("selected")]:
        write([line | {"selected": False} if line is run else line for line in lines])
        after = verify("--json").json
        halts = after["audit"]["halts"] + after["other_audit"]["halts"]
        assert after["findings"] or halts == before["audit"]["halts"]
