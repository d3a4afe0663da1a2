import pytest

from ledger.catalogue.lookup import checked_provider, current_catalogue
from ledger.catalogue.names import rules_of

GATEWAY = "https://llm.example.com/v1"
VERTEX = "https://aiplatform.googleapis.com/v1"
BEDROCK = "https://bedrock-runtime.us-east-1.amazonaws.com/model"


def entry(name, address=GATEWAY, provider=None):
    model = current_catalogue().find(name, address, "openai", provider).model
    return model and model.id


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("claude-sonnet-4-5-20250929", "claude-sonnet-4-5"),
        ("claude-sonnet-4-20250514", "claude-sonnet-4-0"),
        ("claude-opus-5-5[1m]", "claude-opus-5-5"),
        ("Claude-3-5-Haiku-Latest", "claude-3-5-haiku-latest"),
        ("anthropic/claude-sonnet-4.6", "claude-sonnet-4-6"),
        ("anthropic:claude-haiku-4-5", "claude-haiku-4-5"),
        ("openai/gpt-5.2-20251211", "gpt-5.2"),
        ("openrouter/openai/gpt-5.6-sol", "openai/gpt-5.6-sol"),
        ("gpt-5.3-codex", "gpt-5.3-codex"),
        ("gpt-4o-2024-05-13", "gpt-4o-2024-05-13"),
        ("gpt-4o-mini-audio-preview-2024-12-17", "gpt-4o-mini-audio-preview"),
        ("ft:gpt-4o-mini-2024-07-18:acme::9x", "ft:gpt-4o-mini"),
        ("gpt-4o-mini-2024-07-18.ft-0e208cf3", "gpt-4o-mini-2024-07-18.ft-"),
        ("models/gemini-2.5-pro-preview-05-06", "gemini-2.5-pro"),
        ("gemini-2.0-flash-001", "gemini-2.0-flash"),
        ("gemini-3.1-pro-preview-customtools", "gemini-3.1-pro-preview"),
        ("magistral-small-2509", "magistral-small"),
        ("omni-moderation-latest", "moderation"),
    ],
)
def test_an_alias_finds_its_model(name, expected):
    assert entry(name) == expected


@pytest.mark.parametrize(
    "name",
    [
        "claude-opus-4-6-fast",
        "claude-opus-4-10",
        "claude-sonnet-4-55",
        "claude-2000",
        "gemini-2.5-pro-deep-think",
        "gemini-3.7-flash-image",
        "gemini-3.5-flash-8b",
        "someone/gemini-1.5-pro",
        "qwen3-gemini-1.5-pro-distill",
        "deepseek-r1:8b",
        "deepseek-r1:latest",
        "deepseek-r1-distill-llama-70b",
        "acme-moderation-70b",
        "ft:gpt-4-0613:acme::9x",
        "openai/gpt-oss-120b",
        "google/gemma-3-27b-it",
    ],
)
def test_a_namesake_has_no_price(name):
    assert entry(name) is None


def test_a_cloud_keeps_its_own_spellings():
    assert entry("claude-3-5-sonnet-v2@20241022", VERTEX) == "claude-3-5-sonnet"
    assert entry("publishers/anthropic/models/claude-opus-4-6@default", VERTEX) == "claude-opus-4-6"
    assert entry("us.amazon.nova-pro-v1:0", BEDROCK) == "amazon.nova-pro-v1:0"
    assert entry("eu.anthropic.claude-sonnet-4-5-20250929-v1:0", BEDROCK).startswith("regional.")
    assert entry("o4-mini-deep-research", "https://a.openai.azure.com/") == "o4-mini-deep-research"


def test_each_name_that_the_catalogue_spells_out_finds_what_genai_prices_finds():
    catalogue = current_catalogue()
    providers = catalogue.snapshot.providers
    for provider in (each for each in providers if each.id != "openrouter"):
        for model in provider.models:
            for name in (text for kind, text in rules_of(model.match) if kind == "equals"):
                theirs = provider.find_model(name, all_providers=providers)
                assert catalogue.find(name, None, None, provider.id).model is theirs, name


def test_a_named_provider_comes_before_the_host_and_the_name():
    assert entry("llama-3.3-70b-versatile") is None
    assert entry("llama-3.3-70b-versatile", "https://api.openai.com/v1", "groq")
    assert entry("gpt-5", provider="groq") is None
    assert entry("gpt-5", provider="local") is None
    assert checked_provider("Bedrock") == "aws"
    with pytest.raises(ValueError, match="did you mean 'groq'"):
        checked_provider("grog")
