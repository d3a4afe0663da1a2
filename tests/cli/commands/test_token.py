from datetime import datetime, timedelta
from hashlib import sha256

import pytest

from ledger.context import context_of
from ledger.log.streams import read_stream
from projections.access import TOKENS_STREAM, TokenRevoked
from projections.chain import encode
from tests.support.clock import Clock

on_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


def test_a_token_is_shown_once_and_the_log_has_its_hash_and_its_end(book, cli):
    made = cli(
        *[
            "token",
            "create",
            "ann",
            "--role",
            "approver",
            "--expires",
            "2d",
            "--by",
            "root",
            "--json",
        ]
    ).json
    start, end = (datetime.fromisoformat(made[key]) for key in ("created_at", "expires_at"))
    assert end - start == timedelta(days=2)
    assert "revoke it first" in cli("token", "create", "ann", "--role", "viewer").err
    changes = [cli("token", "revoke", "ann", "--by", "sam", "--json").json for _ in range(2)]
    assert [each["changed"] for each in changes] == [True, False]
    [listed] = cli("token", "list", "--json").json
    assert (listed["status"], listed["created_by"], listed["revoked_by"]) == (
        "revoked",
        "root",
        "sam",
    )
    assert "ann approver revoked" in cli("token", "list").words
    log = cli("events", "admin:tokens", "--json").out
    assert made["token"] not in log
    assert sha256(made["token"].encode()).hexdigest() in log
    assert "token.revoked" in cli("events", "admin:tokens").out


@on_sqlite
@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["create", " ", "--role", "viewer"], "printable"),
        (["create", "a\nb", "--role", "viewer"], "printable"),
        (["create", "a", "--role", "admin"], "viewer"),
        (["create", "a", "--role", "viewer", "--expires", "0d"], "90d"),
        (["create", "a", "--role", "viewer", "--expires", "30"], "unit"),
        (["revoke", "nobody"], "token list"),
    ],
)
def test_a_mistake_makes_no_token(book, cli, words, error):
    result = cli("token", *words)
    assert (result.code, error in result.err) == (2, True)
    assert cli("token", "list", "--json").json == []


@on_sqlite
def test_a_revocation_of_no_token_is_a_finding_and_stops_the_tokens_being_read(book, cli):
    cli("token", "create", "ann", "--role", "viewer")
    store, stray = context_of(book).store, TokenRevoked(at=Clock().now, by="x", sha256="0")
    [first] = read_stream(store, TOKENS_STREAM)
    store.append([encode(TOKENS_STREAM, first.head, stray)], [])
    assert (cli("audit").code, cli("token", "list").code) == (1, 2)
