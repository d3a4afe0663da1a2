"""Claude Code reads ANTHROPIC_BASE_URL, but the `env` of its settings overrides the variable.

`--settings` in turn overrides every file but the managed ones.
"""

import json
import os
import re
import sys
from pathlib import Path

from ledger.errors import LedgerError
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

MANAGED = Path(
    "/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code"
)
_VARIABLE = "ANTHROPIC_BASE_URL"
_OTHER_SERVICES = (
    *("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD"),
    "GATEWAY",
)


def point(launch: Launch) -> None:
    own_folder = launch.given.get("CLAUDE_CONFIG_DIR")
    state = read_settings(Path(own_folder or launch.home) / ".claude.json", "JSON")
    users = Path(own_folder or launch.home / ".claude") / "settings.json"
    files = {file: read_settings(file, "JSON") for file in _files(launch, users)}
    flagged = _flagged(launch.value("--settings"))
    layers = {".claude.json": state, **{str(k): v for k, v in files.items()}, "--settings": flagged}
    source = next((s for s in reversed(layers) if _VARIABLE in table(layers[s], "env")), None)
    if source is None:
        url = launch.route_from("anthropic", launch.given)
    else:
        if Path(source) in files.keys() - {users} and not _is_trusted(launch, state):
            raise LedgerError(
                f"{source} names an address, and Claude Code does not yet trust this folder; "
                "start `claude` here once by itself, and answer its question"
            )
        url = launch.route(
            "anthropic", layers[source]["env"][_VARIABLE], f"{_VARIABLE} in {source}"
        )
        settings = json.dumps(merged(flagged, {"env": {_VARIABLE: url}}))
        launch.take("--settings")
        launch.add_after((), ["--settings", launch.private_file(".json", settings)])
    launch.point("anthropic", url)
    _name_bypasses(launch, merged(launch.given, *(table(each, "env") for each in layers.values())))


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
        if _VARIABLE in managed:
            launch.bypass(f"{_VARIABLE} in {file}", "ask its owner to set it in another place")
    for name in (f"CLAUDE_CODE_USE_{service}" for service in _OTHER_SERVICES):
        if is_true(variables.get(name)):
            launch.bypass(name, "unset it, to use Anthropic's API or a gateway")
    for flag in "--cloud", "--remote", "--bg", "--background":
        if launch.has_flag(flag):
            launch.bypass(f"Claude Code's {flag}", "leave it out, so that the session runs here")
