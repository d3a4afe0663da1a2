"""Read other programs' settings. A file that is not there is empty."""

import io
import json
import logging
import os
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dotenv
import json5
import yaml

from ledger.errors import LedgerError

# A line that it cannot read is for the program to complain of.
logging.getLogger("dotenv.main").addHandler(logging.NullHandler())

Settings = dict[str, Any]
MAX_BYTES = 64 * 2**20  # Claude Code keeps its history in one of these files


def _load_json(text: str) -> Any:
    """Several agents allow comments and a comma at the end, whose parser is a slow one."""
    try:
        return json.loads(text)
    except ValueError:
        return json5.loads(text)


_PARSERS: dict[str, Callable[[str], Any]] = {
    "JSON": _load_json,
    "TOML": tomllib.loads,
    "YAML": yaml.safe_load,
}


def read_text(path: Path) -> str:
    # A pipe can be read only once, and that is the program's turn. A folder may be a virtualenv.
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return ""
    if path.stat().st_size > MAX_BYTES:
        raise LedgerError(f"{path} is over 64 MiB; check that it is the right file")
    return path.read_text(encoding="utf-8-sig", errors="replace")


def parse(text: str, syntax: str, source: object) -> Settings:
    settings: Settings = _parse_as(dict, text, syntax, source)
    return settings


def _parse_as(kind: type, text: str, syntax: str, source: object) -> Any:
    """Without its settings we could send a key to the wrong host, so a damaged file is an error."""
    try:
        settings = (_PARSERS[syntax](text) if text.strip() else None) or kind()
    except (ValueError, RecursionError, yaml.YAMLError):  # whose text could quote a key
        settings = None
    if not isinstance(settings, kind):
        raise LedgerError(
            f"cannot tell where the program sends its requests: {source} does not hold settings "
            f"in {syntax}; mend it"
        )
    return settings


def read_list(path: Path) -> list[Settings]:
    entries = _parse_as(list, read_text(path), "YAML", path)
    return [entry for entry in entries if isinstance(entry, dict)]


def read_settings(path: Path, syntax: str) -> Settings:
    return parse(read_text(path), syntax, path)


def read_dotenv(path: Path) -> dict[str, str]:
    values = dotenv.dotenv_values(stream=io.StringIO(read_text(path)))
    return {name: value for name, value in values.items() if value is not None}


def merged(*layers: Settings) -> Settings:
    """Each layer overrides those before it, table by table."""
    result: Settings = {}
    for layer in layers:
        for key, value in layer.items():
            are_tables = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = merged(result[key], value) if are_tables else value
    return result


def nested(dotted_key: str, value: object) -> Settings:
    """`a.b` and 1 give {"a": {"b": 1}}."""
    key, dot, rest = dotted_key.partition(".")
    return {key: nested(rest, value) if dot else value}


def table(settings: Settings, *keys: str) -> Settings:
    for key in keys:
        found = settings.get(key)
        settings = found if isinstance(found, dict) else {}
    return settings


def is_true(value: object) -> bool:
    return str(value).strip().lower() in ("1", "true", "yes", "on")


def up_to_repository(start: Path) -> list[Path]:
    """The folders from the root of the Git repository down to `start`; without one, all of them."""
    folders = [start, *start.parents]
    roots = (at for at, folder in enumerate(folders) if os.path.exists(folder / ".git"))
    return folders[next(roots, len(folders)) :: -1]
