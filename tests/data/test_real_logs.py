"""The published counts of real logs. These tests skip where the logs are absent."""

from dataclasses import fields

import numpy as np
import pytest

from hgru_gym.data.prepare import prepare
from hgru_gym.data.settings import DataSettings
from tests.data.shorthands import unfiltered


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
def test_format_samples_lose_only_rows_with_no_user(file, name, header_lines, shared_data):
    path = shared_data / "formats" / file
    rows = path.read_bytes().splitlines()[header_lines:]
    _, counts = unfiltered(path, format=name)
    assert counts["events"] == sum(b";NA;" not in row for row in rows)
