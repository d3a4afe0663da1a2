"""A [webhooks.NAME] table of haltledger.toml.

Every process reads the file, but only `serve` and `webhooks test` read the variables that it names.
No mistake is quoted back, because it may be a secret in the wrong place.
"""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from projections.alerts import ALERT_TYPES, AlertType
from projections.values import Setting


def web_address(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole or " " in url or not url.isprintable():
        raise ValueError("give a whole address, which begins with https:// or http://")
    return url


def _link_start(url: str) -> str:
    if not re.fullmatch(r"[\w:/.~%\[\]-]{1,200}", web_address(url)):
        raise ValueError("give only the console's address, with no password, ? or #")
    return url.rstrip("/")


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("give the name of an environment variable, in capitals, and not its value")
    return name


def _webhook_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise ValueError("name a webhook with up to 64 letters, digits, - and _")
    return name


ConsoleUrl = Annotated[str, AfterValidator(_link_start)]
WebhookName = Annotated[str, AfterValidator(_webhook_name)]
_Variable = Annotated[str, AfterValidator(_variable_name)]


class Webhook(Setting):
    url: Annotated[str, AfterValidator(web_address)] | None = Field(None, repr=False)
    url_env: _Variable | None = None
    secret_env: _Variable | None = None
    format: Literal["json", "slack"] = "json"
    events: tuple[AlertType, ...] = ALERT_TYPES
    group_seconds: int = Field(300, ge=0, le=86_400, strict=True)

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (self.url is None) == (self.url_env is None):
            raise ValueError("give either url, or url_env to name a variable that holds it")
        if self.format == "json" and self.secret_env is None:
            raise ValueError("give secret_env, to name the variable that holds its signing secret")
        if not self.events:
            raise ValueError("events is empty; leave it out to get them all")
        return self
