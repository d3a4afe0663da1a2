"""Codex ignores OPENAI_BASE_URL. `-c KEY=VALUE` overrides its files for one start."""

import json
import tomllib
from pathlib import Path

from ledger.proxy.launch import Launch
from ledger.proxy.settings_files import Settings, merged, nested, read_settings, table
from ledger.proxy.upstreams import named_address

SYSTEM = Path("/etc/codex")
_CHATGPT = "https://chatgpt.com/backend-api/codex"
_OVERRIDE = ("-c", "--config")
_LOCAL_PORTS = {"ollama": 11434, "lmstudio": 1234}


def point(launch: Launch) -> None:
    settings = _settings(launch)
    # Older versions read the variable. So do Codex's commands, whose keys are not for its gateway.
    launch.point("openai", launch.route_from("openai", launch.given, chatgpt_url=_CHATGPT))
    source, address = named_address("openai", launch.given)
    # Only a request shows whether Codex is logged in: the login may be in the system's keyring.
    url = _route(launch, address, source, _CHATGPT)
    if settings.get("openai_base_url"):
        url = _route(launch, settings["openai_base_url"], "Codex's openai_base_url", None)
    overrides: Settings = {"openai_base_url": url, "features.enable_request_compression": False}
    chosen = str(settings.get("model_provider", "openai"))
    for name in table(settings, "model_providers"):
        key, own = f"model_providers.{name}.base_url", table(settings, "model_providers", name)
        if "." in name and name == chosen:
            launch.bypass(f"Codex's provider {name!r}", "give it a name without a dot")
        elif "." not in name and not name.startswith("amazon-bedrock"):
            address = own.get("base_url") or ""
            if address and name != chosen and not str(address).startswith("http"):
                continue  # a placeholder, which does not keep Codex from starting
            overrides[key] = _route(
                launch, address, f"Codex's {key}", None if address else _CHATGPT
            )
    if launch.has_flag("--oss"):
        chosen = launch.value("--local-provider") or str(settings.get("oss_provider", "ollama"))
    if chosen in _LOCAL_PORTS:
        port = launch.given.get("CODEX_OSS_PORT") or _LOCAL_PORTS[chosen]
        address = launch.given.get("CODEX_OSS_BASE_URL") or f"http://localhost:{port}/v1"
        root = launch.route("openai", address.rstrip("/").removesuffix("/v1"), "CODEX_OSS_BASE_URL")
        launch.set("CODEX_OSS_BASE_URL", f"{root}/v1")
    _name_bypasses(launch, chosen)
    # With `-c` both before and after a subcommand, Codex may keep only those after it.
    pairs = [f"{key}={json.dumps(value)}" for key, value in overrides.items()]
    launch.add_after(_OVERRIDE, [word for pair in pairs for word in ("-c", pair)])


def _route(launch: Launch, address: object, source: str, chatgpt_url: str | None) -> str:
    """Codex itself loads no project's .env, so none decides where its key goes."""
    return launch.route(
        "openai", address, source, chatgpt_url=chatgpt_url, tries_websocket=True, url_by_key=None
    )


def _settings(launch: Launch) -> Settings:
    """A project's own config.toml is left out, since Codex takes no address from there."""
    home = Path(launch.given.get("CODEX_HOME") or launch.home / ".codex")
    profile = launch.value("-p", "--profile")
    files = [SYSTEM / "config.toml"]
    files += [] if launch.has_flag("--ignore-user-config") else [home / "config.toml"]
    files += [home / f"{profile}.config.toml"] if profile else []
    settings = merged(*(read_settings(file, "TOML") for file in files))
    older_profile = table(settings, "profiles", str(profile or settings.get("profile")))
    return merged(settings, older_profile, *map(_override, launch.values(*_OVERRIDE)))


def _override(pair: str) -> Settings:
    key, _, text = pair.partition("=")
    try:
        return nested(key.strip(), tomllib.loads(f"value = {text}")["value"])
    except tomllib.TOMLDecodeError:
        return nested(key.strip(), text.strip().strip("\"'"))


def _name_bypasses(launch: Launch, provider: str) -> None:
    managed = SYSTEM / "managed_config.toml"
    if read_settings(managed, "TOML").keys() & {"openai_base_url", "model_providers"}:
        launch.bypass(str(managed), "ask its owner to move the address to config.toml")
    if provider.startswith("amazon-bedrock"):
        launch.bypass(f"Codex's provider {provider!r}", "choose another model_provider")
    for flag in "--remote", "--cloud":
        if launch.has_flag(flag):
            launch.bypass(f"Codex's {flag}", "leave it out, so that the session runs here")
