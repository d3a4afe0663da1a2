"""Stands in for the coding agent whose name it has, and makes one call.

Each function finds its address as the real program was seen to, in the same order.
"""

import json
import os
import subprocess
import sys
import tomllib
import urllib.error
import urllib.request
from itertools import pairwise
from pathlib import Path

HOME, ARGUMENTS, VARIABLES = Path.home(), sys.argv[1:], dict(os.environ)


def values(flag):
    words = [part for word in ARGUMENTS for part in split(word)]
    return [value for name, value in pairwise(words) if name == flag]


def split(word):
    return word.split("=", 1) if word.startswith("--") else [word]


def text(path):
    return Path(path).read_text(encoding="utf-8-sig") if os.path.isfile(path) else ""


def dotenv(path):
    return dict(line.split("=", 1) for line in text(path).splitlines())


def yaml_of(source):
    import yaml

    return yaml.safe_load(source) or {}


def litellm(variables):
    return f"{variables.get('OPENAI_BASE_URL') or variables['OPENAI_API_BASE']}/chat/completions"


def claude():
    files = HOME / ".claude/settings.json", ".claude/settings.json", *values("--settings")[-1:]
    for file in files:
        VARIABLES.update(json.loads(text(file) or "{}").get("env", {}))
    print(VARIABLES.get("GREETING", ""), end="")
    return f"{VARIABLES['ANTHROPIC_BASE_URL']}/v1/messages"


def codex():
    files = ["config.toml", *(f"{name}.config.toml" for name in values("--profile"))]
    layers = [*(text(HOME / ".codex" / file) for file in files), *values("-c")]
    layers = [tomllib.loads(layer) for layer in reversed(layers)]
    name = next((layer["model_provider"] for layer in layers if "model_provider" in layer), None)
    if name:
        found = (layer.get("model_providers", {}).get(name, {}).get("base_url") for layer in layers)
    else:
        found = (layer.get("openai_base_url") for layer in layers)
    return f"{next(filter(None, found))}/responses"


def gemini():
    settings = text(Path(VARIABLES.get("GEMINI_CLI_HOME", HOME), ".gemini/settings.json"))
    variables = dotenv(".gemini/.env") | VARIABLES
    if "selectedType" not in settings and "GOOGLE_GEMINI_BASE_URL" in variables:
        sys.exit("Invalid auth method selected.")
    return f"{variables['GOOGLE_GEMINI_BASE_URL']}/v1beta/models/m:generateContent"


def opencode():
    name = values("--model")[0].partition("/")[0]
    for source in VARIABLES.get("OPENCODE_CONFIG_CONTENT"), text("opencode.json"):
        if own := json.loads(source or "{}").get("provider", {}).get(name):
            return f"{own['options']['baseURL']}/messages"
    return f"{VARIABLES['ANTHROPIC_BASE_URL']}/messages"


def aider():
    config = yaml_of(text(".aider.conf.yml"))
    VARIABLES.update(dotenv(".env"))
    VARIABLES.update(
        pair.split("=", 1) for pair in values("--set-env") or config.get("set-env", ())
    )
    for base in filter(None, (config.get("openai-api-base"), *values("--openai-api-base"))):
        VARIABLES["OPENAI_API_BASE"] = base
    print(VARIABLES.get("GREETING", ""), end="")
    file = [".aider.model.settings.yml", *values("--model-settings-file")][-1]
    for model in yaml_of(text(file)):
        return f"{model['extra_params']['api_base']}/chat/completions"
    return litellm(VARIABLES)


def mini():
    for file in values("--config"):
        return f"{yaml_of(text(file))['model']['model_kwargs']['api_base']}/chat/completions"
    return litellm(dotenv(HOME / ".config/mini-swe-agent/.env") | VARIABLES)


def node():
    """A program on the Vercel AI SDK that loads .env."""
    VARIABLES.update(dotenv(".env") | VARIABLES)
    return f"{VARIABLES['ANTHROPIC_BASE_URL']}/messages"


def app():
    """A project's own code, which loads .env and takes its key from there."""
    VARIABLES.update(dotenv(".env") | dotenv(".env.local") | VARIABLES)
    VARIABLES["ANTHROPIC_API_KEY"] = VARIABLES["OPENAI_API_KEY"]
    return litellm(VARIABLES)


def npx():
    del ARGUMENTS[:2]  # -y and the package
    return codex()


if __name__ == "__main__":
    url = globals()[Path(sys.argv[0]).name]()
    os.environ.update(VARIABLES)  # where urllib looks for a proxy
    headers = {"content-type": "application/json", "x-api-key": VARIABLES["ANTHROPIC_API_KEY"]}
    headers |= {"chatgpt-account-id": "1"} if (HOME / ".codex/auth.json").exists() else {}
    body = json.dumps({"model": "house", "messages": [], "input": [], "contents": []}).encode()
    try:
        urllib.request.urlopen(urllib.request.Request(url, body, headers)).read()
    except urllib.error.HTTPError as error:
        sys.exit(f"{error.code} {error.read().decode()}")
    if command := VARIABLES.pop("THEN_RUN", None):
        subprocess.run(command, shell=True, env=VARIABLES, check=True)
