"""Find the header of a CSV export, and what each of its columns holds."""

import re
from collections.abc import Sequence
from typing import NamedTuple

# Names are compared as their letters and digits, in lower case. The first that is there is used.
_DATE = "date day usagedate starttimeiso starttime startingat startdate timestamp createdat time"
_END = "endtimeiso endtime endingat"
_MODEL = "model modelname modelid modelversion snapshotid lineitem"
_COST = "cost totalcost costtotal amount amountvalue totalamount spend totalspend billedcost price"
_TOTAL = "totaltokens tokens tokenstotal tokencount tokensused"
_INPUT = (
    "inputtokens prompttokens tokensin tokensinput tokensprompt input ncontexttokenstotal "
    "uncachedinputtokens usageinputtokensnocache"
)
_OUTPUT = (
    "outputtokens completiontokens tokensout tokensoutput tokenscompletion output "
    "ngeneratedtokenstotal usageoutputtokens"
)
# Anthropic's names, for tokens that its input leaves out. OpenAI's cached tokens are in its input.
_CACHE = re.compile(r"(usageinputtokens)?cache(read|write|creation)(input)?(tokens)?(5m|1h)?")
_OTHER_CURRENCY = re.compile(r"[€£¥₹]|(?<![a-z])(eur|gbp|jpy|inr|cad|aud|chf|cny)(?![a-z])", re.I)


class Columns(NamedTuple):
    """The place of each column that is read."""

    date: int
    end: int | None
    model: int | None
    cost: int | None
    currency: int | None
    cost_type: int | None  # names what a row without a model was billed for
    tokens: tuple[int, ...]  # to be added up
    is_in_cents: bool


def find_columns(header: Sequence[str]) -> Columns | None:
    """None if this row is no header."""
    bare = (_OTHER_CURRENCY.sub("", cell).lower() for cell in header)
    names = [re.sub(r"[^a-z0-9]|(in.?)?(usd|utc|dollars|cents)|us\$", "", cell) for cell in bare]

    def place(known: str) -> int | None:
        return next((names.index(name) for name in known.split() if name in names), None)

    date, cost, total = place(_DATE), place(_COST), place(_TOTAL)
    tokens = [each for each in (place(_INPUT), place(_OUTPUT)) if each is not None]
    if total is not None:
        tokens = [total]
    elif len(tokens) == 1 and cost is not None:
        tokens = []  # one direction cannot be compared with both
    elif tokens:
        tokens += (number for number, name in enumerate(names) if _CACHE.fullmatch(name))
    if date is None or (cost is None and not tokens):
        return None
    model = place(_MODEL)
    for used in (date, model, cost, *tokens):
        if used is not None and names.count(names[used]) > 1:
            raise ValueError(f"two columns are named like {header[used]!r:.40}; remove one")
    if cost is not None and _OTHER_CURRENCY.search(header[cost]):
        raise ValueError(f"the column {header[cost]!r:.40} is not in US dollars; convert it")
    currency, cost_type = place("currency amountcurrency"), place("costtype")
    is_in_cents = cost is not None and "cents" in header[cost].lower()
    return Columns(date, place(_END), model, cost, currency, cost_type, tuple(tokens), is_in_cents)
