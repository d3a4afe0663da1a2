"""The oldest release of each SDK that the tests are run on. An older one is refused."""

import re
from functools import cache
from importlib import metadata

from ledger.errors import LedgerError

OLDEST = {
    "anthropic": "0.73.0",
    "boto3": "1.40.0",
    "google-genai": "1.50.0",
    "litellm": "1.105.3",
    "ollama": "0.6.0",
    "openai": "2.8.0",
}


def check_version(distribution: str) -> None:
    """Refuse an SDK that is too old, whose requests might go around the gate."""
    oldest, installed = OLDEST.get(distribution), _installed(distribution)
    if oldest and installed and _numbers(installed) < _numbers(oldest):
        raise LedgerError(
            f"{distribution} {installed} is too old to guard; "
            f"upgrade it with: pip install '{distribution}>={oldest}'"
        )


@cache
def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:  # a frozen program carries no metadata
        return None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
