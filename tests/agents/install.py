"""Install the agents from their makers' packages, into one folder and nowhere else."""

import json
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

VERSIONS = {
    "@anthropic-ai/claude-code": "2.1.358",
    "@openai/codex": "0.177.4",
    "@google/gemini-cli": "0.72.0",
    "opencode-ai": "1.19.5",
    "ai": "7.1.5",
    "@ai-sdk/anthropic": "4.0.119",
    "@ai-sdk/openai": "4.0.133",
    "aider-chat": "0.86.2",
    "mini-swe-agent": "2.4.6",
}
# aider's own choice. mini-swe-agent takes any, but crashes on 1.115 as it works out a call's cost.
_LITELLM = "litellm==1.81.10"
_VENVS = {"aider-chat": "aider", "mini-swe-agent": "mini-swe-agent"}
_COMPANIONS = {"ai": ("@ai-sdk/anthropic", "@ai-sdk/openai")}
# Their install scripts put the program for this platform in place.
_HAVE_SCRIPTS = ("@anthropic-ai/claude-code", "opencode-ai")


def install(packages, folder, offline):
    """Fetch what is missing. `offline` is the command that runs another without a network."""
    wanted = {name for package in packages for name in (package, *_COMPANIONS.get(package, ()))}
    missing = sorted(name for name in wanted if installed_version(name, folder) != VERSIONS[name])
    if missing:
        print(f"Installing {', '.join(missing)} into {folder}", file=sys.stderr)
    (folder / "node").mkdir(parents=True, exist_ok=True)
    # Node looks for packages from the script's own folder upwards.
    shutil.copy(Path(__file__).with_name("vercel_agent.mjs"), folder / "node")
    options = "--prefix", folder / "node", "--no-package-lock", "--no-audit", "--no-fund"
    if pinned := [f"{name}@{VERSIONS[name]}" for name in missing if name not in _VENVS]:
        _run("npm", "install", *options, "--ignore-scripts", "--save-exact", *pinned)
        if scripts := [name for name in missing if name in _HAVE_SCRIPTS]:
            _run(*offline, "npm", "rebuild", *options, "--offline", *scripts)
    for name in missing:
        if name in _VENVS:
            venv = folder / _VENVS[name]
            _run(sys.executable, "-m", "venv", "--clear", venv)
            pip = venv / "bin/python", "-m", "pip", "install", "--quiet"
            _run(*pip, f"{name}=={VERSIONS[name]}", _LITELLM)


def installed_version(package, folder):
    if package in _VENVS:
        places = [str(path) for path in folder.glob(f"{_VENVS[package]}/lib/*/site-packages")]
        return next((found.version for found in distributions(name=package, path=places)), None)
    manifest = folder / "node/node_modules" / package / "package.json"
    return json.loads(manifest.read_text())["version"] if manifest.exists() else None


def program_folders(folder):
    return [folder / "node/node_modules/.bin", *(folder / venv / "bin" for venv in _VENVS.values())]


def _run(*command):
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(f"The install failed at: {' '.join(map(str, command))}")
