"""Programs that call Bedrock or Claude on Vertex under `exec`."""

import asyncio
import json
import os
import sys
from pathlib import Path

import anthropic
import pytest
from botocore.exceptions import ClientError

from ledger import Halted, Limits
from ledger.proxy.aws import SDK_VARIABLE, Aws
from ledger.proxy.child import Command
from ledger.proxy.errors import Refusal
from ledger.proxy.exec import gated_proxy
from ledger.proxy.prepare import prepared
from ledger.proxy.upstreams import Outer, read_upstreams, upstream_at
from tests.support.bedrock import (
    HELLO,
    KEY,
    SECRET,
    TOKEN,
    answers,
    boto_client,
    chunks,
    claude_events,
    claude_reply,
    converse_frames,
    converse_reply,
    stream_of,
)
from tests.support.ledger_reader import rows

ARN = "arn:aws:bedrock:eu-west-1:1:inference-profile/us.amazon.nova-lite-v1:0"
SIGNED = f"AWS4-HMAC-SHA256 Credential={KEY}/20260101/eu-west-1/bedrock/aws4_request"
ASKED = {"model": "house", "max_tokens": 99, "messages": [{"role": "user", "content": "Hi"}]}
PROGRAM = f"""
import botocore.session
client = botocore.session.Session().create_client("bedrock-runtime", "eu-west-1")
print(client.converse(modelId="{ARN}", messages={HELLO})["stopReason"])
"""


@pytest.fixture(autouse=True)
def _fake_account(_only_our_provider, monkeypatch, provider):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    for variable in "AWS_ENDPOINT_URL", "ANTHROPIC_BEDROCK_BASE_URL", "ANTHROPIC_VERTEX_BASE_URL":
        monkeypatch.setenv(variable, provider.url)


def through_proxy(book, limits, program):
    """Give `program` the proxy's address, and return the warnings."""
    warnings = []

    async def serve(run):
        async with gated_proxy(run, read_upstreams({}), warnings.append) as url:
            await asyncio.to_thread(program, url)

    with book.run("task", limits) as run:
        asyncio.run(serve(run))
    return warnings


def test_an_unchanged_boto3_program_is_capped_signed_and_replayed(shell, db, provider):
    answers(provider, converse_reply())
    command = sys.executable, "-c", PROGRAM
    result = shell("exec --max-cost 1 --max-output-tokens-per-call 50", *command)
    assert (result[0], result.out) == (0, "end_turn\n")
    [(run_id, *call)] = rows(db, "SELECT run_id, model, input_tokens, cost_micros FROM model_calls")
    assert call == [ARN, 100, 9]
    assert shell(f"replay {run_id}", *command)[0] == 0
    assert [request.body["inferenceConfig"] for request in provider.requests] == [{"maxTokens": 50}]


@pytest.mark.parametrize("settings", [{}, {"api_key": TOKEN}], ids=["signed", "bearer"])
def test_anthropics_client_streams_from_bedrock(book, db, provider, settings):
    def program(url):
        client = anthropic.AnthropicBedrock(base_url=f"{url}/bedrock", aws_region="a", **settings)
        assert list(client.messages.create(**ASKED, stream=True))[-1].type == "message_stop"

    answers(provider, stream_of(chunks(*claude_events())))
    assert through_proxy(book, Limits(max_output_tokens_per_call=50), program) == []
    assert rows(db, "SELECT cost_micros FROM model_calls") == [(200,)]


def test_claude_on_vertex_is_capped(book, db, provider):
    def program(url):
        settings = {"access_token": TOKEN, "region": "us-east5", "project_id": "p"}
        client = anthropic.AnthropicVertex(base_url=f"{url}/vertex_claude", **settings)
        client.messages.create(**ASKED)

    answers(provider, claude_reply())
    through_proxy(book, Limits(max_output_tokens_per_call=50), program)
    assert provider.requests[0].body["max_tokens"] == 50
    assert rows(db, "SELECT cost_micros FROM model_calls") == [(200,)]


def test_a_halt_is_an_error_that_boto3_reads_and_does_not_retry(book, provider):
    seen = []

    def program(url):
        client = boto_client(f"{url}/bedrock")
        for _ in "in the stream", "before it":
            with pytest.raises(ClientError, match=r"(?i)ValidationException.*max_tool_calls"):
                for event in client.converse_stream(modelId="house", messages=HELLO)["stream"]:
                    seen.extend(event)

    answers(provider, stream_of(converse_frames("t1", "t2")))
    with pytest.raises(Halted):
        through_proxy(book, Limits(max_tool_calls=1), program)
    assert seen == ["messageStart", "contentBlockDelta", "contentBlockStop"]
    assert len(provider.requests) == 1


def test_another_accounts_request_is_refused_unsent(book, db, provider, monkeypatch):
    def program(url):
        with pytest.raises(ClientError, match="credentials that exec does not have"):
            boto_client(f"{url}/bedrock").converse(modelId="house", messages=HELLO)

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDOTHER")
    assert len(through_proxy(book, Limits(), program)) == 1
    assert provider.requests == rows(db, "SELECT * FROM model_calls") == []


def test_a_temporary_key_is_replaced_by_that_of_the_named_profile(book, provider, monkeypatch):
    def program(url):
        keys = {"aws_access_key": "ASIAFAKE", "aws_secret_key": "s", "aws_session_token": "theirs"}
        client = anthropic.AnthropicBedrock(base_url=f"{url}/bedrock", aws_region="a", **keys)
        client.messages.create(**ASKED)

    keys = f"aws_access_key_id={KEY}\naws_secret_access_key={SECRET}\naws_session_token=ours"
    Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]).write_text(f"[work]\n{keys}\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_PROFILE", "work")
    answers(provider, claude_reply())
    [warning] = through_proxy(book, Limits(), program)
    assert "AWS_PROFILE work" in warning
    assert provider.requests[0].headers["x-amz-security-token"] == "ours"


def test_claude_codes_own_address_for_bedrock_stays_the_upstream(provider, monkeypatch, tmp_path):
    own = {"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_BEDROCK_BASE_URL": f"{provider.url}/own"}
    Path("settings.json").write_text(json.dumps({"env": own}))
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path))
    with prepared(Command(["claude", "-p", "Hi"], 0), Outer(), print, is_strict=True) as ready:
        pointed = json.loads(Path(ready.launch.value("--settings")).read_text())["env"]
        route = pointed["ANTHROPIC_BEDROCK_BASE_URL"].removeprefix(f"{ready.routes.url}/")
        assert ready.routes[route].base == f"{provider.url}/own"


def test_a_client_that_speaks_http2_is_named(book):
    async def greet(url):
        reader, writer = await asyncio.open_connection(*url.split("/")[2].split(":"))
        writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        await reader.read()
        writer.close()

    [warning] = through_proxy(book, Limits(), lambda url: asyncio.run(greet(url)))
    assert "HTTP/2" in warning


def test_an_api_key_that_boto3_would_take_around_us_is_named(shell, monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", TOKEN)
    assert "AWS_BEARER_TOKEN_BEDROCK" in shell("exec", "true").err


def test_the_usual_address_follows_the_request_and_the_users_settings(monkeypatch):
    def host(authorization, target="/model/m/converse", variable="ANTHROPIC_BEDROCK_BASE_URL"):
        usual = upstream_at("bedrock", "", variable)
        return asyncio.run(Aws(print).locate(usual, authorization, target)).base.host

    assert host(SIGNED) == "bedrock-runtime.eu-west-1.amazonaws.com"
    assert host(SIGNED, "/inference-profiles") == "bedrock.eu-west-1.amazonaws.com"
    with pytest.raises(Refusal, match="AWS_REGION"):
        host(f"Bearer {TOKEN}")
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    assert host(f"Bearer {TOKEN}") == "bedrock-runtime.us-west-2.amazonaws.com"
    Path(os.environ["AWS_CONFIG_FILE"]).write_text("[default]\nendpoint_url = http://127.0.0.1:9\n")
    assert host(SIGNED, variable=SDK_VARIABLE) == "127.0.0.1"
    vertex = upstream_at("vertex_claude", "", "")
    url = vertex.url_for("/projects/p/locations/us-east5/x", "vertex_claude")
    assert url == "https://us-east5-aiplatform.googleapis.com/v1/projects/p/locations/us-east5/x"
