"""Gemini CLI has a variable for each way to log in. Its .env file leaves a set variable alone."""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from ledger.errors import LedgerError
from ledger.proxy.launch import Launch
from ledger.proxy.settings_files import (
    Settings,
    is_true,
    merged,
    nested,
    read_dotenv,
    read_settings,
    table,
)
from ledger.proxy.upstreams import named_address

SYSTEM = Path(
    "/Library/Application Support/GeminiCli" if sys.platform == "darwin" else "/etc/gemini-cli"
)
_HOME_ENDING = "-home"
_DEFAULTS = "GEMINI_CLI_SYSTEM_DEFAULTS_PATH"


def point(launch: Launch) -> None:
    home = Path(launch.given.get("GEMINI_CLI_HOME") or launch.home)
    system = Path(launch.given.get("GEMINI_CLI_SYSTEM_SETTINGS_PATH") or SYSTEM / "settings.json")
    defaults = Path(launch.given.get(_DEFAULTS) or system.with_name("system-defaults.json"))
    files = defaults, home / ".gemini/settings.json", Path(".gemini/settings.json"), system
    settings = merged(*(read_settings(file, "JSON") for file in files))
    dotenv = _dotenv_file(launch, home, settings)
    variables = read_dotenv(dotenv) | launch.given
    is_users_own = dotenv.parent in (home, home / ".gemini")
    for provider in "gemini", "vertex", "code-assist":
        source, address = named_address(provider, variables)
        if address and source not in launch.given:
            source += f" in {dotenv}"
            if not (is_users_own or _is_trusted(launch, home)):
                raise LedgerError(
                    f"{source} names an address, and Gemini CLI does not yet trust this folder; "
                    "trust it there, or give --skip-trust"
                )
        launch.point(provider, launch.route(provider, address, source))
    launch.note_loaded(variables)
    # With no login chosen, our variable would choose "gateway", which Gemini CLI then refuses.
    is_chosen = any(is_true(variables.get(f"GOOGLE_GENAI_USE_{s}")) for s in ("GCA", "VERTEXAI"))
    is_chosen |= bool(table(settings, "security", "auth").get("selectedType"))
    is_headless = launch.has_flag("-p", "--prompt") or not (os.isatty(0) and os.isatty(1))
    if variables.get("GEMINI_API_KEY") and is_headless and not is_chosen:
        launch.set("GEMINI_CLI_HOME", str(_home_with_key_chosen(launch, home)))
    sandbox = variables.get("GEMINI_SANDBOX") or table(settings, "tools").get("sandbox")
    is_sandboxed = launch.has_flag("-s", "--sandbox") or sandbox not in (None, False, "0", "false")
    if is_sandboxed and sys.platform != "darwin":  # where it is no container
        launch.bypass("Gemini CLI's sandbox", "run `haltledger exec` inside the container instead")


def _home_with_key_chosen(launch: Launch, home: Path) -> Path:
    """Links to the user's files, beside settings of our own. No flag or variable can say this."""
    own, linked = home / ".gemini", launch.private_path(_HOME_ENDING)
    settings = read_settings(own / "settings.json", "JSON")
    with suppress(OSError):  # so that its sessions outlast the run, as they do without us
        (own / "tmp").mkdir(parents=True, exist_ok=True)
    (linked / ".gemini").mkdir(parents=True)
    for path in {*own.glob("*"), *home.glob(".*")} - {own, own / "settings.json"}:
        (linked / path.relative_to(home)).symlink_to(path.absolute())
    by_key = nested("security.auth.selectedType", "gemini-api-key")
    (linked / ".gemini/settings.json").write_text(json.dumps(merged(settings, by_key)))
    return linked


def keep_what_it_saved(folder: Path) -> None:
    """Copy what is new in each temporary home, such as a first memory, to where it belongs."""
    for link in folder.glob(f"*{_HOME_ENDING}/.gemini/tmp"):
        for path in link.parent.iterdir() if link.is_symlink() else ():
            if not path.is_symlink() and path.name != "settings.json":
                own = link.readlink().with_name(path.name)
                if path.is_dir():
                    shutil.copytree(path, own, symlinks=True, dirs_exist_ok=True)
                else:
                    shutil.copy2(path, own)


def _dotenv_file(launch: Launch, home: Path, settings: Settings) -> Path:
    """Only the first that is found is read."""
    skips_local = launch.has_flag("--ignore-env") or table(settings, "advanced").get(
        "ignoreLocalEnv"
    )
    files = [
        folder / name
        for folder in (Path.cwd(), *Path.cwd().parents, home)
        for name in (".gemini/.env", ".env")
        if name != ".env" or folder == home or not skips_local
    ]
    return next(filter(os.path.exists, files), files[-1])


def _is_trusted(launch: Launch, home: Path) -> bool:
    if launch.has_flag("--skip-trust") or is_true(launch.given.get("GEMINI_CLI_TRUST_WORKSPACE")):
        return True
    # Not the project's own settings, with which it could vouch for itself.
    users = read_settings(home / ".gemini/settings.json", "JSON")
    if table(users, "security", "folderTrust").get("enabled") is False:
        return True
    file = (
        launch.given.get("GEMINI_CLI_TRUSTED_FOLDERS_PATH") or home / ".gemini/trustedFolders.json"
    )
    levels = {
        Path(folder).parent if level == "TRUST_PARENT" else Path(folder): level
        for folder, level in read_settings(Path(file), "JSON").items()
    }
    nearest = (levels[folder] for folder in (Path.cwd(), *Path.cwd().parents) if folder in levels)
    return next(nearest, None) in ("TRUST_FOLDER", "TRUST_PARENT")
