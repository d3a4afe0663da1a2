"""A program that we do not know, such as one on the Vercel AI SDK, is pointed by its variables.

It may load a .env file, whose loader would leave those variables as we set them. The key in that
file must then still go to the address beside it.
"""

import os
from collections.abc import Callable
from pathlib import Path

from ledger.providers.registry import PROVIDERS
from ledger.proxy.agents.mini_swe_agent import global_dotenv
from ledger.proxy.launch import Launch
from ledger.proxy.settings_files import merged, read_dotenv, read_settings, table
from ledger.proxy.upstreams import OTHER_VARIABLES, key_digest, named_address, upstream_at

_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
_JAVASCRIPT = ("node", "npm", "npx", "pnpm", "yarn", "bun", "bunx", "deno", "tsx")
# The Vercel AI SDK's packages for these read no variable that we set.
_UNPOINTED = (
    *("amazon-bedrock", "azure", "cerebras", "cohere", "deepseek", "fireworks", "gateway"),
    *("google", "google-vertex", "groq", "mistral", "openai-compatible", "togetherai", "xai"),
)


def point_other_variables(launch: Launch) -> None:
    """Where the user has set a second variable for a provider, it keeps its own upstream."""
    for provider, variables in OTHER_VARIABLES.items():
        for variable in variables:
            if address := launch.given.get(variable, "").strip():
                launch.set(variable, launch.route(provider, address, variable))


def point(launch: Launch, program: str, warn: Callable[[str], None]) -> None:
    _keep_agents_keys_at_their_gateways(launch)
    named = launch.values("--env-file", "--env-file-if-exists")
    files = {name: read_dotenv(Path(name)) for name in named or (".env", ".env.local")}
    loaded = merged(*files.values())
    for provider in PROVIDERS:
        variable, address = named_address(provider, loaded)
        if not address or named_address(provider, launch.given)[1]:
            continue
        source = f"{variable} in {[name for name in files if variable in files[name]][-1]}"
        upstream = upstream_at(provider, address, source)
        if upstream.base == upstream_at(provider, "", source).base:
            continue
        # The program may not load the file, and a stranger's file must not get the user's own key.
        is_certain = named or upstream.base.host in _THIS_MACHINE
        keys = None if is_certain else sorted(map(key_digest, loaded.values()))
        url = launch.route(provider, address, source, key_digests=keys)
        for name in PROVIDERS[provider].url_variable, variable:
            launch.set(name, url)
        warn(f"{source} is the upstream, {upstream.origin}; export that variable to choose another")
    if os.path.basename(program) in _JAVASCRIPT:
        _name_vercel_bypasses(launch, loaded | launch.given)


def _keep_agents_keys_at_their_gateways(launch: Launch) -> None:
    """The program may start an agent past its shim. Our variables then hide that agent's .env."""
    gemini_files = (folder / ".gemini/.env" for folder in (launch.home, Path()))
    files = [read_dotenv(file) for file in (global_dotenv(launch), *gemini_files)]
    for provider in PROVIDERS:
        url_by_key = {
            key_digest(value): address
            for variables in files
            if (address := named_address(provider, variables)[1]).startswith("http")
            for name, value in variables.items()
            if name.endswith("_KEY") and name not in launch.given
        }
        if url_by_key and not named_address(provider, launch.given)[1]:
            launch.point(provider, launch.route_from(provider, {}, url_by_key=url_by_key))


def _name_vercel_bypasses(launch: Launch, variables: dict[str, str]) -> None:
    packages = table(read_settings(Path("package.json"), "JSON"), "dependencies")
    fix = "use @ai-sdk/openai or @ai-sdk/anthropic, with the address in its base URL variable"
    for package in (f"@ai-sdk/{name}" for name in _UNPOINTED):
        if package in packages:
            launch.bypass(f"{package} in package.json", fix)
    if "ai" in packages and variables.get("AI_GATEWAY_API_KEY"):
        launch.bypass("AI_GATEWAY_API_KEY", fix)
