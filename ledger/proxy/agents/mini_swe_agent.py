"""mini-swe-agent's .env file leaves a set variable alone. Its YAML can hold an `api_base`."""

import os
import sys
from pathlib import Path

import yaml

from ledger.proxy.agents.litellm_variables import check_model, pointed_variables, route_api_base
from ledger.proxy.launch import Launch
from ledger.proxy.settings_files import Settings, merged, nested, read_dotenv, read_settings, table

# It tries again for minutes after a 400, and gives up at once after a 404.
_HALT_STATUS = 404
_CONFIG = ("-c", "--config")
_DEFAULT_CONFIG = "MSWEA_MINI_CONFIG_PATH"


def point(launch: Launch) -> None:
    variables = read_dotenv(global_dotenv(launch)) | launch.given
    urls = pointed_variables(launch, variables, halt_status=_HALT_STATUS)
    for name, url in urls.items():
        launch.set(name, url)
    launch.note_loaded(variables)
    specs = launch.values(*_CONFIG) or list(filter(None, [variables.get(_DEFAULT_CONFIG)]))
    configs = [_read(spec, Path(variables.get("MSWEA_CONFIG_DIR", "."))) for spec in specs]
    own = table(merged(*configs), "model")
    model = launch.value("-m", "--model") or own.get("model_name")
    model = str(model or variables.get("MSWEA_MODEL_NAME", ""))
    has_own_base = False
    for at, config in enumerate(configs):
        parameters = table(config, "model", "model_kwargs")
        for key in filter(parameters.get, ("api_base", "base_url")):
            source, has_own_base = f"mini-swe-agent's model.model_kwargs.{key}", True
            parameters[key] = route_api_base(
                launch, model, parameters[key], source, halt_status=_HALT_STATUS
            )
            specs[at] = launch.private_file(".yaml", yaml.safe_dump(config))
    if not has_own_base:
        check_model(launch, model, urls)
    elif launch.take(*_CONFIG):
        launch.add_last([word for spec in specs for word in ("--config", spec)])
    else:
        launch.set(_DEFAULT_CONFIG, specs[0])
    kind = str(launch.value("--model-class") or own.get("model_class") or "litellm")
    if any(name in kind for name in ("openrouter", "portkey", "requesty")):
        launch.bypass(f"mini-swe-agent's model class {kind!r}", "use the class litellm")


def global_dotenv(launch: Launch) -> Path:
    usual = "Library/Application Support" if sys.platform == "darwin" else ".config"
    configs = Path(launch.given.get("XDG_CONFIG_HOME") or launch.home / usual)
    return Path(launch.given.get("MSWEA_GLOBAL_CONFIG_DIR") or configs / "mini-swe-agent") / ".env"


def _read(spec: str, folder: Path) -> Settings:
    """KEY=VALUE, or a file. One of its built-in files is not found, and names no address."""
    key, equals, text = spec.partition("=")
    if equals:
        return nested(key, text.strip('"'))
    name = f"{os.path.splitext(spec)[0]}.yaml"
    return read_settings(Path(name) if os.path.exists(name) else folder / name, "YAML")
