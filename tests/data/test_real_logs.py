"""The published counts of real logs. These tests skip where the logs are absent."""

from dataclasses import fields

import numpy as np
import polars as pl
import pytest

from hgru_gym.data.prepare import prepare
from hgru_gym.data.settings import DataSettings
from tests.data.shorthands import refusal, sessions_of, unfiltered


@pytest.mark.parametrize(
    ("name", "totals", "test_targets"),
    [
        ("online_retail.csv.gz", [987, 2509, 10_295, 241_936], 22_720),
        ("music_sample.parquet", [2214, 6055, 23_364, 212_674], 14_908),
        ("globo.parquet", [20_757, 6905, 167_831, 769_097], 68_737),
    ],
)
def test_counts_under_last_session(name, totals, test_targets, shared_data):
    _, counts = prepare(shared_data / name, DataSettings(split="last-session"))
    assert [counts[total] for total in ("users", "items", "sessions", "events")] == totals
    assert counts["splits"]["test"]["targets"] == test_targets


@pytest.mark.parametrize(
    ("name", "test_targets"), [("online_retail.csv.gz", 41_835), ("globo.parquet", 188_279)]
)
def test_counts_with_no_flags(name, test_targets, shared_data):
    _, counts = prepare(shared_data / name, DataSettings())
    assert counts["splits"]["test"]["targets"] == test_targets


def test_tmall_needs_no_flag(shared_data):
    log, counts = prepare(shared_data / "tmall_2014.csv.gz", DataSettings(split="last-session"))
    totals = [counts[total] for total in ("users", "items", "sessions", "events")]
    assert totals == [652, 1721, 13_508, 125_572]
    assert log.type_names == ["0", "1", "2", "3"]


def test_the_original_online_retail_equals_the_clean_file(shared_data):
    clean, _ = prepare(shared_data / "online_retail.csv.gz", DataSettings())
    original, _ = prepare(
        shared_data / "online_retail_original.parquet", DataSettings(format="online-retail")
    )
    for field in fields(clean):
        assert np.array_equal(getattr(original, field.name), getattr(clean, field.name))


@pytest.mark.parametrize(
    ("file", "name", "header_lines"),
    [
        ("diginetica_train-item-views.csv", "diginetica", 1),
        ("lastfm1k.tsv", "lastfm", 0),
        ("movielens_ratings.dat", "movielens", 0),
        ("movielens_u.data", "movielens", 0),
        ("recbole.inter", "recbole", 1),
        ("retailrocket_events.csv", "retailrocket", 1),
        ("session-rec_30music.txt", None, 1),
        ("tianchi_user_log_format1.csv", "tianchi", 1),
    ],
)
def test_format_samples_lose_no_row_and_need_no_flag(file, name, header_lines, shared_data):
    path = shared_data / "formats" / file
    _, counts = unfiltered(path, format=name)
    assert counts["events"] == len(path.read_bytes().splitlines()) - header_lines
    assert sessions_of(path) == sessions_of(path, format=name)


def test_the_original_online_retail_with_no_flags(shared_data):
    rows = pl.read_parquet(shared_data / "online_retail_original.parquet")
    log, counts = prepare(rows, DataSettings())
    sold = rows.filter(pl.col("Quantity") > 0)
    guests = sold.filter(pl.col("CustomerID").is_null())["InvoiceNo"].n_unique()
    assert counts["events"] == len(sold) and not counts["ties_shuffled"]
    assert sum(user.startswith("guest/") for user in log.user_ids) == guests


def test_online_retail_with_swapped_dates_is_refused(shared_data):
    time = pl.col("time").dt
    rows = pl.read_csv(
        shared_data / "online_retail.csv.gz", try_parse_dates=True, infer_schema_length=None
    )
    spelled = pl.when(time.day() <= 12).then(time.strftime("%m/%d/%Y %R"))
    rows = rows.filter(time.year() == 2011)
    assert "swapped" in refusal(rows.with_columns(spelled.otherwise(time.strftime("%d/%m/%Y %R"))))


def test_a_day_of_online_retail_with_repeated_orders_is_not_taken_for_sorted(shared_data):
    rows = pl.read_csv(shared_data / "online_retail.csv.gz", infer_schema=False)
    for day in ("2010-12-01", "2010-12-02", "2011-03-24", "2011-10-07", "2011-11-21"):
        _, counts = prepare(rows.filter(pl.col("time").str.starts_with(day)), DataSettings())
        assert not counts["ties_shuffled"]


def test_tmall_is_shuffled_and_keeps_its_counts(shared_data):
    _, counts = prepare(shared_data / "tmall_2014.csv.gz", DataSettings())
    assert counts["ties_shuffled"] and counts["splits"]["test"]["targets"] == 13_819


@pytest.mark.parametrize(
    ("log", "items", "field"),
    [
        ("ifdb.parquet", "ifdb_items.parquet", "item_names"),
        ("music_sample.parquet", "music_items.parquet", "item_categories"),
        ("online_retail.csv.gz", "online_retail_items.parquet", "item_names"),
    ],
)
def test_real_catalogues(log, items, field, shared_data):
    details = getattr(prepare(shared_data / log, DataSettings(), shared_data / items)[0], field)
    assert sum(map(bool, details)) > len(details) / 2
