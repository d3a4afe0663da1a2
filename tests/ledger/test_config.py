import re
import traceback
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import pytest

from ledger import Halted, Ledger, LedgerError, Limits, Price, Usage
from ledger.config import MAX_BYTES, load_config
from tests.support.ledger_reader import events_of, findings, rows

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
EXAMPLE = re.findall(r"```toml\n(.*?)```", PAGE.read_text(), re.DOTALL)[0]


def write(text):
    Path("haltledger.toml").write_bytes(text if isinstance(text, bytes) else text.encode())


def start(book, *arguments, **options):
    with book.run(*arguments, **options) as run:
        return events_of("runs.db", run.id)[0]


def spend(run, output_tokens):
    with run.model_call("house-2.1", "hi", input_tokens=100_000) as call:
        call.record("ok", Usage(input=100_000, output=output_tokens))


def test_code_overrides_the_route_and_the_route_the_defaults():
    write(EXAMPLE + "[routes.research.tools.poll_job]\nmax_calls = 9\nloop_threshold = 40")
    own = Limits(max_steps=50, max_cost=None, tools={"poll_job": {"max_calls": 2}})
    with Ledger() as book:
        plain, routed = start(book, "chat"), start(book, "research")
        coded = start(book, "digest", own, route="research")
        with pytest.raises(LedgerError, match="did you mean 'research'"):
            book.run("digest", route="reserch")

    runs = plain, routed, coded
    assert [run.limits.max_steps for run in runs] == [20, 80, 50]
    assert [run.limits.max_cost for run in runs] == [Decimal("0.4"), 3, None]
    assert coded.limits.max_active_time == timedelta(minutes=10)
    assert coded.limits.max_output_tokens_per_call == 1024
    assert [tuple(vars(run.limits.tools["poll_job"]).values())[:3] for run in runs] == [
        (None, 30, ("checked_at",)),
        (9, 40, ("checked_at",)),
        (2, 40, ("checked_at",)),
    ]
    assert (plain.route, plain.route_why, coded.route) == (None, None, "research")
    assert coded.route_why == routed.route_why and routed.route_why.startswith("Reads up to 40")
    assert findings("runs.db") == []


@pytest.mark.parametrize(
    ("options", "micros", "message"),
    [
        ({}, 250_100, "That is too much"),
        (
            {"prices": {"house-2.1": Price(input=3, output=1)}, "messages": {"limit_cost": "No."}},
            300_010,
            "No.",
        ),
    ],
)
def test_prices_and_messages_come_from_the_file_unless_code_gives_them(options, micros, message):
    write(EXAMPLE)
    with Ledger(**options) as book, pytest.raises(Halted) as halt, book.run("chat") as run:
        spend(run, 10)
        spend(run, 10)

    assert halt.value.message.startswith(message)
    assert rows("runs.db", "SELECT cost_micros FROM runs") == [(micros,)]


def test_the_database_is_the_argument_then_the_variable_then_the_file(monkeypatch, tmp_path):
    def made(db=None):
        before = set(tmp_path.rglob("*.db"))
        Ledger(db).close()
        (new,) = set(tmp_path.rglob("*.db")) - before
        return str(new.relative_to(tmp_path))

    assert made() == "haltledger.db"
    write('db = "here.db"')
    assert made() == "here.db"
    Path("etc").mkdir()
    Path("etc/other.toml").write_text('db = "env=prod.db"')
    monkeypatch.setenv("HALTLEDGER_CONFIG", "etc/other.toml")
    assert made() == "etc/env=prod.db"
    monkeypatch.setenv("HALTLEDGER_DB", "variable.db")
    assert (made(), made("argument.db")) == ("variable.db", "argument.db")
    monkeypatch.setenv("HALTLEDGER_CONFIG", "~no-such-account/gone.toml")
    with pytest.raises(LedgerError, match=r"gone\.toml: No such file"):
        Ledger()


@pytest.mark.parametrize("dollars", ["0.29", "1.15", "4e-6", "1_000.5", "0.2999999999999999999"])
def test_a_float_means_the_digits_that_were_written(dollars):
    write(f"[limits]\nmax_cost = {dollars}\nmax_total_tokens = 1e6")

    limits = load_config().limits
    assert (limits.max_cost, limits.max_total_tokens) == (Decimal(dollars), 1_000_000)


def test_a_file_saved_on_windows_reads_the_same():
    write(EXAMPLE)
    expected = load_config()

    write(EXAMPLE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_config() == expected


MISTAKES = [
    ("[limit]", "at the top: unknown field 'limit'; did you mean 'limits'?"),
    ("[limits]\nmax-cost = 1", "limits: unknown field 'max-cost'; did you mean 'max_cost'?"),
    ("[routes.a.tools.t]\nmax_call = 1", "routes.a.tools.t: unknown field 'max_call'; did you"),
    ("[routes.a]\nmax_steps = 1", "routes.a.why: it is missing"),
    ("[routes.a]\nwhy = ' '", "routes.a.why: it is empty"),
    ("[[routes]]", "routes: give a table"),
    ("[prices.m]\ninput = 1\nouput = 1", "prices.m: unknown field 'ouput'; did you mean 'output'?"),
    ("[prices.gpt-4.1]\ninput = 1", 'needs quotes: [prices."gpt-4.1"]'),
    ("[messages]\nlimit_costs = 'x'", "messages: 'limit_costs' is no reason; did you mean 'limit_"),
    ("max_cost = 1", "max_cost belongs under [limits]"),
    ("[limits]\ndb = 'x'", "db belongs at the top"),
    ("[limits]\nmax_cost = '1,50'", "limits.max_cost: '1,50' is not an amount"),
    ("[limits]\nmax_cost = 1e-400", "is under a millionth of a dollar"),
    ("[limits]\nmax_cost = nan", "is out of range"),
    ("[limits]\nmax_cost = 1e99999999999999999999", "exponent is out of range"),
    ("[limits]\nmax_steps = 0\ngrant_ttl = '1w'", "be off); and limits.grant_ttl: '1w' is not a"),
    ("[limits.tools.t]\nignore_keys = 'pid'", "limits.tools.t.ignore_keys: give a list"),
    ("db = '${DATABASE_URL}'", "db: variables are not expanded"),
    ('db = "data\\new.db"', "db: it holds a control character"),
    ("[limits]\nmax_active_time = 5m", "line 2"),
    ("db = 'x'".encode("utf-16"), "save it as UTF-8"),
    ("#" * (MAX_BYTES + 1), "is over 1 MiB"),
    ("a = " + "[" * 100_000, "nests too deeply"),
    ("a." * 400_000 + "a = 1", "nests too deeply"),
    ("[" + '"\\"" . ' * 100_000 + "a]", "nests too deeply"),
    (f"[limits]\nmax_cost = '{'x' * 100_000}'", "is not an amount"),
    ("".join(f"[routes.r{n}]\n" for n in range(1_000)), "and 995 more"),
]


@pytest.mark.parametrize(("text", "expected"), MISTAKES, ids=[said for _, said in MISTAKES])
def test_a_mistake_is_one_short_line_and_makes_no_ledger(text, expected):
    write(text)

    with pytest.raises(LedgerError) as refusal:
        Ledger()
    said = str(refusal.value)
    assert expected in said and "haltledger.toml" in said
    assert "\n" not in said and len(said) < 600
    assert [path.name for path in Path().iterdir()] == ["haltledger.toml"]


@pytest.mark.parametrize(
    "text",
    [
        "db = '{url}'\nlimit = 1",
        "database = '{url}'",
        "db = ['{url}']",
        "db = {url}",
        "[limits]\ndb = '{url}'",
        "db = 'x{url}'",
        "db = 'host=127.0.0.1 password={password}'",
    ],
)
def test_no_error_holds_a_password(text):
    password = "hunter2"
    write(text.format(url=f"postgresql://ann:{password}@127.0.0.1:1/x", password=password))

    with pytest.raises(LedgerError) as refusal:
        Ledger()
    assert password not in "".join(traceback.format_exception(refusal.value))
