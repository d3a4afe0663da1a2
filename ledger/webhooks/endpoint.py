"""Where a webhook's messages go, and their signature under Standard Webhooks."""

import hmac
import os
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field

from ledger.errors import LedgerError
from ledger.webhook_settings import Webhook, web_address

_LEAST_SECRET_BYTES = 24
_MAKE_A_SECRET = 'make one with: echo "whsec_$(openssl rand -base64 32)"'


@dataclass(frozen=True)
class Endpoint:
    """A webhook with what its variables hold. Slack's address is itself a secret."""

    name: str
    settings: Webhook
    url: str = field(repr=False)
    keys: tuple[bytes, ...] = field(repr=False)  # several while a secret is being replaced

    def headers(self, message_id: str, sent_seconds: int, body: bytes) -> dict[str, str]:
        headers = {"webhook-id": message_id, "webhook-timestamp": str(sent_seconds)}
        signed = f"{message_id}.{sent_seconds}.".encode() + body
        if self.keys:
            digests = (b64encode(hmac.digest(key, signed, "sha256")) for key in self.keys)
            headers["webhook-signature"] = " ".join(f"v1,{each.decode()}" for each in digests)
        return headers | {"content-type": "application/json", "user-agent": "haltledger"}


def read_endpoints(webhooks: Mapping[str, Webhook]) -> list[Endpoint]:
    """Read the variables that the settings name. No error shows a value."""
    return [
        Endpoint(name, settings, _url(name, settings), _keys(name, settings.secret_env))
        for name, settings in webhooks.items()
    ]


def _url(name: str, settings: Webhook) -> str:
    if settings.url_env is None:
        return str(settings.url)
    url = _variable(name, settings.url_env, "set it to the address that the messages go to")
    try:
        return web_address(url)
    except ValueError as error:
        raise LedgerError(f"webhook {name} cannot use {settings.url_env}: {error}") from None


def _keys(name: str, variable: str | None) -> tuple[bytes, ...]:
    if variable is None:
        return ()
    keys = tuple(map(_key, _variable(name, variable, _MAKE_A_SECRET).split()))
    if min(map(len, keys)) < _LEAST_SECRET_BYTES:
        raise LedgerError(
            f"webhook {name} cannot use {variable}: a secret is whsec_ and then at least "
            f"{_LEAST_SECRET_BYTES} bytes in base64; {_MAKE_A_SECRET}"
        )
    return keys


def _key(secret: str) -> bytes:
    """Empty where the secret is not base64."""
    text = secret.removeprefix("whsec_")
    try:
        return b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        return b""


def _variable(name: str, variable: str, fix: str) -> str:
    if not (value := os.environ.get(variable, "").strip()):
        raise LedgerError(f"webhook {name} needs the variable {variable}, which is not set; {fix}")
    return value
