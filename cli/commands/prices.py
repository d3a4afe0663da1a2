import click

from cli.options import json_option
from cli.price_options import provider_option
from cli.terminal import paragraph, say, say_json, table
from ledger.catalogue.updates import fetch_update
from ledger.context import wall_clock
from ledger.queries.prices import ModelRates, Prices, prices

_HEADER = ("TIER", "INPUT TOKENS", "INPUT", "OUTPUT", "CACHED", "CACHE WRITE", "1H WRITE")


@click.command("prices")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@provider_option("Look at this provider's prices. With no NAME, list them all.")
@click.option("--update", is_flag=True, help="First fetch the newest prices, and keep them.")
@click.option("--url", metavar="URL", help="Where --update fetches. Default: genai-prices' feed.")
@json_option
def command(
    names: tuple[str, ...], provider: str | None, update: bool, url: str | None, as_json: bool
) -> int:
    """Show a model's rates and their source, or update them.

    With no NAME it shows your own prices. It needs no ledger, and only --update uses the network.
    Exits 1 if a NAME has no price.
    """
    if url is not None and not update:
        raise click.UsageError("--url says where --update fetches; add --update")
    if update:
        fetch_update(url, wall_clock())
    found = prices(names, provider, wall_clock())
    if as_json:
        say_json(found)
    else:
        _say_sources(found)
        for model in found["models"]:
            say()
            _say_model(model, found)
    return int(bool(names) and not all(model["rates"] for model in found["models"]))


def _say_sources(found: Prices) -> None:
    say("Rates are in dollars per million tokens.")
    say(f"Catalogue: genai-prices {found['bundled_version']}")
    if (update := found["update"]) is None:
        say("Update:    none; fetch one with: haltledger prices --update")
        return
    say(f"Update:    {update['fetched_at']:%Y-%m-%d %H:%M} UTC, from {update['origin']}")
    say(f"           kept in {update['file']}")
    if update["superseded"]:
        say("           the catalogue is newer, so this only adds models that it lacks")


def _say_model(model: ModelRates, found: Prices) -> None:
    if not model["rates"]:
        why = "is not billed by tokens" if model["entry"] else "has no price"
        say(f"{model['name']} {why}", "yellow")
        if model["near"]:
            paragraph("; ".join(model["near"]), "  Near names: ")
        paragraph("Give it one under [prices] in haltledger.toml, or try --update.", "  ")
        return
    entry = f"{model['provider']}'s entry {model['entry']}"
    if model["source"] == "own":
        source = f"your own price, in {found['file']}"
    elif model["source"] == "update" and found["update"]:
        source = f"{entry}, from the update of {found['update']['fetched_at']:%Y-%m-%d}"
    else:
        source = f"{entry}, bundled with genai-prices {found['bundled_version']}"
    say(f"{model['name']}: {source}", bold=True)
    rows = [
        [
            row["tier"] or "standard",
            f"over {row['above_tokens']:,}" if row["above_tokens"] else "any",
            *(f"${row[kind]}" for kind in ("input", "output", "cached_input", "cache_write")),
            "-" if row["cache_write_1h"] is None else f"${row['cache_write_1h']}",
        ]
        for row in model["rates"]
    ]
    table([_HEADER, *rows], right=range(2, len(_HEADER)), indent="  ")
