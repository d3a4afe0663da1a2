"""The console's templates, which may use the parts of the self-contained pages."""

from functools import cache

from jinja2 import ChoiceLoader, Environment, PackageLoader, PrefixLoader

from cli.pages.render import new_environment
from cli.time_options import chosen_zone
from ledger.queries.selection import STATUSES
from projections.reasons import ENDINGS


def render_console(template: str, **values: object) -> str:
    return _pages().get_template(f"console/{template}").render(values, zone=chosen_zone())


@cache
def _pages() -> Environment:
    own = PrefixLoader({"console": PackageLoader("cli.console")})
    pages = new_environment(ChoiceLoader([own, PackageLoader("cli.pages")]))
    pages.globals |= {"all_statuses": STATUSES, "all_reasons": tuple(ENDINGS)}
    return pages
