"""The flags that give a model's price, or say whose prices apply."""

import re
from collections.abc import Callable
from typing import Any

import click
from pydantic import ValidationError

from ledger.catalogue.lookup import checked_provider
from ledger.config import in_plain_words
from projections.money import Price

_EXAMPLE = "give MODEL=INPUT,OUTPUT in dollars per million tokens, such as house=2.50,10"


def _prices(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    return dict(map(_price, given))


def _price(text: str) -> tuple[str, Price]:
    # A name may hold an = within brackets, as in composer-2.5[fast=true].
    found = re.fullmatch(r"((?:\[[^\]]*\]|[^=\[])+)=(.+)", text)
    if found is None:
        raise click.UsageError(f"--price is {text!r}; {_EXAMPLE}")
    rates: dict[str, Any] = {}
    unnamed = ["input", "output"]
    for part in found[2].split(","):
        name, _, amount = part.rpartition("=")
        name = name.strip().replace("-", "_") or (unnamed.pop(0) if unnamed else "")
        if not name or name in rates:
            raise click.UsageError(
                f"--price is {text!r}; {_EXAMPLE}, and name any other rate once: ,cached_input=0.25"
            )
        rates[name] = amount
    try:
        return found[1].strip(), Price(**rates)
    except ValidationError as error:
        mistake = error.errors()[0]
    said = ": ".join([*map(str, mistake["loc"]), in_plain_words(mistake)])
    raise click.UsageError(f"--price is {text!r}, where {said}; {_EXAMPLE}")


def _provider(context: click.Context, option: click.Parameter, name: str | None) -> str | None:
    try:
        return checked_provider(name)
    except ValueError as error:
        raise click.UsageError(f"--provider: {error}") from None


price_option = click.option(
    "--price",
    metavar="MODEL=INPUT,OUTPUT",
    multiple=True,
    callback=_prices,
    help="Dollars per million tokens. Cache rates may follow, such as ,cached_input=0.25.",
)


def provider_option(text: str) -> Callable[..., Any]:
    return click.option("--provider", metavar="NAME", callback=_provider, help=text)
