from pathlib import Path

import pytest

from ledger import LedgerError
from ledger.reconcile import bill_files
from ledger.reconcile.csv_export import Spelling

HEADER = "date,model,tokens,cost\n"


def read(text, **spelling):
    Path("bill").write_bytes(text if isinstance(text, bytes) else text.encode())
    bill = bill_files.read_bill([Path("bill")], Spelling(**spelling))
    return {
        (str(bucket.start.date()), line.item, bucket.unit): line.amount
        for bucket in bill.buckets
        for line in bucket.lines
    }


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "2026-11-13,gpt-4o,12000,1234.5",
        HEADER + "UTC,,count,$\n2026-11-13,gpt-4o\0,12000,1234.5",
        (HEADER + "2026-11-13,gpt-4o,12000,1234.5").encode("utf-16"),
        "\ufeffUsage\r\nDay;Model;Total Tokens;Cost (USD)\r\n13.11.2026;gpt-4o;12.000;1.234,50 $",
        HEADER + '11/13/2026 1:05 PM,gpt-4o,"12,000","$1,234.50"\nTotal,,"12,000","$1,234.50"',
        HEADER + '"Nov 13, 2026",gpt-4o,12000.0,1.2345E3\n,,12000,1234.5\nExported by finance',
        "start_time\tline_item\tinput_tokens\toutput_tokens\tinput_cached_tokens\tamount_value\n"
        "1794528000\tgpt-4o, input\t11000\t1000\t500\t1234.5",
        "usage_date_utc,model_version,usage_input_tokens_no_cache,usage_input_tokens_cache_read,"
        "usage_output_tokens,cost_cents\n2026-11-13,gpt-4o,5000,6000,1000,123450",
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(text):
    assert read(text) == {
        ("2026-11-13", "gpt-4o", "tokens"): 12_000,
        ("2026-11-13", "gpt-4o", "micros"): 1_234_500_000,
    }


def test_what_is_ambiguous_takes_an_option():
    text = "date;model;cost\n01/02/2026;gpt-4o;1.234"

    with pytest.raises(LedgerError, match=r"line 2: '1.234'.*--decimal"):
        read(text)
    with pytest.raises(LedgerError, match=r"line 2: '01/02/2026'.*--date-order"):
        read(text, decimal_mark=",")
    assert read(text, decimal_mark=",", date_order="dmy") == {
        ("2026-02-01", "gpt-4o", "micros"): 1_234_000_000
    }


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (HEADER + "2026-11-13,gpt-4o,1,€5", "no amount in US dollars"),
        (HEADER + "2026-11-13,gpt-4o,1,NaN", "no amount in US dollars"),
        (HEADER + "2026-11-13,gpt-4o,1,200,0.5", "line 2 has 5 cells"),
        (HEADER + "2026-11-13,gpt-4o,1.5,1", "no count of tokens"),
        (
            HEADER + "2026-11-13,gpt-4o,1,1\n2026-11-14,gpt-4o,1,",
            "line 3: it has tokens and no cost",
        ),
        (HEADER + "46328,gpt-4o,1,1", "format the column as dates"),
        (HEADER + ",gpt-4o,1,1", "is no date"),
        ("date,model,Cost (EUR)\n2026-11-13,gpt-4o,1", "not in US dollars"),
        ("", "no CSV header"),
        ('{"data": [', "line 1: bad JSON"),
        ('{"error": {"message": "no"}}', "data: Field required"),
        pytest.param("[" * 21 + "]" * 21, "deeper than 20", id="deep"),
        pytest.param("[" * 100_000, "deeper than 20", id="deeper"),
    ],
)
def test_bad_input_is_refused_with_its_cause(text, said):
    with pytest.raises(LedgerError, match=said):
        read(text)


def test_a_file_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(bill_files, "MAX_FILE_BYTES", 10)

    with pytest.raises(LedgerError, match="split it by date"):
        read(HEADER)
