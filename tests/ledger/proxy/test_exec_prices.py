"""Prices and advice for a program under `haltledger exec`, and for a client behind a gateway."""

import sys
from pathlib import Path

import pytest
from langchain_openai import ChatOpenAI
from openai import OpenAI

from ledger import Halted, Ledger, Limits
from tests.ledger.providers.dialects import CHAT
from tests.support.ledger_reader import findings, rows

GROQS = "llama-3.3-70b-versatile"  # $0.59 and $0.79
CAPPED = "exec --max-cost 1 --max-output-tokens-per-call 50"
ASK = """
import json, os, sys, urllib.request as http
body = json.dumps({"model": sys.argv[1], "messages": [{"role": "user", "content": "hi"}]})
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
kind = {"content-type": "application/json"}
try:
    http.urlopen(http.Request(url, body.encode(), kind))
except http.HTTPError as error:
    print(error.read().decode())
"""


@pytest.fixture
def ask(shell, provider):
    Path("haltledger.toml").unlink()
    provider.answers(CHAT.reply(usage=(1000, 10)) | {"model": GROQS})
    return lambda flags: shell(flags, sys.executable, "-S", "-c", ASK, GROQS)


@pytest.mark.parametrize(
    ("flag", "micros"), [(f"--price {GROQS}=2,10,cached_input=1", 2_100), ("--provider groq", 598)]
)
def test_a_flag_prices_the_call(ask, db, flag, micros):
    assert ask(f"{CAPPED} {flag}").code == 0
    assert [row[0] for row in rows(db, "SELECT cost_micros FROM runs")] == [micros]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (CAPPED, f"--price {GROQS}=2.50,10"),
        ("exec --max-cost 1 --provider groq", "--max-output-tokens-per-call"),
    ],
)
def test_advice_names_a_flag(ask, db, flags, advice):
    code, out, err = ask(flags)
    assert code == 3 and advice in out and advice in err and findings(db) == []
    assert "Limits(" not in out + err and "Ledger(" not in out + err


@pytest.mark.parametrize("price", ["m", "m=1", "m=1,x", "m=1,2,3", "m=1,2,cached=1", "=1,2"])
def test_a_bad_price_shows_the_form(shell, price):
    code, _, err = shell(f"exec --price {price}", "true")
    assert code == 2 and "MODEL=INPUT,OUTPUT" in err


def test_a_wrapped_client_takes_the_named_providers_prices(ask, provider, db):
    where = {"base_url": f"{provider.url}/v1", "api_key": "fake"}
    question = {"model": GROQS, "messages": [{"role": "user", "content": "hi"}]}
    limits = Limits(max_cost=1, max_output_tokens_per_call=50)
    with Ledger(db) as book:
        with book.run("named", limits):
            client = book.wrap(OpenAI(**where), provider="groq").with_options(max_retries=0)
            book.wrap(client).chat.completions.create(**question)  # wrapping again keeps it
            book.wrap(ChatOpenAI(model=GROQS, **where), provider="groq").invoke("hi")
        with pytest.raises(Halted, match=r"Ledger\(prices="), book.run("unnamed", limits):
            book.wrap(OpenAI(**where)).chat.completions.create(**question)
    assert [row[0] for row in rows(db, "SELECT cost_micros FROM runs ORDER BY id")] == [1_196, 0]
