from importlib.util import find_spec

import click

from cli.options import given_db
from cli.time_options import chosen_zone
from ledger.errors import LedgerError


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8765,
    show_default=True,
    help="0 takes any free one.",
)
def command(host: str, port: int) -> None:
    """Serve the console, for people who use a browser.

    It prints a link that signs you in once, as an operator. Give other people a token.
    """
    if not find_spec("aiohttp"):
        raise LedgerError(
            "the console needs aiohttp; in haltledger's source folder: pip install '.[console]'"
        )
    from cli.console.serve import serve

    serve(given_db(), host, port, chosen_zone())
