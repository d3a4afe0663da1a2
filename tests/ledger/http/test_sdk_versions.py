"""An SDK is taken from its oldest tested release on, and raises a halt at once in each."""

import tomllib
from pathlib import Path

import pytest

from ledger import Halted, LedgerError, Limits
from ledger.http import sdk_versions
from tests.ledger.providers.dialects import CHAT, MESSAGES, Caller, client_of
from tests.support.bedrock import boto_client
from tests.support.provider import Response

CHECKOUT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("name", "oldest"), [each for each in sdk_versions.OLDEST.items() if each[0] != "litellm"]
)
def test_the_extras_allow_the_release_that_is_tested(name, oldest):
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    assert [f"{name}>={oldest}"] in project["optional-dependencies"].values()
    assert f"{name}=={oldest}" in (CHECKOUT / "tests/oldest-sdks.txt").read_text().splitlines()


def test_an_older_sdk_is_refused_by_name(book, provider, dialect, monkeypatch):
    monkeypatch.setattr(sdk_versions, "_installed", lambda name: "0.5.10")
    name = dialect.sdk.__name__
    with pytest.raises(LedgerError, match=f"{name} 0.5.10 is too old.*'{name}>="):
        book.wrap(client_of(dialect.sdk, provider.url))


def test_an_older_boto3_is_refused_by_name(book, provider, monkeypatch):
    monkeypatch.setattr(sdk_versions, "_installed", lambda name: "1.39.17")
    with pytest.raises(LedgerError, match=r"boto3 1\.39\.17 is too old"):
        book.wrap(boto_client(provider.url))


def test_releases_are_compared_as_numbers(monkeypatch):
    monkeypatch.setattr(sdk_versions, "_installed", lambda name: "0.100.0")
    sdk_versions.check_version("anthropic")
    with pytest.raises(LedgerError, match=r"openai 0\.100\.0 is too old"):
        sdk_versions.check_version("openai")


@pytest.mark.parametrize("dialect", [CHAT, MESSAGES], ids=lambda each: each.name)
@pytest.mark.parametrize("stream", [False, True])
def test_a_halt_is_raised_without_a_retry(book, provider, dialect, is_async, stream):
    with Caller(book, provider, dialect, is_async, max_retries=5) as ask:
        tries = []

        async def note(request):
            tries.append(request)

        ask.client._client.event_hooks = {"request": [note if is_async else tries.append]}
        with pytest.raises(Halted) as caught, book.run("halt", Limits(max_total_tokens=1)):
            ask.whole(stream=stream)
    assert (len(tries), provider.requests, caught.value.__context__) == (1, [], None)


def test_a_failure_is_still_retried_while_a_halt_is_handled(book, provider):
    provider.answers(Response({}, 500), CHAT.reply())
    with Caller(book, provider, CHAT) as ask:
        try:
            with book.run("halt", Limits(max_total_tokens=1)):
                ask()
        except Halted:
            with book.run("next"):
                ask()
    assert len(provider.requests) == 2
