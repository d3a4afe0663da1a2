"""Every value reaches a page through `_as_text`, so recorded text stays text."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from importlib.resources import files

from jinja2 import (
    BaseLoader,
    Environment,
    PackageLoader,
    StrictUndefined,
)
from markupsafe import Markup

from cli.pages import charts, money, phrases, reasons
from cli.terminal import safe
from cli.time_options import chosen_zone
from cli.views import formats
from cli.views.actor import actor_words, beside
from cli.views.amendments import amendment_words, change_words
from cli.views.breaker import breaker_terms
from cli.views.budgets import budget_terms, override_terms
from cli.views.corrections import correction_words, price_terms
from cli.views.custody import signed
from cli.views.decisions import ending_words
from cli.views.limit_pairs import limit_pairs
from cli.views.run import placement, spending
from ledger.queries.rows import ms_between
from ledger.queries.run.calls import stands_out_as_overrun

_FILTERS = (
    actor_words, amendment_words, beside, breaker_terms, budget_terms, change_words,
    correction_words, ending_words, limit_pairs, ms_between, override_terms, placement, price_terms,
    signed, spending, stands_out_as_overrun, zip,
    charts.spend_chart, charts.usage_chart,
    formats.amount, formats.counted, formats.dollars, formats.dollars_cell, formats.moment,
    formats.outcome, formats.run_name, formats.span, formats.spend, formats.tally, formats.tokens,
    money.cents, money.cents_down, money.cents_or_dash, money.signed_cents, money.total_cents,
    phrases.excerpt, phrases.extent, phrases.first_upper, phrases.minute, phrases.number,
    phrases.period_name, phrases.sentence,
    reasons.effect_words, reasons.reason_words,
)  # fmt: skip


def render(template: str, **values: object) -> str:
    return _pages().get_template(template).render(values, zone=chosen_zone())


@cache
def _pages() -> Environment:
    return new_environment(PackageLoader("cli.pages"))


def new_environment(loader: BaseLoader) -> Environment:
    """Jinja as every page needs it: with escaping, our filters and the style sheet."""
    pages = Environment(
        loader=loader,
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {each.__name__: each for each in _FILTERS}
    style = files("cli.pages").joinpath("page.css").read_text(encoding="utf-8")
    style_hash = b64encode(sha256(style.encode()).digest()).decode()
    pages.globals |= {
        "style": Markup(style),
        "style_hash": style_hash,
        "release": version("haltledger"),
    }
    return pages


def _as_text(value: object) -> str:
    """Escaping deals with markup. This spells out controls and bidi marks, which it lets by."""
    return value if isinstance(value, Markup) else safe("" if value is None else str(value))
