"""opencode takes its addresses from its settings, and OPENCODE_CONFIG_CONTENT overrides them."""

import json
import os
import re
import sys
from pathlib import Path

from ledger.proxy.launch import Launch
from ledger.proxy.settings_files import (
    Settings,
    is_true,
    merged,
    parse,
    read_settings,
    read_text,
    table,
    up_to_repository,
)

MANAGED = Path(
    "/Library/Application Support/opencode" if sys.platform == "darwin" else "/etc/opencode"
)
_CONTENT = "OPENCODE_CONFIG_CONTENT"
_FILE_NAMES = ("opencode.json", "opencode.jsonc")
# The providers of its catalogue that we know: whose format each speaks, and at which address.
_BUILT_IN = {
    "anthropic": ("anthropic", None),
    "openai": ("openai", None),
    "google": ("gemini", None),
    "openrouter": ("openai", "https://openrouter.ai/api/v1"),
    "deepseek": ("openai", "https://api.deepseek.com"),
    "groq": ("openai", "https://api.groq.com/openai/v1"),
    "mistral": ("openai", "https://api.mistral.ai/v1"),
    "xai": ("openai", "https://api.x.ai/v1"),
    "lmstudio": ("openai", "http://127.0.0.1:1234/v1"),
}
_GOOGLE_KEYS = ("GOOGLE_GENERATIVE_AI_API_KEY", "GEMINI_API_KEY")
_FORMAT_OF_PACKAGE = {"@ai-sdk/anthropic": "anthropic", "@ai-sdk/google": "gemini"}
_SIGNS_OR_REWRITES = re.compile("bedrock|vertex|azure|copilot")


def point(launch: Launch) -> None:
    launch.set("PWD", os.getcwd())  # it finds its project by this, even if it is out of date
    inline = _parsed(launch, launch.given.get(_CONTENT, ""), Path(_CONTENT))
    settings = merged(*(_parsed(launch, read_text(file), file) for file in _files(launch)), inline)
    data = Path(launch.given.get("XDG_DATA_HOME") or launch.home / ".local/share")
    logins = read_settings(data / "opencode/auth.json", "JSON")
    # To name a provider is to switch it on, so only those that are on already are named.
    in_use = [*table(settings, "provider"), *logins, *(n for n in _BUILT_IN if _has_key(launch, n))]
    urls = {name: _route(launch, name, table(settings, "provider", name)) for name in in_use}
    if pointed := {name: {"options": {"baseURL": url}} for name, url in urls.items() if url}:
        launch.set(_CONTENT, json.dumps(merged(inline, {"provider": pointed})))
    for name in _chosen(launch, settings) or urls or ["opencode"]:
        if name == "openai" and table(logins, name).get("type") == "oauth":
            launch.bypass("opencode's ChatGPT login", "log in with an API key")
        elif not urls.get(name) and (name in urls or name not in ("anthropic", "openai")):
            launch.bypass(
                f"opencode's provider {name!r}",
                "choose another with --model, or give its options.baseURL in opencode.json",
            )
    for file in (MANAGED / name for name in _FILE_NAMES):
        if "baseURL" in json.dumps(table(read_settings(file, "JSON"), "provider")):
            launch.bypass(str(file), "ask its owner to set the address in another place")
    if launch.has_flag("--attach") or launch.arguments[:1] == ["attach"]:
        launch.bypass("opencode's attach", "run its server under `haltledger exec` instead")


def _files(launch: Launch) -> list[Path]:
    given = launch.given
    users = Path(given.get("XDG_CONFIG_HOME") or launch.home / ".config") / "opencode"
    first = next(filter(os.path.isdir, set(launch.arguments[:1]) - {"run", "web", "serve"}), ".")
    folders = up_to_repository(Path(launch.value("--dir") or first).resolve())
    if is_true(given.get("OPENCODE_DISABLE_PROJECT_CONFIG")):
        folders = []
    folders += [folder / ".opencode" for folder in (*reversed(folders), launch.home)]
    folders += map(Path, filter(None, [given.get("OPENCODE_CONFIG_DIR")]))
    return [
        *(users / name for name in ("config.json", *_FILE_NAMES)),
        *map(Path, filter(None, [given.get("OPENCODE_CONFIG")])),
        *(folder / name for folder in folders for name in _FILE_NAMES),
    ]


def _parsed(launch: Launch, text: str, file: Path) -> Settings:
    settings = parse(
        re.sub(r"\{env:([^}]+)\}", lambda found: launch.given.get(found[1], ""), text), "JSON", file
    )
    for name in table(settings, "provider"):
        options = table(settings, "provider", name, "options")
        if found := re.fullmatch(r"\{file:(.+)\}", str(options.get("baseURL"))):
            options["baseURL"] = read_text(file.parent / Path(found[1]).expanduser()).strip()
    return settings


def _has_key(launch: Launch, name: str) -> bool:
    keys = f"{name.upper()}_API_KEY", *(_GOOGLE_KEYS if name == "google" else ())
    return any(map(launch.given.get, keys))


def _route(launch: Launch, name: str, own: Settings) -> str | None:
    """The proxy's address for a provider, or None if we cannot tell where its requests go."""
    provider, usual = _BUILT_IN.get(name, ("openai", None))
    provider = _FORMAT_OF_PACKAGE.get(str(own.get("npm")), provider)
    address = table(own, "options").get("baseURL")
    models = table(own, "models")
    varies = not address and any(table(models, m, "provider").get("api") for m in models)
    if varies or _SIGNS_OR_REWRITES.search(str(own.get("npm") or name)):
        return None
    if address := address or own.get("api") or usual:
        address = re.sub(
            r"\$\{([^}]+)\}", lambda found: launch.given.get(found[1], ""), str(address)
        )
        return launch.route(provider, address, f"opencode's provider.{name}.options.baseURL")
    return launch.route_from(provider, launch.given, url_by_key=None) if name in _BUILT_IN else None


def _chosen(launch: Launch, settings: Settings) -> list[str]:
    """The providers of the models that are named. With no main model, it could be any."""
    main = launch.value("-m", "--model") or settings.get("model")
    agents = table(settings, "agent")
    models = [main, settings.get("small_model"), *(table(agents, a).get("model") for a in agents)]
    return sorted({str(model).partition("/")[0] for model in models if model}) if main else []
