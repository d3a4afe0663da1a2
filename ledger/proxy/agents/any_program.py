"""A program that we do not know, such as one on the Vercel AI SDK, is pointed by its variables.

It may load a .env file, whose loader would leave those variables as we set them. The key in that
file must then still go to the address beside it.
"""

import os
from collections.abc import Callable
from pathlib import Path

from ledger.errors import LedgerError
from ledger.providers.registry import PROVIDERS
from ledger.proxy.agents.mini_swe_agent import global_dotenv
from ledger.proxy.launch import Launch
from ledger.proxy.settings_files import merged, read_dotenv, read_settings, table, up_to_repository
from ledger.proxy.upstreams import OTHER_VARIABLES, key_digest, named_address, upstream_at

_DOTENV_NAMES = (".env", ".env.local")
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
    named = launch.values("--env-file", "--env-file-if-exists")
    files = {name: read_dotenv(Path(name)) for name in named or _DOTENV_NAMES}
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


def keep_keys_at_their_gateways(launch: Launch) -> None:
    """Our variables hide the address in a .env file from whatever loads it later, but not its key.

    That may be a project's own code, which an agent runs, or an agent started past its shim.
    """
    files = [global_dotenv(launch), launch.home / ".gemini/.env"]
    for folder in up_to_repository(Path.cwd()):
        files += (folder / name for name in (".gemini/.env", *_DOTENV_NAMES))
    loaded = list(map(read_dotenv, files))
    # The address is often in .env, and the key in .env.local.
    loaded.insert(0, merged(*loaded[-len(_DOTENV_NAMES) :]))
    for provider in PROVIDERS:
        url_by_key = launch.outer.url_by_key.get(provider, {}) | {
            key_digest(value): url
            for variables in loaded
            if (url := _url_in(variables, provider))
            for name, value in variables.items()
            if name.endswith(("_KEY", "_TOKEN")) and name not in launch.given
        }
        if url_by_key and not named_address(provider, launch.given)[1]:
            launch.outer.url_by_key[provider] = url_by_key
            launch.point(provider, launch.route_from(provider, {}))


def _url_in(variables: dict[str, str], provider: str) -> str | None:
    variable, address = named_address(provider, variables)
    try:
        return str(upstream_at(provider, address, variable).base) if address else None
    except LedgerError:  # a placeholder, in a file that may never be loaded
        return None


def _name_vercel_bypasses(launch: Launch, variables: dict[str, str]) -> None:
    packages = table(read_settings(Path("package.json"), "JSON"), "dependencies")
    fix = "use @ai-sdk/openai or @ai-sdk/anthropic, with the address in its base URL variable"
    for package in (f"@ai-sdk/{name}" for name in _UNPOINTED):
        if package in packages:
            launch.bypass(f"{package} in package.json", fix)
    if "ai" in packages and variables.get("AI_GATEWAY_API_KEY"):
        launch.bypass("AI_GATEWAY_API_KEY", fix)
