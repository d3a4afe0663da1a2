"""The webhooks that `serve` delivers beside its pages."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, closing

from cli.terminal import complain
from ledger.config import load_config
from ledger.context import LedgerContext
from ledger.webhooks.delivery import delivering, subscribe
from ledger.webhooks.endpoint import read_endpoints

# Takes the address that the console listens on, and delivers while its block is open.
Deliver = Callable[[str], AbstractAsyncContextManager[None]]


def prepare_webhooks(open_context: Callable[[], LedgerContext], is_read_only: bool) -> Deliver:
    """Check the settings and subscribe, so that nothing is missed once the console answers."""
    config = load_config()
    if is_read_only and config.webhooks:
        complain("warning: this ledger is only read, so no webhook is delivered from here")
    if endpoints := [] if is_read_only else read_endpoints(config.webhooks):
        with closing(open_context()) as context:
            subscribe(context.store, endpoints)
    return lambda address: delivering(open_context, endpoints, config.console_url or address)
