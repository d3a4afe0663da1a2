"""The variables with which LiteLLM is pointed, for the agents that are built on it."""

from collections.abc import Mapping
from typing import Any

from ledger.proxy.launch import Launch
from ledger.proxy.upstreams import OTHER_VARIABLES, named_address

# By a model name's prefix: the provider whose format is spoken.
_PROVIDERS = {
    "openai": "openai",
    "anthropic": "anthropic",
    "gemini": "gemini",
    "ollama": "ollama",
    "ollama_chat": "ollama",
}
# These speak OpenAI's format at the address in PREFIX_API_BASE, or else at this one.
_COMPATIBLE = {
    "openrouter": "https://openrouter.ai/api/v1",
    "deepseek": "https://api.deepseek.com/beta",
    "groq": "https://api.groq.com/openai/v1",
    "xai": "https://api.x.ai/v1",
    "azure": None,
    "hosted_vllm": None,
    "litellm_proxy": None,
    "lm_studio": None,
}


def pointed_variables(
    launch: Launch, variables: Mapping[str, str], **traits: Any
) -> dict[str, str]:
    """The proxy's address for each variable, given those that LiteLLM would have seen."""
    urls = {}
    for provider, others in OTHER_VARIABLES.items():
        first, address = named_address(provider, variables)
        for name in named_address(provider, {})[0], *others:
            source, own = (name, variables[name]) if variables.get(name) else (first, address)
            urls[name] = launch.route(provider, _base(own), source, **traits)
    for prefix, usual in _COMPATIBLE.items():
        name = f"{prefix.upper()}_API_BASE"
        if named := variables.get(name) or usual:
            urls[name] = launch.route("openai", named, name, **traits)
    return urls


def route_api_base(launch: Launch, model: str, address: object, source: str, **traits: Any) -> str:
    """The proxy's address for a model's own `api_base`."""
    provider = _PROVIDERS.get(_prefix(model), "openai")
    return launch.route(provider, _base(str(address)), source, **traits)


def check_model(launch: Launch, model: str, urls: Mapping[str, str]) -> None:
    prefix = _prefix(model)
    if prefix not in (*_PROVIDERS, "bedrock") and f"{prefix.upper()}_API_BASE" not in urls:
        fix = "name it as openai/MODEL, with its provider's address in OPENAI_API_BASE"
        launch.bypass(f"the model {model!r}", fix)


def _prefix(model: str) -> str:
    prefix, slash, _ = model.partition("/")
    if slash:
        return prefix
    if "anthropic." in model:
        return "bedrock"
    return {"claude": "anthropic", "gemini": "vertex_ai"}.get(model.partition("-")[0], "openai")


def _base(address: str) -> str:
    """LiteLLM adds this path only where it is missing, and it is missing from the proxy's."""
    return address.removesuffix("/v1/messages")
