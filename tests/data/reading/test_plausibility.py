"""Readings that parse but cannot be right are mended or refused, and sound logs are left alone."""

import numpy as np
import polars as pl
import pytest

from tests.data.shorthands import epoch, notices, read, refusal, sessions_of, shop, spelled

SESSIONS = shop()
LOG = SESSIONS.drop("session")
EVENTS = LOG.rows()
TIME = pl.col("time")


def floored(seconds):
    return LOG.with_columns(TIME // seconds * seconds)


@pytest.mark.parametrize("dtype", [pl.String, pl.Int64])
@pytest.mark.parametrize(
    ("pattern", "tick"), [("%Y%m%d%H", 3600), ("%Y%m%d%H%M", 60), ("%Y%m%d%H%M%S%3f", 1)]
)
def test_compact_times(pattern, tick, dtype):
    assert read(LOG.with_columns(spelled(pattern).cast(dtype))) == floored(tick).rows()


def test_epoch_seconds_of_the_2030s_are_not_compact_hours():
    log = LOG.with_columns(TIME + 320_000_000)
    assert read(log) == log.rows()


@pytest.mark.parametrize("pattern", ["%m%d", "%y%m%d", "%y%m%d%H", "%y%m%d%H%M%S"])
def test_numbers_that_may_be_short_dates_are_refused_with_their_pattern(pattern):
    log = LOG.with_columns(spelled(pattern))
    assert f"--data.time_format '{pattern}'" in refusal(log)
    assert len(sessions_of(log, time_format=pattern)) == 30


@pytest.mark.parametrize("pattern", [None, "%Y-%m-%d %H"])
def test_hours_without_minutes(pattern):
    log = LOG.with_columns(spelled("%Y-%m-%d %H"))
    assert read(log, time_format=pattern) == floored(3600).rows()


@pytest.mark.parametrize("pattern", ["%-m-%-d", "%d/%m", "%-d-%b", "%b %-d"])
@pytest.mark.parametrize("days", [3, 5])
def test_dates_without_a_year(pattern, days):
    log = shop(days=days).with_columns(spelled(pattern))
    assert sorted({time for *_, time in read(log)}) == [
        epoch(2000, 1, 3 + 3 * day) for day in range(days)
    ]
    assert "no year" in notices(log)


def test_dates_without_a_year_may_run_over_new_year():
    log = pl.DataFrame({"user": "u", "item": ["b", "a"], "time": ["1-2", "12-30"]})
    assert sessions_of(log) == [("u", ["a"]), ("u", ["b"])]


@pytest.mark.parametrize("dtype", [pl.String, pl.Int64])
@pytest.mark.parametrize(("clock", "tick"), [("%H%M%S", 1), ("%H%M", 60), ("%H", 3600)])
def test_a_date_beside_a_clock_in_digits(clock, tick, dtype):
    log = LOG.with_columns(date=spelled("%Y%m%d").cast(dtype), time=spelled(clock).cast(dtype))
    assert read(log) == floored(tick).rows()


def test_a_date_beside_seconds_from_midnight_needs_the_unit():
    log = LOG.with_columns(date=spelled("%F"), time=TIME % 86_400)
    assert "--data.time_unit" in refusal(log)
    assert read(log, time_unit="s") == EVENTS


@pytest.mark.parametrize("name", ["time_ms", "served"])
def test_a_finer_time_beats_the_date(name):
    log = LOG.with_columns(date=spelled("%Y%m%d"), joined=TIME - 10**7, watch_time=TIME % 977)
    assert read(log.with_columns((TIME * 1000).alias(name)).drop("time")) == EVENTS
    assert read(log.drop("time")) == floored(86_400).rows()


def test_a_clock_under_another_name_or_pattern():
    log = LOG.with_columns(date=spelled("%F"), time=spelled("%T"))
    assert read(log.rename({"date": "timestamp"})) == EVENTS
    assert read(log.rename({"time": "uhr"})) == EVENTS
    assert read(log.rename({"time": "uhr"}), time_column=2) == EVENTS
    assert read(log, time_format="%H:%M:%S") == EVENTS
    assert "no date" in refusal(log.drop("date"), time_format="%H:%M:%S")


def test_minutes_need_their_unit():
    log = LOG.with_columns((TIME - TIME.min()) // 60)
    assert "--data.time_unit" in refusal(log)
    assert sessions_of(log, time_unit="min") == sessions_of(LOG)


@pytest.mark.parametrize(
    "times",
    [
        pl.Series([f"{time:.3E}" for time in LOG["time"]]),
        pl.Series([f"{time * 1000:.5E}" for time in LOG["time"]]),
        TIME.cast(pl.Float32),
        TIME.cast(pl.Float32).cast(pl.Int64),
        TIME.cast(pl.Float32).cast(pl.String),
    ],
    ids=["seconds", "milliseconds", "Float32", "once Float32", "Float32 as text"],
)
def test_rounded_times_are_refused(times):
    assert "rounded" in refusal(LOG.with_columns(time=times))


@pytest.mark.parametrize("tick", [60, 3600, 86_400])
def test_a_coarse_clock_is_not_rounding(tick):
    assert read(floored(tick)) == floored(tick).rows()


@pytest.mark.parametrize("filler", [0, -1, "1900-01-01", "9999-12-31"])
def test_a_filler_among_real_times_is_no_time(filler):
    times = spelled("%F %T") if isinstance(filler, str) else TIME
    log = LOG.with_columns(time=pl.when(TIME.min() == TIME).then(pl.lit(filler)).otherwise(times))
    assert read(log) == EVENTS[1:]


@pytest.mark.parametrize("days", [3, 5], ids=["either order fits", "one order fits"])
def test_parts_with_different_date_orders_are_refused(days, tmp_path):
    LOG.with_columns(spelled("%d/%m/%Y %T")).write_csv(tmp_path / "uk.csv")
    other = shop(days=days).drop("session").with_columns(user="x" + pl.col("user"))
    other.with_columns(spelled("%m/%d/%Y %T")).write_csv(tmp_path / "us.csv")
    assert "day and month swapped" in refusal(tmp_path)
    other.with_columns(spelled("%d/%m/%Y %T")).write_csv(tmp_path / "us.csv")
    assert read(tmp_path) == EVENTS + other.rows()


@pytest.mark.parametrize("by", ["time", "user"])
def test_ties_in_a_log_that_runs_newest_first(by):
    log = floored(3600).sort(by, maintain_order=True)
    assert sessions_of(log.reverse()) == sessions_of(log)
    assert sessions_of(log.reverse(), newest_first=False) != sessions_of(log)


def test_each_part_has_its_own_direction(tmp_path):
    floored(3600)[:48].write_csv(tmp_path / "1.csv")
    floored(3600)[48:].reverse().write_csv(tmp_path / "2.csv")
    assert read(tmp_path) == floored(3600).rows()


def test_sessions_listed_newest_first_keep_their_own_order():
    log = pl.concat(SESSIONS.partition_by("session")[::-1]).with_columns(TIME // 120 * 120)
    assert sessions_of(log) == sessions_of(SESSIONS)


def with_guests(name, copies=3):
    guests = (
        SESSIONS.with_columns(user=pl.lit(name), session=f"g{copy}" + pl.col("session"))
        for copy in range(copies)
    )
    return pl.concat([SESSIONS, *guests])


@pytest.mark.parametrize("name", ["0", "-1", "guest", "Anonymous", "(not set)"])
def test_each_session_of_a_guest_is_a_user_with_no_past(name):
    sessions = sessions_of(with_guests(name))
    guests = [user for user, _ in sessions if user.startswith(f"{name}/")]
    assert len(guests) == len(set(guests)) == 90
    assert [session for session in sessions if session[0] not in guests] == sessions_of(SESSIONS)
    assert sessions == sorted(sessions, key=lambda session: session[0])
    assert read(with_guests(name).drop("session")) == EVENTS


def test_guests_who_share_one_session_id_are_dropped():
    crowd = SESSIONS.with_columns(user=pl.lit("guest"), session=pl.lit("0"))
    assert read(pl.concat([SESSIONS, crowd])) == EVENTS


def test_one_busy_id_does_not_hide_another():
    log = pl.concat([with_guests("0"), with_guests("9999")[len(SESSIONS) :]])
    assert """--data.guest_ids '["0", "9999"]'""" in refusal(log)


def test_a_busy_real_user_with_id_zero_stays():
    log = SESSIONS.with_columns(pl.col("user").replace(["101", "102", "103"], "0"))
    assert [user for user, _ in sessions_of(log)].count("0") == 15
    assert {user for user, _ in sessions_of(SESSIONS.with_columns(user=0))} == {"0"}


def test_an_ordinary_id_that_holds_most_of_the_log_needs_the_flag():
    log = with_guests("9999")
    assert "--data.guest_ids" in refusal(log)
    assert len({user for user, _ in sessions_of(log, guest_ids=[9999])}) == 6 + 90
    assert len({user for user, _ in sessions_of(log, guest_ids=[])}) == 6 + 1


def test_an_outstanding_id_is_doubted_from_a_tenth_of_the_log():
    def log(others):
        users = ["kiosk"] * 60 + [f"u{n // 5}" for n in range(5 * others)]
        return pl.DataFrame({"user": users}).with_columns(
            item=pl.row_index() % 7, time=1_700_000_000 + 60 * pl.row_index().cast(pl.Int64)
        )

    assert "'kiosk' has 13%" in refusal(log(80))
    assert "kiosk" in {user for user, _ in sessions_of(log(120))}


def test_sessions_without_users():
    log = SESSIONS.drop("user")
    assert [user for user, _ in sessions_of(log, split="time")] == sorted(set(log["session"]))
    assert "--data.split time" in refusal(log, split="last-session")
    assert "--data.user_column 'ref'" in refusal(SESSIONS.rename({"user": "ref"}), split="time")


def test_reused_session_ids_are_cut():
    log = SESSIONS.with_columns(session=pl.Series(np.arange(120) // 24 % 2))
    assert sessions_of(log) == sessions_of(SESSIONS)
    assert len(sessions_of(log, idle_minutes=10**6)) == 12


def test_a_session_with_a_pause_of_hours_stays_whole():
    log = SESSIONS.with_columns(TIME + 7200 * (pl.int_range(pl.len()) % 4))
    assert sessions_of(log) == sessions_of(SESSIONS)


def test_a_long_session_with_no_long_pause_stays_whole():
    log = SESSIONS.with_columns(TIME + 9 * 3600 * (pl.int_range(pl.len()) % 4))
    assert sessions_of(log) == sessions_of(SESSIONS)


@pytest.mark.parametrize(("start", "other"), [(24, "%m/%d/%Y"), (96, "%m/%d/%Y"), (24, "%Y-%d-%m")])
def test_a_date_order_that_changes_within_a_file_is_refused(start, other):
    log = shop(days=8).drop("session")
    is_other = pl.int_range(pl.len()).is_between(start, start + 24, "left")
    times = pl.when(is_other).then(spelled(f"{other} %T")).otherwise(spelled("%d/%m/%Y %T"))
    assert "day and month swapped" in refusal(log.with_columns(time=times))
    assert read(log.with_columns(spelled("%d/%m/%Y %T"))) == log.rows()


def test_times_that_are_rounded_in_some_rows_are_refused():
    times = pl.when(pl.int_range(pl.len()) < 30).then(TIME // 10**4 * 10**4).otherwise(TIME)
    assert "rounded" in refusal(LOG.with_columns(time=times))


def test_sessions_that_only_start_on_round_times_are_read():
    times = [1_700_000_000 + 10**4 * (row // 4) + row % 4 for row in range(400)]
    assert len(read(pl.DataFrame({"user": "u", "item": range(400), "time": times}))) == 400


def test_milliseconds_from_an_unknown_start_need_their_unit():
    log = shop(days=2).drop("session")
    counted = log.with_columns((TIME - TIME.min()) * 1000)
    assert "--data.time_unit" in refusal(counted)
    assert sessions_of(counted, time_unit="ms") == sessions_of(log)


@pytest.mark.parametrize("copies", [2, 3, 4])
def test_a_log_appended_to_itself_is_read_once_but_repeated_rows_stay(copies):
    log = pl.concat([LOG] * copies)
    assert read(log) == EVENTS
    assert len(read(log.sort("time"))) == len(log)


@pytest.mark.parametrize("name", [None, "guest"])
def test_rows_before_a_login_are_the_users(name):
    user = pl.when(pl.col("session").is_first_distinct()).then(pl.lit(name)).otherwise("user")
    assert sessions_of(SESSIONS.with_columns(user=user)) == sessions_of(SESSIONS)
    shared = SESSIONS.with_columns(user=user, session=pl.col("session").str.tail(1))
    assert len([event for event in read(shared) if event[0].isdecimal()]) == 90


def test_minus_one_may_be_one_id_among_others():
    log = LOG.with_columns((pl.col("user").cast(int) - 103).cast(str))
    assert read(log) == log.rows()


def test_a_second_header_that_differs_is_named():
    log = LOG.cast(pl.String)
    header = pl.DataFrame([("item", "user", "time")], log.columns, orient="row")
    assert "second header" in refusal(pl.concat([log, header, log[:9]]))


def daily(first, days):
    """Six users, each with two events a day from the day `first` of 2023."""
    rows = [
        (
            f"u{user}",
            str((user + day * step) % 7),
            epoch(2023, 1, 1) + 86_400 * day + 3607 * user + step,
        )
        for day in range(first, first + days)
        for user in range(6)
        for step in (1, 2)
    ]
    return pl.DataFrame(rows, LOG.columns, orient="row").cast({"time": pl.Int64})


@pytest.mark.parametrize("span", [(69, 5), (20, 20), (0, 100), (200, 400)], ids=str)
@pytest.mark.parametrize("order", [["time"], ["user", "time"]], ids=" ".join)
@pytest.mark.parametrize("spelling", ["text", "datetime"])
def test_dates_that_a_spreadsheet_swapped_are_refused_at_any_span(span, order, spelling):
    log = daily(*span).sort(order)
    right = spelled("%d/%m/%Y %T")
    swapped = pl.when(pl.from_epoch("time").dt.day() <= 12).then(spelled("%m/%d/%Y %T"))
    swapped = swapped.otherwise(right)
    if spelling == "datetime":
        right, swapped = (text.str.to_datetime("%d/%m/%Y %T") for text in (right, swapped))
    for rows in (log, log.reverse()):
        assert "day and month swapped" in refusal(rows.with_columns(swapped))
    for rows in (log, log.sample(fraction=1, shuffle=True, seed=0)):
        assert read(rows.with_columns(right)) == rows.rows()
    assert len(read(log.with_columns(swapped), date_order="dmy")) == len(log)
