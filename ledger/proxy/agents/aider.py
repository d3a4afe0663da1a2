"""aider's .env files override the environment, and its options override both."""

import os
from pathlib import Path
from typing import Any

import yaml

from ledger.proxy.agents.litellm_variables import check_model, pointed_variables, route_api_base
from ledger.proxy.launch import Launch
from ledger.proxy.settings_files import (
    merged,
    parse,
    read_dotenv,
    read_list,
    read_settings,
    table,
    up_to_repository,
)
from ledger.proxy.upstreams import NO_PROXY_VARIABLES, no_proxy_for_us

# Its own names for models, where they look like another provider's.
_ALIASES = ("gemini-2.5-pro", "gemini-3-pro-preview", "gemini-exp", "gemini")


class _Options:
    """An option comes from the command line, or a variable, or .aider.conf.yml."""

    def __init__(self, launch: Launch) -> None:
        self._launch, here = launch, Path.cwd()
        root = up_to_repository(here)[0]
        self._root = root if os.path.exists(root / ".git") else here
        files = self.files(".aider.conf.yml", launch.value("-c", "--config"))
        self._config = merged(*(read_settings(file, "YAML") for file in files))
        self.variables = launch.given
        dotenvs = self.files(".env", self.get("env-file") or self._root / ".env")
        self.loaded = merged(*map(read_dotenv, [launch.home / ".aider/oauth-keys.env", *dotenvs]))
        self.variables = launch.given | self.loaded

    def get(self, name: str) -> Any:
        variable = f"AIDER_{name.upper().replace('-', '_')}"
        given = self._launch.value(f"--{name}") or self.variables.get(variable)
        return given or self._config.get(name)

    def files(self, name: str, named: str | Path | None) -> list[Path]:
        folders = self._launch.home, self._root, Path.cwd()
        return [*(folder / name for folder in folders), *([Path(named)] if named else [])]


def point(launch: Launch) -> None:
    options = _Options(launch)
    assigned = _assigned(launch, options)
    if base := options.get("openai-api-base"):
        assigned["OPENAI_API_BASE"] = str(base)
    urls = pointed_variables(launch, options.variables | assigned)
    if (options.loaded | assigned).keys() & set(NO_PROXY_VARIABLES):
        urls |= no_proxy_for_us(options.variables | assigned)
    for name, url in urls.items():
        launch.set(name, url)
    if overridden := sorted(urls.keys() & (options.loaded | assigned)):
        # Our --set-env hides one in a file, whose values may be keys that `ps` must not show.
        kept = {name: value for name, value in assigned.items() if name not in urls}
        for name, value in kept.items():
            launch.set(name, value)
        pairs = {name: kept[name] for name in kept.keys() & options.loaded}
        pairs |= {name: urls[name] for name in overridden}
        launch.add_last([f"--set-env={name}={value}" for name, value in pairs.items()])
    launch.note_loaded(options.variables | assigned)
    if base:
        launch.take("--openai-api-base")
        launch.add_last([f"--openai-api-base={urls['OPENAI_API_BASE']}"])
    models = [str(m) for m in map(options.get, ("model", "weak-model", "editor-model")) if m]
    with_own_base = _point_model_settings(launch, options, str(options.get("model")))
    for model in models:
        if model not in _ALIASES and not with_own_base & {model, "aider/extra_params"}:
            check_model(launch, model, urls)


def _assigned(launch: Launch, options: _Options) -> dict[str, str]:
    """The variables that `set-env` sets."""
    pairs = launch.values("--set-env") or options.get("set-env") or []
    if isinstance(pairs, str):
        pairs = parse(f"a: {pairs}", "YAML", "set-env")["a"] if pairs[0] == "[" else [pairs]
    parts = (str(pair).partition("=") for pair in pairs)
    return {name.strip(): value.strip() for name, _, value in parts}


def _point_model_settings(launch: Launch, options: _Options, main_model: str) -> set[str]:
    """Point each model that has an `api_base` of its own, and return their names."""
    files = options.files(".aider.model.settings.yml", options.get("model-settings-file"))
    entries = {str(entry.get("name")): entry for file in files for entry in read_list(file)}
    pointed = set()
    for name, entry in entries.items():
        parameters = table(entry, "extra_params")
        for key in filter(parameters.get, ("api_base", "base_url")):
            model = main_model if name == "aider/extra_params" else name
            parameters[key] = route_api_base(launch, model, parameters[key], f"{key} of {name}")
            pointed.add(name)
    if pointed:
        launch.take("--model-settings-file")
        copy = launch.private_file(".yml", yaml.safe_dump(list(entries.values())))
        launch.add_last([f"--model-settings-file={copy}"])
    return pointed
