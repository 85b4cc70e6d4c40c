"""From a column of times, in any common spelling, to epoch microseconds."""

import re
from typing import get_args

import numpy as np
import polars as pl

from hgru_gym.data.ledger import Ledger
from hgru_gym.data.settings import DataSettings, DateOrder, TimeUnit
from hgru_gym.errors import InputError

SECOND = 1_000_000
DAY = 86_400 * SECOND
SPREADSHEET_EPOCH = 25_569  # the serial number of 1970-01-01
LATEST_SECOND = 10**11  # in the year 5138; as milliseconds, in 1973

# A spelling's shape tells its strftime pattern. {0} to {2} stand for the fields of a date order.
DATE_SHAPES = {
    r"\d{4}([-/.])\d\d?\1\d\d?": r"%Y\1%m\1%d",
    r"\d\d?([-/.])\d\d?\1\d{4}": r"{0}\1{1}\1%Y",
    r"\d\d?([-/.])\d\d?\1\d\d": r"{0}\1{1}\1{2}",
    r"\d\d?([-/ ])[a-z]{3,9}(,? |[-/])\d{4}": r"%d\1%B\2%Y",
    r"\d\d?([-/ ])[a-z]{3,9}\1\d\d": r"%d\1%B\1%y",
    r"[a-z]{3,9} \d\d?(,? )\d{4}": r"%B %d\1%Y",
    r"\d{8}": "%Y%m%d",
}
CLOCK_SHAPES = {
    "": "",
    r"(T|,? +|:)\d\d?:\d\d": r"\1%H:%M",
    r"(T|,? +|:)\d\d?:\d\d:\d\d(\.\d+)?": r"\1%H:%M:%S%.f",
    r"(,? +)\d\d?:\d\d(\s?)[ap]m": r"\1%I:%M\2%p",
    r"(,? +)\d\d?:\d\d:\d\d(?:\.\d+)?(\s?)[ap]m": r"\1%I:%M:%S%.f\2%p",
    r"(T?)\d{6}": r"\1%H%M%S",
}
ZONE_SHAPES = {"": "", r"( ?)(Z|[+-]\d\d(:?\d\d)?)": r"\1%#z", r"( ?(UTC|GMT))": r"\1"}
WEEKDAY = r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +"
# Spreadsheets put a bare time of day on their day zero.
TIME_OF_DAY = r"^(?:1899-12-3[01] )?(\d\d?:\d\d.*)"


def parse_times(
    times: pl.Series, dates: pl.Series | None, settings: DataSettings, ledger: Ledger
) -> pl.Series:
    """Int64 epoch microseconds, null where there is no time. Times with no zone count as UTC.

    `dates` completes `times` if those are only times of day.
    """
    if times.dtype in (pl.Datetime, pl.Date):
        return times.dt.epoch("us")
    if times.dtype == pl.Duration:
        return times.dt.total_microseconds()
    if not times.dtype.is_numeric() or settings.time_format:
        text = times.cast(pl.String).str.strip_chars()
        text = text.set(text.is_in(["", *settings.missing_values]), None)
        if settings.time_format:
            return _all_parsed(text, _to_epoch(text, settings.time_format))
        if dates is not None and text.drop_nulls().head(1).str.contains(TIME_OF_DAY).any():
            days = dates.cast(pl.String).str.strip_chars().str.replace(r" 00:00:00[.0]*$", "")
            text = days + " " + text.str.extract(TIME_OF_DAY).fill_null(text)
        numbers = _as_numbers(text)
        if numbers is None:
            return _parse_dates(text, settings.date_order)
        times = numbers
    return _parse_numbers(times, settings.time_unit, ledger)


def resolution(times: np.ndarray) -> int:
    """The longest of a day, a second, a millisecond and a microsecond that divides every time."""
    for tick in (DAY, SECOND, SECOND // 1000):
        if all(np.array_equal(part // tick * tick, part) for part in np.array_split(times, 256)):
            return tick
    return 1


def _as_numbers(text: pl.Series) -> pl.Series | None:
    """The numbers in `text`, or None if it does not start with one."""
    if text.drop_nulls().head(1).cast(pl.Float64, strict=False).has_nulls():
        return None
    integers = text.cast(pl.Int64, strict=False)
    if integers.null_count() == text.null_count():
        return integers
    return _all_parsed(text, text.cast(pl.Float64, strict=False))


def _parse_numbers(numbers: pl.Series, unit: TimeUnit | None, ledger: Ledger) -> pl.Series:
    numbers = numbers.cast(pl.Int64) if numbers.dtype.is_integer() else numbers.cast(pl.Float64)
    numbers = numbers.fill_nan(None) if numbers.dtype.is_float() else numbers
    if numbers.null_count() == len(numbers):
        return numbers.cast(pl.Int64)
    low, high = numbers.to_frame("n").select(low=pl.min("n"), high=pl.max("n")).row(0)
    if unit is None:
        for scale in (1, 10**6):  # 20240131 and 20240131235959
            if 1900_00_00 * scale < low <= high < 2100_00_00 * scale:
                return _parse_compact_dates(numbers)
        unit = _guess_unit(low, high, ledger)
    per_unit = {"s": SECOND, "ms": 1000, "us": 1, "ns": 0.001, "spreadsheet": DAY}[unit]
    if max(-low, high) * per_unit >= LATEST_SECOND * SECOND:
        raise InputError(
            f"The time {max(low, high, key=abs)} is out of range in the unit {unit!r}: "
            "correct it, or pass another --data.time_unit."
        )
    if unit == "spreadsheet":  # whose fractions of a day are too coarse for less than a second
        return ((numbers - SPREADSHEET_EPOCH) * 86_400).round().cast(pl.Int64) * SECOND
    return (numbers // 1000 if unit == "ns" else numbers * per_unit).round().cast(pl.Int64)


def _parse_compact_dates(numbers: pl.Series) -> pl.Series:
    try:
        return _parse_dates(numbers.cast(pl.Int64).cast(pl.String), None)
    except InputError as error:
        raise InputError(
            f"Times such as {numbers.min()!r} look like yyyymmdd dates, but not all are: "
            "correct them or, if they count seconds, pass --data.time_unit s."
        ) from error


def _guess_unit(low: float, high: float, ledger: Ledger) -> TimeUnit:
    """The unit that puts the times after 1973."""
    if SPREADSHEET_EPOCH < low <= high < 3 * SPREADSHEET_EPOCH:
        raise InputError(
            f"Times such as {low} may be a spreadsheet's serial dates, or seconds: "
            "pass --data.time_unit spreadsheet or --data.time_unit s."
        )
    if high < LATEST_SECOND:
        if low < LATEST_SECOND / 1000:
            ledger.notice(
                f"Times start at {low}, too early for a real date, and are read as seconds; "
                "--data.time_unit names another unit."
            )
        return "s"
    units: dict[TimeUnit, int] = {"ms": 1, "us": 10**3, "ns": 10**6}
    for unit, scale in units.items():
        if LATEST_SECOND * scale <= low and high < LATEST_SECOND * scale * 1000:
            return unit
    raise InputError(
        f"Times run from {low} to {high}, which fits no one epoch unit: "
        "correct them, or pass --data.time_unit."
    )


def _parse_dates(text: pl.Series, order: DateOrder | None) -> pl.Series:
    if text.drop_nulls().head(1).str.contains(WEEKDAY).any():
        text = text.str.replace(WEEKDAY, "")
    readings: dict[str, pl.Series] = {}
    for candidate in [order] if order else get_args(DateOrder):
        readings[candidate], order_matters = _read_in_order(text, candidate)
        if not order_matters:
            break
    best = min(readings.values(), key=pl.Series.null_count)
    _all_parsed(text, best)
    orders = [name for name, times in readings.items() if times.null_count() == best.null_count()]
    for name in orders:
        if len(doubtful := text.filter(readings[name] != best)):
            raise InputError(
                f"The order of day and month in {doubtful[0]!r} is ambiguous: "
                f"pass --data.date_order {' or '.join(orders)}."
            )
    return best


def _read_in_order(text: pl.Series, order: DateOrder) -> tuple[pl.Series, bool]:
    """The times, up to the first that cannot be read, and whether `order` played a part.

    Each round takes its pattern from the first unread value, as a log may mix spellings.
    """
    times = pl.Series(dtype=pl.Int64).extend_constant(None, len(text))
    fields = [f"%{letter}" for letter in order]
    patterns: set[str] = set()
    unread = text
    while (first := unread.is_not_null().arg_max()) is not None and unread[first] is not None:
        pattern = _pattern(unread[first])
        if pattern is None or pattern in patterns:
            break
        patterns.add(pattern)
        if order == "ymd" and pattern.startswith("{") and "%Y" in pattern:
            break
        times = times.fill_null(_to_epoch(unread, pattern.format(*fields)))
        unread = unread.set(times.is_not_null(), None)
    return times, any(pattern.startswith("{") for pattern in patterns)


def _pattern(value: str) -> str | None:
    """The strftime pattern of one spelled time."""

    def translate(rest: str, parts: list[dict[str, str]]) -> str | None:
        if not parts:
            return None if rest else ""
        for shape, pattern in parts[0].items():
            match = re.match(shape, rest, re.IGNORECASE)
            if match and (tail := translate(rest[match.end() :], parts[1:])) is not None:
                return match.expand(pattern) + tail
        return None

    return translate(value, [DATE_SHAPES, CLOCK_SHAPES, ZONE_SHAPES])


def _to_epoch(text: pl.Series, pattern: str) -> pl.Series:
    times = text.str.to_datetime(pattern, time_unit="us", time_zone="UTC", strict=False)
    # %Y also takes "24", as the year 24.
    return times.dt.epoch("us").set(times.dt.year() < 1000, None)


def _all_parsed(text: pl.Series, parsed: pl.Series) -> pl.Series:
    if parsed.null_count() > text.null_count():
        raise InputError(
            f"Cannot read the time {text.filter(parsed.is_null()).drop_nulls()[0][:60]!r}: correct "
            "it, or give the spelling with --data.time_format, such as '%d/%m/%Y %H:%M'."
        )
    return parsed
