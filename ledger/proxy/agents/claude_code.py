"""Claude Code reads ANTHROPIC_BASE_URL, but the `env` of its settings overrides the variable.

`--settings` in turn overrides every file but the managed ones.
"""

import json
import os
import re
import sys
from pathlib import Path

from ledger.errors import LedgerError
from ledger.providers.registry import PROVIDERS
from ledger.proxy.launch import Launch
from ledger.proxy.settings_files import (
    Settings,
    is_true,
    merged,
    parse,
    read_settings,
    table,
    up_to_repository,
)
from ledger.proxy.upstreams import NO_PROXY_VARIABLES, no_proxy_for_us

MANAGED = Path(
    "/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code"
)
_VARIABLES = {
    name: PROVIDERS[name].url_variable for name in ("anthropic", "bedrock", "vertex_claude")
}
_OTHER_SERVICES = ("FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD", "GATEWAY")


def point(launch: Launch) -> None:
    own_folder = launch.given.get("CLAUDE_CONFIG_DIR")
    state = read_settings(Path(own_folder or launch.home) / ".claude.json", "JSON")
    users = Path(own_folder or launch.home / ".claude") / "settings.json"
    files = {file: read_settings(file, "JSON") for file in _files(launch, users)}
    flagged = _flagged(launch.value("--settings"))
    layers = {".claude.json": state, **{str(k): v for k, v in files.items()}, "--settings": flagged}
    variables = merged(launch.given, *(table(each, "env") for each in layers.values()))
    overrides = {}
    for provider, variable in _VARIABLES.items():
        source = next((s for s in reversed(layers) if variable in table(layers[s], "env")), None)
        if source is None:
            launch.point(provider, _route(launch, provider, variables))
            continue
        if Path(source) in files.keys() - {users} and not _is_trusted(launch, state):
            raise LedgerError(
                f"{source} names an address, and Claude Code does not yet trust this folder; "
                "start `claude` here once by itself, and answer its question"
            )
        address = layers[source]["env"][variable]
        overrides[variable] = launch.route(provider, address, f"{variable} in {source}")
        launch.point(provider, overrides[variable])
    if any(name in table(each, "env") for each in layers.values() for name in NO_PROXY_VARIABLES):
        overrides |= no_proxy_for_us(variables)
    if overrides:
        settings = json.dumps(merged(flagged, {"env": overrides}))
        launch.take("--settings")
        launch.add_after((), ["--settings", launch.private_file(".json", settings)])
    launch.note_loaded(variables)
    _name_bypasses(launch, variables)


def _route(launch: Launch, provider: str, variables: Settings) -> str:
    """The proxy cannot see a region that only the settings name, unless a signature repeats it."""
    region = str(variables.get("AWS_REGION", ""))
    is_unseen = region != launch.given.get("AWS_REGION") and re.fullmatch("[a-z0-9-]+", region)
    is_usual = provider == "bedrock" and not launch.given.get(_VARIABLES[provider])
    if is_usual and is_unseen and variables.get("AWS_BEARER_TOKEN_BEDROCK"):
        address = PROVIDERS[provider].usual_url.replace("REGION", region)
        return launch.route(provider, address, "AWS_REGION in Claude Code's settings")
    # Not another program's variable, whose gateway would then get Claude Code's login.
    return launch.route(provider, launch.given.get(_VARIABLES[provider]), _VARIABLES[provider])


def _files(launch: Launch, users: Path) -> list[Path]:
    here = Path.cwd()
    root = up_to_repository(here)[0]
    local_folders = [root, here] if os.path.exists(root / ".git") else [here]
    by_source = {
        "user": [users],
        "project": [here / ".claude/settings.json"],
        "local": [folder / ".claude/settings.local.json" for folder in local_folders],
    }
    chosen = launch.value("--setting-sources")
    if launch.has_flag("--restricted"):
        chosen = ""
    return [
        file
        for source, files in by_source.items()
        if chosen is None or source in chosen
        for file in files
    ]


def _flagged(given: str | None) -> Settings:
    """What `--settings` holds, fit to be written in another folder."""
    if given is None or given.lstrip().startswith("{"):
        settings, folder = parse(given or "", "JSON", "--settings"), Path.cwd()
    else:
        settings, folder = read_settings(Path(given), "JSON"), Path(given).absolute().parent
    # In a rule such as Read(/secrets), one slash means the folder of the settings file.
    for rules in table(settings, "permissions").values():
        for at, rule in enumerate(rules if isinstance(rules, list) else ()):
            if found := re.fullmatch(r"(Read|Edit|Write)\(/(?!/)(.*)", str(rule)):
                rules[at] = f"{found[1]}(/{folder}/{found[2]}"
    return settings


def _is_trusted(launch: Launch, state: Settings) -> bool:
    """Until its user agrees, Claude Code sends nothing to an address that a project names."""
    if launch.has_flag("-p", "--print") or not os.isatty(1):  # then it does not ask
        return True
    folders = Path.cwd(), *Path.cwd().parents
    return any(table(state, "projects", str(f)).get("hasTrustDialogAccepted") for f in folders)


def _name_bypasses(launch: Launch, variables: Settings) -> None:
    for file in (
        MANAGED / "managed-settings.json",
        *sorted(MANAGED.glob("managed-settings.d/*.json")),
    ):
        managed = table(read_settings(file, "JSON"), "env")
        variables |= managed
        for variable in sorted(managed.keys() & _VARIABLES.values()):
            launch.bypass(f"{variable} in {file}", "ask its owner to set it in another place")
    for name in (f"CLAUDE_CODE_USE_{service}" for service in _OTHER_SERVICES):
        if is_true(variables.get(name)):
            launch.bypass(name, "unset it, to use Anthropic's API or a gateway")
    if variables.get("ANTHROPIC_UNIX_SOCKET"):
        launch.bypass("ANTHROPIC_UNIX_SOCKET", "unset it")
    for flag in "--cloud", "--remote", "--bg", "--background":
        if launch.has_flag(flag):
            launch.bypass(f"Claude Code's {flag}", "leave it out, so that the session runs here")
