from collections.abc import Collection
from importlib.util import find_spec

import click

from cli.options import json_option, open_ledger
from cli.terminal import EXIT_FINDING, paragraph, say, say_json, table
from cli.time_options import format_time
from cli.views.formats import counted
from ledger.config import load_config
from ledger.errors import LedgerError
from ledger.log import outbox
from ledger.log.store import Store
from ledger.queries.webhooks import WebhookStatus, list_webhooks
from projections.values import suggest

_ADD_ONE = "add a [webhooks.NAME] table to haltledger.toml"
_ADVICE = {
    "not_served": "no messages are kept for it until haltledger serve starts with it",
    "behind": "messages have been due for over a minute; check that haltledger serve is running",
}


@click.group("webhooks")
def command() -> None:
    """Try the webhooks of haltledger.toml, and see what failed.

    It is haltledger serve that delivers them.
    """


@command.command("list")
@json_option
def list_all(as_json: bool) -> int:
    """Show what waits for each webhook. Exits 1 unless all are ok."""
    found = list_webhooks(open_ledger("read"), load_config().webhooks)
    if as_json:
        say_json(found)
    elif found:
        _say_webhooks(found)
    else:
        say(f"There are no webhooks; {_ADD_ONE}.")
    return EXIT_FINDING if any(each["state"] != "ok" for each in found) else 0


@command.command("test")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@json_option
def send_test(names: tuple[str, ...], as_json: bool) -> int:
    """Send a test message to these webhooks, or to all.

    It needs no ledger, tries once, and exits 1 if a message is not taken.
    """
    if not find_spec("aiohttp"):
        raise LedgerError(
            "webhooks need aiohttp; in haltledger's source folder: pip install '.[console]'"
        )
    from ledger.webhooks.alert import trial_alert
    from ledger.webhooks.attempt import send_now
    from ledger.webhooks.endpoint import read_endpoints

    config = load_config()
    if not config.webhooks:
        raise LedgerError(f"there are no webhooks; {_ADD_ONE}")
    chosen = {_known(name, config.webhooks): config.webhooks[name] for name in names}
    results = []
    for endpoint in read_endpoints(chosen or config.webhooks):
        failure = send_now(endpoint, trial_alert(config.console_url))
        cause = failure.cause if failure else None
        results.append({"name": endpoint.name, "delivered": not failure, "failure": cause})
        if not as_json:
            say(f"{endpoint.name}: {f'not delivered: {cause}' if cause else 'delivered'}")
    if as_json:
        say_json(results)
    return 0 if all(each["delivered"] for each in results) else EXIT_FINDING


@command.command("retry")
@click.argument("name")
@json_option
def retry(name: str, as_json: bool) -> None:
    """Send failed and given-up messages again, without waiting."""
    status = _served(store := open_ledger("write"), name)
    outbox.retry_failed(store, name)
    count = status["failing"] + status["given_up"]
    if as_json:
        say_json({"name": name, "retried": count})
    else:
        say(f"haltledger serve will now try {counted(count, 'message')} again.")


@command.command("remove")
@click.argument("name")
@json_option
def remove(name: str, as_json: bool) -> None:
    """Drop a webhook's undelivered messages, and keep no more.

    First take it out of haltledger.toml and restart haltledger serve, or it comes back.
    """
    status = _served(store := open_ledger("write"), name)
    outbox.unsubscribe(store, name)
    count = status["waiting"] + status["given_up"]
    if as_json:
        say_json({"name": name, "dropped": count})
    else:
        say(f"Removed webhook {name}, and {counted(count, 'undelivered message')}.")


def _known(name: str, names: Collection[str]) -> str:
    if name not in names:
        advice = suggest(name, names) if names else "haltledger serve has started with none"
        raise LedgerError(f"there is no webhook {name!r}; {advice}")
    return name


def _served(store: Store, name: str) -> WebhookStatus:
    found = {each["name"]: each for each in list_webhooks(store)}
    return found[_known(name, found)]


def _say_webhooks(found: list[WebhookStatus]) -> None:
    rows = [["NAME", "STATE", "WAITING", "FAILING", "GIVEN UP", "LAST DELIVERY"]]
    for each in found:
        counts = (f"{n:,}" for n in (each["waiting"], each["failing"], each["given_up"]))
        delivered = format_time(each["delivered_at"]) if each["delivered_at"] else "never"
        rows.append([each["name"], each["state"], *counts, delivered])
    table(rows, right=(2, 3, 4))
    for each in found:
        if problem := _ADVICE.get(each["state"], each["failure"]):
            paragraph(problem, f"{each['name']}: ")
