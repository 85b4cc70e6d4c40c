from datetime import date, datetime

import polars as pl
import pytest

from tests.data.shorthands import epoch, notices, read, refusal

MOMENT = epoch(2024, 1, 31, 14, 5)


def log(times, **columns):
    return pl.DataFrame({"user": "u", "item": "i", "time": times, **columns})


def times(values, **settings):
    return [time for *_, time in read(log(values), **settings)]


@pytest.mark.parametrize(
    "value",
    [
        *(int(MOMENT) * scale for scale in (1, 10**3, 10**6, 10**9)),
        *(MOMENT, f"{MOMENT}", f" {MOMENT:.0f}", f"{MOMENT:.9e}", 20240131140500),
        *("2024-01-31 14:05", "2024-01-31T14:05:00", "2024-01-31T14:05:00.000Z"),
        *("2024-01-31T15:05:00+01:00", "2024-01-31 09:05:00 -0500", "2024-01-31 14:05:00+00"),
        *("2024-01-31 14:05:00 UTC", "2024/1/31 14:05", "20240131T140500Z"),
        *("31/01/2024 14:05", "31.01.2024, 14:05:00", "1/31/2024 2:05 PM", "1/31/24 2:05:00 pm"),
        *("31 Jan 2024 14:05", "31-JAN-24 14:05", "January 31, 2024 2:05 PM"),
        *("Wed, 31 Jan 2024 14:05:00 GMT", "31/Jan/2024:14:05:00 +0000"),
        *("Wed Jan 31 14:05:00 +0000 2024", "Wed Jan 31 14:05:00 2024", "01 31, 2024 14:05"),
        *("Wed Jan 31 14:05:00 UTC 2024", "2024-01-31 15:05:00 +0100 CET"),
        "Wed Jan 31 2024 15:05:00 GMT+0100 (Central European Standard Time)",
        "Wednesday, January 31st, 2024 at 2:05 PM",
        datetime(2024, 1, 31, 14, 5),
        datetime.fromisoformat("2024-01-31T15:05:00+01:00"),
    ],
    ids=str,
)
def test_spellings(value):
    assert times([value]) == [MOMENT]


def test_mixed_spellings_and_fractions():
    values = ["2024-01-31", "2024-01-31 14:05:00.25", "31/01/2024 14:05", "01/02/24", "NaT"]
    assert times(values) == [epoch(2024, 1, 31), MOMENT + 0.25, MOMENT, epoch(2024, 2, 1)]


def test_one_telling_date_settles_the_order():
    assert times(["01/02/2024", "13/02/2024"])[0] == epoch(2024, 2, 1)
    assert times(["01/02/2024", "02/13/2024"])[0] == epoch(2024, 1, 2)


@pytest.mark.parametrize(
    ("value", "order", "day"),
    [
        ("01/02/2024", "dmy", (2024, 2, 1)),
        ("01/02/2024", "mdy", (2024, 1, 2)),
        ("24-01-31", "ymd", (2024, 1, 31)),
    ],
)
def test_ambiguous_dates_need_the_flag(value, order, day):
    assert "--data.date_order" in refusal(log([value]))
    assert times([value], date_order=order) == [epoch(*day)]


def test_serial_dates_need_the_flag():
    serial = round(MOMENT / 86_400 + 25_569, 6)
    assert "--data.time_unit" in refusal(log([serial]))
    assert times([serial], time_unit="spreadsheet") == [MOMENT]


def test_small_numbers_are_seconds_with_a_notice():
    assert "--data.time_unit" in notices(log([0, 1500]))
    assert times([0, 1500]) == [0, 1500]
    assert times([0, 1500], time_unit="ms") == [0, 1.5]


def test_named_pattern():
    assert times(["14h05 2024|031"], time_format="%Hh%M %Y|%j") == [MOMENT]


@pytest.mark.parametrize("clock", ["14:05:00", datetime(2024, 1, 31, 14, 5).time()])
@pytest.mark.parametrize("day", ["31/01/2024", date(2024, 1, 31), datetime(2024, 1, 31)])
def test_date_and_time_in_two_columns(day, clock):
    assert read(log([clock], date=[day])) == [("u", "i", MOMENT)]


@pytest.mark.parametrize("value", ["2024-01-31", 20240131, date(2024, 1, 31)])
def test_dates_without_times_get_a_notice(value):
    assert times([value]) == [epoch(2024, 1, 31)]
    assert "no times of day" in notices(log([value]))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["2024-01-31", "yesterday"], "'yesterday'"),
        (["2024-01-31", "2024-02-30"], "'2024-02-30'"),
        (["1700000000", "soon"], "'soon'"),
        (["13/01/2024", "01/13/2024"], "seem to have the order"),
        (["2024-01-31 14:05:00 CET"], "--data.time_format"),
        ([1_700_000_000, 1_700_000_000_000], "--data.time_unit"),
        ([1.7e9, float("inf")], "--data.time_unit"),
        ([20240131, 20240199], "--data.time_unit"),
        ([None], "only rows with no time"),
    ],
)
def test_unreadable_times_are_refused(values, expected):
    assert expected in refusal(log(values))


def test_bad_time_flags_are_refused():
    assert "--data.time_format" in refusal(log(["2024"]), time_format="%Q")
    assert "--data.time_unit" in refusal(log([1_700_000_000_000]), time_unit="s")
