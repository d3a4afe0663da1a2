from datetime import UTC, datetime, timedelta
from typing import get_args

import click

from cli.options import by_option, command_line, json_option, open_ledger
from cli.tables import Form, say_table, table_options
from cli.terminal import paragraph, say, say_json, table
from cli.time_options import read_age
from cli.views.formats import moment
from ledger.admin.access import create_token, revoke_token
from ledger.context import LedgerContext
from ledger.queries.access import TokenRow, list_tokens
from projections.access import Role


@click.group("token")
def command() -> None:
    """Let people and programs into the console."""


@command.command("create")
@click.argument("name")
@click.option("--role", type=click.Choice(get_args(Role)), required=True, help="What it may do.")
@click.option(
    "--expires", metavar="DURATION", callback=read_age, help="Such as 12h or 90d. Default: never."
)
@by_option
@json_option
def create(name: str, role: Role, expires: timedelta | None, by: str, as_json: bool) -> None:
    """Make a token, and print it once.

    Whatever is done with it is recorded under NAME. The ledger keeps only its hash.
    """
    made = create_token(LedgerContext(open_ledger("write")), name, role, by=by, lifetime=expires)
    if as_json:
        say_json(made)
        return
    until = f"until {moment(made['expires_at'])}" if made["expires_at"] else "until it is revoked"
    paragraph(f"This token signs {name} in as {role}, {until}. It is shown only now:")
    say(made["token"])


@command.command("list")
@table_options
def list_them(form: Form) -> None:
    """List the tokens, with those that have ended."""
    tokens = list_tokens(open_ledger("read"), datetime.now(UTC))

    def say_text() -> None:
        if tokens:
            table([["NAME", "ROLE", "STATUS", "CREATED", "BY", "ENDS"], *map(_cells, tokens)])
        else:
            say("There is no token. For example:")
            say(f"  {command_line('token create finance --role viewer --expires 90d')}")

    say_table(form, list(TokenRow.__annotations__), tokens, say_text)


def _cells(token: TokenRow) -> list[str]:
    end = min(filter(None, (token["revoked_at"], token["expires_at"])), default=None)
    created = moment(token["created_at"]), token["created_by"]
    return [token["name"], token["role"], token["status"], *created, moment(end) if end else "-"]


@command.command("revoke")
@click.argument("name")
@by_option
@json_option
def revoke(name: str, by: str, as_json: bool) -> None:
    """End a token at once, and sign out whoever used it."""
    changed = revoke_token(LedgerContext(open_ledger("write")), name, by=by)
    if as_json:
        say_json({"name": name, "changed": changed})
    elif changed:
        paragraph(f"Revoked the token of {name}.")
    else:
        paragraph(f"The token of {name} was already revoked. Nothing changed.")
