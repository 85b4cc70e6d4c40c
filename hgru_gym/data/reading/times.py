"""From a column of times, in any common spelling, to epoch microseconds that are plausible."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, get_args

import polars as pl

from hgru_gym.data.ledger import Ledger
from hgru_gym.data.reading.dates import (
    DAY,
    GIVES_DAY,
    RECENT_SECONDS,
    SAMPLE_ROWS,
    SECOND,
    TELLING_ROWS,
    parse_compact_dates,
    parse_dates,
    parse_pattern,
    refuse_short_dates,
    require_parsed,
    to_epoch,
)
from hgru_gym.data.reading.ids import clean_text
from hgru_gym.data.settings import DataSettings, DateOrder, TimeUnit
from hgru_gym.errors import InputError, require

MINUTE, HOUR = 60 * SECOND, 3600 * SECOND
UNITS = {"ns": 0.001, "us": 1, "ms": 1000, "s": SECOND, "min": MINUTE, "h": HOUR, "d": DAY}
SPREADSHEET_EPOCH = 25_569  # the serial number of 1970-01-01
EARLIEST_SECOND = 10**8  # in 1973: smaller numbers count from some other start
LATEST_SECOND = 10**11  # in the year 5138; as milliseconds, in 1973
YEAR_9999 = 253_370_764_800
# Numbers that count from an unknown start are seconds only if the log then lasts this long.
SHORTEST_SPAN, LONGEST_SPAN = 7 * 86_400, 20 * 365 * 86_400
# A cell's six digits leave steps of 10,000 s. Next to no true times fall on them.
CELL_STEP, ROUNDED_SHARE = 10_000 * SECOND, 0.02
# Spreadsheets put a bare time of day on their day zero.
TIME_OF_DAY = r"^(?:1899-12-3[01] )?(\d\d?:\d\d.*)"


@dataclass(frozen=True, eq=False)
class TimeParser:
    """Reads a column of times as epoch microseconds. A time with no zone is in UTC.

    Args:
        cuts_sessions: Whether the gaps between times will be used, and not only their order.
    """

    settings: DataSettings
    ledger: Ledger
    cuts_sessions: bool = True

    def parse(self, times: pl.Series, dates: pl.Series | None = None) -> pl.Series:
        """Return the times, null where there is none. `dates` completes bare times of day."""
        if times.dtype in (pl.Datetime, pl.Date):
            return _without_placeholders(times.dt.epoch("us"), SECOND)
        if times.dtype == pl.Duration:
            return times.dt.total_microseconds()
        pattern = self.settings.time_format
        if not times.dtype.is_numeric() or pattern:
            text = clean_text(times, self.settings.missing_values)
            if pattern and not GIVES_DAY.search(pattern):
                if dates is None:
                    raise InputError("--data.time_format gives no date: add one, such as %F.")
                clock = require_parsed(text, to_epoch("01-01 " + text, "%m-%d " + pattern)) % DAY
                return self._days(dates) + clock
            first = text.drop_nulls().head(1)
            if dates is not None and first.str.contains(TIME_OF_DAY).any():
                days = dates.cast(pl.String).str.strip_chars().str.replace(r" 00:00:00[.0]*$", "")
                text = days + " " + text.str.extract(TIME_OF_DAY).fill_null(text)
            if pattern:
                return parse_pattern(text, pattern, self.ledger)
            if (numbers := _as_numbers(text)) is None:
                spelled = parse_dates(text, self.settings.date_order, self.ledger)
                return _without_placeholders(spelled, SECOND)
            times = numbers
        # A Float32 holds whole numbers up to 2**24, and a serial date to within minutes.
        if times.dtype == pl.Float32:
            require(
                self.settings.time_unit != "spreadsheet" and not (times.fill_nan(0) >= 2**24).any(),
                "The times are Float32, whose precision has rounded them, so order and sessions "
                "are lost: load the time column again as integers, Float64 or datetimes.",
            )
        is_whole = times.dtype.is_integer()
        numbers = times.cast(pl.Int64) if is_whole else times.cast(pl.Float64).fill_nan(None)
        if not numbers.count():
            return numbers.cast(pl.Int64)
        if dates is not None and dates.count() and _range(numbers)[1] < 240_000:
            return self._add_clock(numbers, dates)
        return self._parse_numbers(_without_placeholders(numbers, 1))

    def _days(self, dates: pl.Series) -> pl.Series:
        """Parse the date column, to which the time column's unit and pattern do not apply."""
        unit = self.settings.time_unit if self.settings.time_unit == "spreadsheet" else None
        own = replace(self.settings, time_unit=unit, time_format=None)
        return replace(self, settings=own).parse(dates)

    def _add_clock(self, clock: pl.Series, dates: pl.Series) -> pl.Series:
        """Add to each date its time of day, given as hhmmss, hhmm, hours or a count."""
        days, unit = self._days(dates), self.settings.time_unit
        low, high = _range(clock)
        if (days % DAY != 0).any():
            return days  # the dates have a time of day of their own
        if unit or (low >= 0 and 0 < high < 1):
            return days + (clock * UNITS.get(unit or "d", DAY) / 1000).round().cast(pl.Int64) * 1000
        digits = clock.cast(pl.Int64) * (10_000 if high < 24 else 100 if high < 2400 else 1)
        hours, minutes, seconds = digits // 10_000, digits // 100 % 100, digits % 100
        if low < 0 or ((minutes > 59) | (seconds > 59) | (clock % 1 != 0)).any():
            raise InputError(
                f"Times such as {high} beside a date are neither hhmmss, hhmm nor hours: pass "
                "--data.time_unit if they count from midnight, or choose with --data.time_column."
            )
        return days + hours * HOUR + minutes * MINUTE + seconds * SECOND

    def _parse_numbers(self, numbers: pl.Series) -> pl.Series:
        low, high = _range(numbers)
        sample = numbers.drop_nulls().gather_every(len(numbers) // SAMPLE_ROWS + 1)
        if (unit := self.settings.time_unit) is None:
            if (compact := parse_compact_dates(numbers, sample, low, high)) is not None:
                return compact
            unit = self._guess_unit(sample, low, high)
        per_unit = UNITS.get(unit, DAY)
        if max(-low, high) * per_unit >= LATEST_SECOND * SECOND:
            raise InputError(
                f"The time {max(low, high, key=abs)} is out of range in the unit {unit!r}: "
                "correct it, or pass another --data.time_unit."
            )
        is_guessed_epoch = self.settings.time_unit is None and low >= EARLIEST_SECOND
        if is_guessed_epoch and (sample % (MINUTE / per_unit) != 0).any():
            _refuse_rounded(sample, numbers, per_unit)
        if unit == "spreadsheet":  # whose fractions of a day are too coarse for less than a second
            return ((numbers - SPREADSHEET_EPOCH) * 86_400).round().cast(pl.Int64) * SECOND
        return (numbers // 1000 if unit == "ns" else numbers * per_unit).round().cast(pl.Int64)

    def _guess_unit(self, sample: pl.Series, low: float, high: float) -> TimeUnit:
        """Return the unit that puts the times after 1973."""
        if SPREADSHEET_EPOCH < low <= high < 3 * SPREADSHEET_EPOCH:
            raise InputError(
                f"Times such as {low} may be a spreadsheet's serial dates, or seconds: "
                "pass --data.time_unit spreadsheet or --data.time_unit s."
            )
        if low > 0 and high < 10**12:
            refuse_short_dates(sample, high)
        units: dict[TimeUnit, int] = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
        for unit, scale in units.items():
            if EARLIEST_SECOND * scale <= low and high < LATEST_SECOND * scale:
                return unit
        is_brief = high - low < SHORTEST_SPAN and self.cuts_sessions and len(sample) >= TELLING_ROWS
        if is_brief or high - low > LONGEST_SPAN or high >= LATEST_SECOND:
            raise InputError(
                f"Times run from {low} to {high}, which does not tell their unit: "
                f"correct them, or pass --data.time_unit, one of {', '.join(UNITS)}."
            )
        self.ledger.notice(
            f"Times start at {low}, too early for a real date, and are read as seconds; "
            "--data.time_unit names another unit."
        )
        return "s"


def possible_times(
    values: pl.Series, settings: DataSettings, dates: pl.Series | None = None
) -> list[pl.Series]:
    """Return the readings of a sample as calendar times, one for each date order that fits."""
    readings = []
    for order in [settings.date_order] if settings.date_order else get_args(DateOrder):
        with suppress(InputError, pl.exceptions.PolarsError):
            times = TimeParser(replace(settings, date_order=order), Ledger()).parse(values, dates)
            if times.is_between(RECENT_SECONDS[0] * SECOND, RECENT_SECONDS[1] * SECOND).any():
                readings.append(times)
    return readings


def _range(numbers: pl.Series) -> tuple[Any, Any]:
    return numbers.min(), numbers.max()


def _as_numbers(text: pl.Series) -> pl.Series | None:
    """Return the numbers in `text`, or None if it does not start with one."""
    if text.drop_nulls().head(1).cast(pl.Float64, strict=False).has_nulls():
        return None
    integers = text.cast(pl.Int64, strict=False)
    if integers.null_count() == text.null_count():
        return integers
    return require_parsed(text, text.cast(pl.Float64, strict=False))


def _without_placeholders(times: pl.Series, second: int) -> pl.Series:
    """Replace 0, -1, 1900-01-01 and 9999-12-31 with null, if all other times are recent."""
    last = YEAR_9999 * SECOND if second == SECOND else math.inf  # as a number, it may be in ms
    if not times.count() or all(0 < end < last for end in _range(times)):
        return times
    rest = times.set((times <= 0) | (times.is_finite() & (times >= last)), None)
    return rest if rest.count() and _range(rest)[0] > RECENT_SECONDS[0] * second else times


def _refuse_rounded(sample: pl.Series, numbers: pl.Series, per_unit: float) -> None:
    """Refuse epoch times with no more digits than a Float32 or a spreadsheet's cell keeps."""
    singles = sample.cast(pl.Float32)
    is_short = (singles.cast(pl.String).cast(pl.Float64) == sample).all()
    is_single = (singles.cast(pl.Float64) == sample).all()
    step = round(CELL_STEP / per_unit)
    on_steps = sample.filter(sample % step == 0)
    some_rounded = len(on_steps) >= max(TELLING_ROWS, ROUNDED_SHARE * len(sample))
    some_rounded &= on_steps.n_unique() > 1  # a single one may be a batch's true time
    # Rounding ties a session's times. Sessions that only start on a round time have no such ties.
    some_rounded = some_rounded and numbers.filter(numbers % step == 0).is_duplicated().any()
    all_rounded = is_single or (is_short and numbers.head(SAMPLE_ROWS).is_duplicated().any())
    if some_rounded or (all_rounded and len(sample) >= TELLING_ROWS):
        example = (on_steps if some_rounded else sample)[0]
        raise InputError(
            f"Times such as {example:.7g} were rounded to a few digits, by a spreadsheet or a "
            "Float32, so order and sessions are lost: export the time column again in full or, "
            "if they are exact, pass --data.time_unit."
        )
