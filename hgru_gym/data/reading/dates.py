"""Times that are spelled as dates."""

import re
from typing import get_args

import numpy as np
import polars as pl

from hgru_gym.data.ledger import Ledger
from hgru_gym.data.rules import SECOND
from hgru_gym.data.settings import DateOrder
from hgru_gym.errors import InputError

DAY = 86_400 * SECOND
MONTH = 28 * DAY
FIXED_YEAR = 2000  # for dates with none: a leap year holds them all
YEAR = 366 * DAY
TELLING_ROWS = 20  # fewer rows may look like anything by chance
SAMPLE_ROWS = 10_000
RECENT_SECONDS = (7 * 10**8, 2 * 10**9)  # 1992 to 2033
# Patterns by number of digits. Short dates are refused, as they could equally be counts.
COMPACT_DATES = {
    8: "%Y%m%d",
    10: "%Y%m%d%H",
    12: "%Y%m%d%H%M",
    14: "%Y%m%d%H%M%S",
    17: "%Y%m%d%H%M%S%3f",
}
SHORT_DATES = {4: "%m%d", 6: "%y%m%d", 8: "%y%m%d%H", 10: "%y%m%d%H%M", 12: "%y%m%d%H%M%S"}

# A spelling's shape tells its strftime pattern. {0} to {2} stand for the fields of a date order.
DATE_SHAPES = {
    r"\d{4}([-/.])\d\d?\1\d\d?": r"%Y\1%m\1%d",
    r"\d\d?([-/.])\d\d?\1\d{4}": r"{0}\1{1}\1%Y",
    r"\d\d?([-/.])\d\d?\1\d\d": r"{0}\1{1}\1{2}",
    r"\d\d?([-/ ])[a-z]{3,9}(,? |[-/])\d{4}": r"%d\1%B\2%Y",
    r"\d\d?([-/ ])[a-z]{3,9}\1\d\d": r"%d\1%B\1%y",
    r"[a-z]{3,9} \d\d?(,? )\d{4}": r"%B %d\1%Y",
    r"\d\d? \d\d?(,? )\d{4}": r"{0} {1}\1%Y",
    r"\d{8}": "%Y%m%d",
    r"\d\d?([-/])\d\d?": r"{0}\1{1}",
    r"\d\d?([- ])[a-z]{3,9}": r"%d\1%B",
    r"[a-z]{3,9} \d\d?": "%B %d",
}
CLOCK_SHAPES = {
    "": "",
    r"(T|,? +|:)\d\d?:\d\d": r"\1%H:%M",
    r"(T|,? +|:)\d\d?:\d\d:\d\d(\.\d+)?": r"\1%H:%M:%S%.f",
    r"(,? +)\d\d?:\d\d(\s?)[ap]m": r"\1%I:%M\2%p",
    r"(,? +)\d\d?:\d\d:\d\d(?:\.\d+)?(\s?)[ap]m": r"\1%I:%M:%S%.f\2%p",
    r"([T _]?)\d{9}": r"\1%H%M%S%3f",
    r"([T _]?)\d{6}": r"\1%H%M%S",
    r"([T _]?)\d{4}": r"\1%H%M",
    r"([T _]?)\d\d?": r"\1%H",
}
ZONE_SHAPES = {"$": "", r"( ?)(Z|[+-]\d\d(:?\d\d)?)$": r"\1%#z", r"( ?(UTC|GMT))$": r"\1"}
# Spellings that become one of those above when the pattern is replaced, in this order.
REWRITES = {
    r"^\[(.*)\]$": "$1",
    r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +": "",
    r"(\d)(?:st|nd|rd|th)\b": "$1",
    r"(?i),? at ": " ",
    r"(?i)^([a-z]+) +(\d\d?) (\d\d?:.*) (\d{4})$": "$1 $2 $4 $3",  # the year comes last
    r"(?:GMT|UTC)?([+-]\d\d:?\d\d)(?: \(.*\)| [A-Z]+)$|(?:GMT|UTC)([+-][\d:]+)$": "$1$2",
}
GIVES_YEAR = re.compile(r"%[-_0]?[YyGgFDxcsv+]|\{2\}")
GIVES_DAY = re.compile(r"%[-_0]?[YyGgdejFDxcsv+]")


def parse_dates(text: pl.Series, order: DateOrder | None, ledger: Ledger) -> pl.Series:
    """Return epoch microseconds, read in the one order of day and month that fits all values."""
    for pattern, replacement in REWRITES.items():
        if text.gather_every(len(text) // SAMPLE_ROWS + 1).str.contains(pattern).any():
            text = text.str.replace(pattern, replacement)
    readings: dict[str, pl.Series] = {}
    patterns: set[str] = set()
    for candidate in [order] if order else get_args(DateOrder):
        readings[candidate], used = _read_in_order(text, candidate)
        patterns |= used
        if not any(pattern.startswith("{") for pattern in used):
            break
    best = min(readings.values(), key=pl.Series.null_count)
    for times in readings.values():
        if len(odd := text.filter(best.is_null() & times.is_not_null())):
            raise InputError(
                f"Dates such as {odd[0]!r} seem to have the order of day and month swapped: "
                "write all dates in one order."
            )
    require_parsed(text, best)
    orders = [name for name, times in readings.items() if times.count() == text.count()]
    if ledger.date_order in orders:  # that of the run's first log
        orders = [ledger.date_order]
    if yearless := [pattern for pattern in patterns if not GIVES_YEAR.search(pattern)]:
        if len(yearless) < len(patterns):
            raise InputError("Only some of the dates have a year: give them all one.")
        # With 3-8 to 3-12, five days in a row are far likelier than the 3rd of five months.
        orders = [min(orders, key=lambda name: _span(_across_new_year(readings[name])))]
    times = readings[orders[0]]
    for name in orders:
        if len(doubtful := text.filter(readings[name] != times)):
            raise InputError(
                f"The order of day and month in {doubtful[0]!r} is ambiguous: "
                f"pass --data.date_order {' or '.join(orders)}."
            )
    if len(readings) > 1:
        ledger.date_order = orders[0]
    return _in_one_year(times, ledger) if yearless else times


def parse_pattern(text: pl.Series, pattern: str, ledger: Ledger) -> pl.Series:
    """Return epoch microseconds, read with a strftime pattern."""
    times = require_parsed(text, to_epoch(text, pattern))
    return times if GIVES_YEAR.search(pattern) else _in_one_year(times, ledger)


def _read_digits(numbers: pl.Series, width: int, pattern: str) -> pl.Series:
    """Return epoch microseconds, reading the numbers as text with leading zeros."""
    return to_epoch(numbers.cast(pl.Int64).cast(pl.String).str.zfill(width), pattern)


def parse_compact_dates(
    numbers: pl.Series, sample: pl.Series, low: float, high: float
) -> pl.Series | None:
    """Return the times if the numbers are dates such as 20240131 or 202401311405, else None."""
    for width, pattern in COMPACT_DATES.items():
        if not 1900 * 10 ** (width - 4) < low <= high < 2100 * 10 ** (width - 4):
            continue
        # Ten digits may also be the epoch seconds of the 2030s, of which few read as a date.
        if width == 10 and _read_digits(sample, width, pattern).count() < 0.9 * len(sample):
            return None
        times = _read_digits(numbers, width, pattern)
        if times.count() < numbers.count():
            raise InputError(
                f"Times such as {low} look like yyyymmdd dates, but "
                f"{numbers.filter(times.is_null()).drop_nulls()[0]} is none: correct it or, if "
                "they count seconds, pass --data.time_unit s."
            )
        return times
    return None


def refuse_short_dates(sample: pl.Series, high: float) -> None:
    """Refuse numbers that all read as dates with a short year or none, and as no recent time."""
    width = (len(str(int(high))) + 1) // 2 * 2
    distinct = sample.unique()
    if RECENT_SECONDS[0] < high / (1000 if width == 12 else 1) < RECENT_SECONDS[1]:
        return
    if width in SHORT_DATES and len(distinct) > 2 and (distinct % 1 == 0).all():
        pattern = SHORT_DATES[width]
        if not _read_digits(distinct, width, pattern).has_nulls():
            raise InputError(
                f"Times such as {high} may be dates, or a count: "
                f"pass --data.time_format '{pattern}' or --data.time_unit."
            )


def _span(times: pl.Series) -> int:
    return int(np.ptp(times.drop_nulls().to_numpy()))


def _across_new_year(times: pl.Series) -> pl.Series:
    """Move the last months of year-less dates a year back, if the log runs over New Year."""
    days = times.drop_nulls().unique().sort().to_numpy()
    gaps = np.diff(days)
    if not len(gaps) or gaps.max() <= max(YEAR - (days[-1] - days[0]), MONTH):
        return times
    return times - (times > days[gaps.argmax()]).cast(pl.Int64) * YEAR


def _in_one_year(times: pl.Series, ledger: Ledger) -> pl.Series:
    """Return dates that have no year in their likeliest order, and tell the user their range."""
    times = _across_new_year(times)
    ledger.dates_lack_year = True
    if times.count():
        ends = pl.Series([times.min(), times.max()])
        first, last = pl.from_epoch(ends, "us").dt.strftime("%-d %B %Y")
        ledger.notice(f"The dates have no year, and are read as {first} to {last}.")
    return times


def refuse_swapped_dates(events: pl.DataFrame) -> None:
    """Refuse dates whose day and month were swapped, as a spreadsheet does up to the 12th.

    Dates after the 12th are certain. The sign of a swap is that the other dates jump away from the
    certain ones around them, and nearly all return when swapped back. "Around" is tried in three
    senses: in the file's order, in each user's order, and in the whole of a short log.
    """
    date = pl.from_epoch("time", "us").dt
    day, is_certain = date.epoch("d"), date.day() > 12
    certain = pl.when(is_certain).then(day)
    swapped = pl.date(date.year(), pl.when(~is_certain).then(date.day()), date.month())
    sample = events.gather_every(len(events) // (5 * SAMPLE_ROWS) + 1)
    before, after = certain.forward_fill(), certain.backward_fill()
    is_short = (certain.max() - certain.min() < 90) & (certain.count() >= TELLING_ROWS)
    for one, other in (
        (before, after),
        (before.over("user"), after.over("user")),
        (pl.when(is_short).then(certain.min()), certain.max()),
    ):
        middle, reach = (one + other) / 2, (one - other).abs() / 2 + 13
        jumps = sample.with_columns(
            swapped=swapped, returns=(swapped.dt.epoch("d") - middle).abs() <= reach
        ).filter(~is_certain, (day - middle).abs() > reach)
        returning = jumps.filter("returns")["swapped"]
        if len(jumps) >= TELLING_ROWS // 2 and len(returning) >= 0.9 * len(jumps):
            example = returning[0]
            raise InputError(
                f"Some dates seem to have the order of day and month swapped, as "
                f"{example:%Y-%d-%m} stands among dates near {example}: export the log again, "
                "without opening it in a spreadsheet or, if the dates are right, pass "
                "--data.date_order."
            )


def _read_in_order(text: pl.Series, order: DateOrder) -> tuple[pl.Series, set[str]]:
    """Return the times up to the first that cannot be read, and the patterns that were tried.

    Each round takes its pattern from the first unread value, as a log may mix spellings.
    """
    times = pl.repeat(None, len(text), dtype=pl.Int64, eager=True)
    patterns: set[str] = set()
    unread = text
    while unread.count():
        pattern = _pattern(
            str(unread.first(ignore_nulls=True)), DATE_SHAPES, CLOCK_SHAPES, ZONE_SHAPES
        )
        if pattern is None or pattern in patterns:
            break
        patterns.add(pattern)
        if order == "ymd" and pattern.startswith("{") and "%Y" in pattern:
            break
        letters = order if "{2}" in pattern else order.replace("y", "")
        times = times.fill_null(to_epoch(unread, pattern.format(*(f"%{x}" for x in letters))))
        unread = unread.set(times.is_not_null(), None)
    return times, patterns


def _pattern(text: str, shapes: dict[str, str], *later: dict[str, str]) -> str | None:
    """Return the strftime pattern of a text that has one of `shapes`, then one of each `later`."""
    for shape, pattern in shapes.items():
        if match := re.match(shape, text, re.IGNORECASE):
            tail = _pattern(text[match.end() :], *later) if later else ""
            if tail is not None:
                return match.expand(pattern) + tail
    return None


def to_epoch(text: pl.Series, pattern: str) -> pl.Series:
    """Return epoch microseconds, or null where `pattern` does not fit."""
    # Polars takes no hour without a minute, and no date without a year.
    if re.search("%[-_0]?[HIkl]", pattern) and not re.search("%[-_0]?M", pattern):
        text, pattern = text + " 00", pattern + " %M"
    if not GIVES_YEAR.search(pattern):
        text, pattern = text + f" {FIXED_YEAR}", pattern + " %Y"
    try:
        times = text.str.to_datetime(pattern, time_unit="us", time_zone="UTC", strict=False)
    except pl.exceptions.PolarsError as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise InputError(f"Cannot use --data.time_format ({cause}): correct it.") from error
    # %Y also takes "24", as the year 24.
    return times.dt.epoch("us").set(times.dt.year() < 1000, None)


def require_parsed(text: pl.Series, parsed: pl.Series) -> pl.Series:
    """Return `parsed`, or refuse the first value of `text` that it lacks."""
    if parsed.null_count() > text.null_count():
        value = text.filter(parsed.is_null()).drop_nulls()[0][:60]
        way_out = "give the spelling with --data.time_format, such as '%d/%m/%Y %H:%M'"
        if not re.search(r"\d", value):
            way_out = (
                "list it in --data.missing_values or, if its line is a second header, "
                "put the rows under it in a file of their own"
            )
        raise InputError(f"Cannot read the time {value!r}: correct it, or {way_out}.")
    return parsed
