import json
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from pathlib import Path

import pytest
from openai import OpenAI

from ledger import Ledger, Price, Usage
from projections.reconciliation.events import RECONCILIATIONS_STREAM
from tests.cli.scenes import one_store, play, rewrite
from tests.support.provider import chat_reply

DAY = datetime(2025, 11, 2, tzinfo=UTC)
PRICED = ("gpt-4o", "gpt-4o-mini", "claude-sonnet-4-0", "text-embedding-3-small")
GPT, CLAUDE = "gpt-4o-2024-08-06", "claude-sonnet-4-20250514"


@pytest.fixture
def book(db, clock):
    clock.now = DAY + timedelta(hours=9, minutes=30)
    with Ledger(db, prices=dict.fromkeys(PRICED, Price(input=1, output=10)), clock=clock) as book:
        yield book


@pytest.fixture
def reconcile(cli, book):
    def run(*texts, flags=("--json",)):
        for number, text in enumerate(texts):
            Path(f"bill{number}").write_text(text if isinstance(text, str) else json.dumps(text))
        return cli("reconcile", *(f"bill{number}" for number in range(len(texts))), *flags)

    return run


def spend(book, model="gpt-4o", usage=Usage(input=100_000, output=10_000), **options):  # noqa: B008
    """Costs $0.20, or $0.30 with no usage."""

    def call(run):
        with run.model_call(model, "hi", input_tokens=100_000, max_output_tokens=20_000) as call:
            call.record("hi", usage)

    play(book, call, **options)


def openai_page(*results, start=DAY, hours=24, has_more=False):
    at = int(start.timestamp())
    bucket = {"start_time": at, "end_time": at + hours * 3600, "results": list(results)}
    return {"object": "page", "data": [bucket], "has_more": has_more}


def anthropic_page(*results):
    times = {"starting_at": "2025-11-02T00:00:00Z", "ending_at": "2025-11-03T00:00:00Z"}
    return {"data": [{**times, "results": list(results)}], "has_more": False}


def cost(dollars, line_item=f"{GPT}, input"):
    amount = {"value": dollars, "currency": "usd"}
    return {"object": "organization.costs.result", "amount": amount, "line_item": line_item}


def used(input_tokens=100_000, output_tokens=10_000, model=GPT):
    counts = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    kind = "organization.usage.completions.result"
    return {"object": kind, **counts, "input_cached_tokens": 64, "model": model}


def rows(result, unit="micros"):
    keys = ("model", f"billed_{unit}", f"booked_{unit}", "result")
    return [tuple(row[key] for key in keys) for row in result.json["rows"]]


def test_a_call_around_the_gate_is_found_in_the_providers_own_bill(book, provider, reconcile):
    bill = []

    def answer(request):
        bill.extend([cost(0.001), cost(0.0005, f"{GPT}, output")])
        return chat_reply(usage=(1000, 50), model=GPT)

    def chat(client):
        client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "hi"}])

    provider.script = answer
    guarded = book.wrap(OpenAI(base_url=provider.url, api_key="none"))
    play(book, lambda run: [chat(guarded) for _ in range(3)])
    before = reconcile(openai_page(*bill))
    chat(OpenAI(base_url=provider.url, api_key="none"))
    after = reconcile(openai_page(*bill))

    assert (before.code, rows(before)) == (0, [(GPT, 4500, 4500, "agrees")])
    assert (after.code, rows(after)) == (1, [(GPT, 6000, 4500, "billed_more")])
    assert "around the gate" in reconcile(openai_page(*bill), flags=()).words


def test_the_result_is_sealed_audited_and_reported(book, db, cli, clock, reconcile):
    spend(book)
    spend(book, "claude-sonnet-4-0")
    cli("report", "--out", "before.html")
    reconcile(openai_page(cost(9)), flags=["--dry-run"])
    reconcile(openai_page(cost(0.5)), flags=["--by", "<b>dana"])

    section = cli("report", "--json").json["reconciliations"]
    (check,) = section["checks"]["rows"]
    assert check["files"] == [sha256(Path("bill0").read_bytes()).hexdigest()]
    assert check["periods"] == [["2025-11-02T00:00:00Z", "2025-11-03T00:00:00Z"]]
    assert (check["billed_micros"], check["booked_micros"]) == (500_000, 200_000)
    assert section["unreconciled_days"]["rows"] == [
        {"day": "2025-11-02", "calls": 1, "models": ["claude-sonnet-4-0"]}
    ]
    assert "Never reconciled: no provider" in Path("before.html").read_text()
    for command in (
        "keygen key",
        "seal --key key --out checkpoint",
        "verify --checkpoint checkpoint --key key.pub",
        "rebuild",
        "audit",
        "report --out after.html",
    ):
        assert cli(*command.split()).code == 0, command
    page = Path("after.html").read_text()
    assert "&lt;b&gt;dana" in page and "found a difference" in page

    rewrite(db, RECONCILIATIONS_STREAM, b'"differs"', b'"agrees"', rehash=True)
    assert [each["kind"] for each in cli("audit", "--json").json["findings"]] == ["wrong_numbers"]


def test_hourly_buckets_cover_only_their_hours(book, clock, reconcile):
    for _ in range(3):
        spend(book)
        clock.advance(hours=1)
    pages = [openai_page(used(), start=DAY + timedelta(hours=h), hours=1) for h in (9, 10)]

    assert rows(reconcile(pages), "tokens") == [(GPT, 220_000, 220_000, "agrees")]
    # A day's cost that is not there yet is not taken for a second export of its tokens.
    assert rows(reconcile(pages, openai_page())) == [(GPT, 0, 600_000, "only_booked")]


@one_store
class TestOnOneStore:
    def test_anthropic_bills_in_cents_and_counts_the_cache_apart(self, book, reconcile):
        spend(book, "claude-sonnet-4-0")
        written = {"ephemeral_1h_input_tokens": 5_000, "ephemeral_5m_input_tokens": 15_000}
        usage = {"uncached_input_tokens": 50_000, "cache_read_input_tokens": 30_000}
        usage |= {"cache_creation": written, "output_tokens": 10_000, "model": CLAUDE}
        cents = {"amount": "20.00", "currency": "USD", "model": CLAUDE}

        result = reconcile(anthropic_page(usage), anthropic_page(cents))

        assert rows(result) == [(CLAUDE, 200_000, 200_000, "agrees")]
        assert rows(result, "tokens") == [(CLAUDE, 110_000, 110_000, "agrees")]

    def test_one_sided_rows_show_and_other_providers_and_days_do_not(self, book, clock, reconcile):
        for model in "gpt-4o", "gpt-4o-mini", "claude-sonnet-4-0":
            spend(book, model)
        clock.advance(days=1)
        spend(book)
        page = openai_page(cost(0.2), cost(1, "o3, output"))

        result = reconcile(page)

        assert rows(result) == [
            (GPT, 200_000, 200_000, "agrees"),
            ("gpt-4o-mini", 0, 200_000, "only_booked"),
            ("o3", 1_000_000, 0, "only_billed"),
        ]
        assert result.json["left_out_calls"] == {"claude-sonnet-4-0": 1}
        assert reconcile(page, flags=["--model", "gpt-4o"]).code == 0
        assert rows(reconcile(openai_page(cost(0.4, None)))) == [(None, 400_000, 400_000, "agrees")]

    def test_a_completions_export_does_not_cover_embeddings(self, book, reconcile):
        spend(book)
        spend(book, "text-embedding-3-small", Usage(input=7, output=0))
        embedded = {"object": "organization.usage.embeddings.result", "input_tokens": 8}

        assert reconcile(openai_page(used())).code == 0
        assert rows(reconcile(openai_page(used()), openai_page(embedded)), "tokens") == [
            (None, 8, 7, "billed_more"),
            (GPT, 110_000, 110_000, "agrees"),
        ]

    def test_pages_count_once_however_they_are_given(self, book, clock, reconcile):
        spend(book)
        clock.advance(days=1)
        spend(book)
        first = openai_page(cost(0.2), has_more=True)
        second = openai_page(cost(0.2), start=DAY + timedelta(days=1))
        in_a_row = json.dumps(first, indent=1) + json.dumps(second)

        for given in [first, second], [[second, first, first]], [in_a_row, second]:
            result = reconcile(*given)
            assert (result.code, result.json["total"]["billed_micros"]) == (0, 400_000)
        alone = reconcile(first, flags=())
        assert alone.code == 1 and "add the page from 2025-11-03" in alone.words

    @pytest.mark.parametrize(
        "other", [openai_page(cost(0.3)), openai_page(cost(0.2, None)), "date,cost\n2025-11-02,1"]
    )
    def test_two_exports_of_one_day_are_refused(self, reconcile, other):
        result = reconcile(openai_page(cost(0.2)), other)

        assert result.code == 2 and "2025-11-02 twice" in result.err

    @pytest.mark.parametrize(
        ("billed", "explained", "result"),
        [(0.25, 250_000, "explained"), (0.1, 300_000, "booked_more"), (0.6, 0, "billed_more")],
    )
    def test_estimates_explain_only_a_lower_bill(self, book, reconcile, billed, explained, result):
        spend(book)
        spend(book, usage=None)

        (row,) = reconcile(openai_page(cost(billed))).json["rows"]

        assert (row["explained_micros"], row["result"]) == (explained, result)

    @pytest.mark.parametrize(
        ("tolerance", "code"), [("1%", 1), ("5%", 0), ("$0.02", 0), ("0.015", 1), ("some", 2)]
    )
    def test_a_tolerance_in_dollars_binds_the_total_too(self, book, reconcile, tolerance, code):
        spend(book)
        spend(book, "gpt-4o-mini")
        page = openai_page(cost(0.21), cost(0.21, "gpt-4o-mini, input"))

        assert reconcile(page, flags=["--tolerance", tolerance]).code == code

    def test_what_was_not_checked_is_never_green(self, book, reconcile):
        for empty in openai_page(), [], "date,model,cost\n":
            result = reconcile(empty)
            assert (result.code, result.json["verdict"]) == (1, "nothing_checked")
        spend(book, "gpt-unheard-of")
        result = reconcile(openai_page(cost(0, "gpt-unheard-of, input")))
        assert (result.code, result.json["verdict"]) == (1, "incomplete")

    def test_a_search_fee_goes_to_the_call_that_booked_it(self, book, reconcile):
        spend(book)

        result = reconcile(openai_page(cost(0.19), cost(0.03, "web search tool calls")))

        assert rows(result) == [
            (GPT, 200_000, 200_000, "agrees"),
            ("web search tool calls", 20_000, 0, "only_billed"),
        ]

    def test_a_filtered_check_names_no_user_and_covers_no_day(self, book, cli, reconcile):
        spend(book, user="ann@example.com")
        spend(book)

        assert reconcile(openai_page(cost(0.2)), flags=["--user", "ann@example.com"]).code == 0

        report = cli("report", "--json")
        assert "ann@" not in report.out
        assert report.json["reconciliations"]["unreconciled_days"]["count"] == 1

    def test_tokens_show_what_cents_round_away(self, book, reconcile):
        spend(book)

        result = reconcile("date,model,tokens,cost\n2025-11-02,gpt-4o,113000,0.20", flags=["--csv"])

        assert result.code == 1 and result.out.endswith(",113000,110000,3000,0,1,0,billed_more\n")
