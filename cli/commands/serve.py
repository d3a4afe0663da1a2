from importlib.util import find_spec
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import get_args

import click
from click.core import ParameterSource

from cli.options import given_db
from cli.time_options import chosen_zone
from ledger.errors import LedgerError
from projections.access import Role


def _networks(
    context: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> list[IPv4Network | IPv6Network]:
    try:
        networks = [ip_network(each) for each in given]
    except ValueError as error:
        raise click.BadParameter(f"{error}; give one such as 10.0.0.7 or 10.0.0.0/28") from None
    if any(network.prefixlen == 0 for network in networks):
        raise click.BadParameter("that lets anybody be any user; give the proxy's own address")
    return networks


def _roles(
    context: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> dict[str, str]:
    roles: dict[str, str] = {}
    for each in given:
        user, _, role = each.rpartition("=")
        if not user or role not in get_args(Role):
            raise click.BadParameter(
                f"{each!r} is not USER=ROLE; the roles are {', '.join(get_args(Role))}"
            )
        if roles.setdefault(user, role) != role:
            raise click.BadParameter(f"{user!r} is given two roles; give one")
    return roles


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8765,
    show_default=True,
    help="0 takes any free one.",
)
@click.option(
    "--allow-host",
    "hosts",
    metavar="NAME",
    multiple=True,
    help="Also answer to this host name, such as your proxy's.",
)
@click.option(
    "--trusted-proxy",
    "networks",
    metavar="ADDRESS",
    multiple=True,
    callback=_networks,
    help="Believe the sign-on proxy at this address or network about who the user is.",
)
@click.option(
    "--user-header",
    metavar="NAME",
    default="X-Forwarded-User",
    show_default=True,
    help="Where that proxy names the user.",
)
@click.option(
    "--user-role",
    "roles",
    metavar="USER=ROLE",
    multiple=True,
    callback=_roles,
    help="The role of one of that proxy's users, or with * of all the others.",
)
@click.option(
    "--read-only", is_flag=True, help="Write nothing to the ledger. Everybody is then a viewer."
)
@click.option("--open", "opens_browser", is_flag=True, help="Open the link in your browser.")
def command(
    host: str,
    port: int,
    hosts: tuple[str, ...],
    networks: list[IPv4Network | IPv6Network],
    user_header: str,
    roles: dict[str, str],
    read_only: bool,
    opens_browser: bool,
) -> None:
    """Serve the console, for people who use a browser.

    It prints a link that signs you in once, as an operator. Give other people a token, or put a
    sign-on proxy in front. It also delivers the webhooks of haltledger.toml.
    """
    source = click.get_current_context().get_parameter_source("user_header")
    if bool(networks) != bool(roles) or (source != ParameterSource.DEFAULT and not networks):
        raise click.UsageError("a sign-on proxy needs both --trusted-proxy and --user-role")
    if not host.strip():  # most often an unset shell variable, which would mean every address
        raise click.UsageError("--host is empty; give an address, such as 127.0.0.1")
    if not find_spec("aiohttp"):
        raise LedgerError(
            "the console needs aiohttp; in haltledger's source folder: pip install '.[console]'"
        )
    from cli.console.access import Access
    from cli.console.origins import host_name
    from cli.console.serve import ledger_opener, serve
    from cli.console.sign_on import SignOnProxy

    if wrong := [each for each in hosts if not host_name(each)]:
        raise click.UsageError(
            f"--allow-host {wrong[0]!r} is no host name; give one such as ledger.example.com"
        )
    open_context, read_only = ledger_opener(given_db(), read_only)
    proxy = SignOnProxy(networks, user_header, roles) if networks else None
    access = Access({*map(host_name, (host, *hosts))} - {""}, proxy, is_read_only=read_only)
    serve(open_context, access, host, port, chosen_zone(), opens_browser)
