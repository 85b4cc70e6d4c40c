"""How a log is read and prepared. Importing this does not import polars."""

import codecs
from dataclasses import dataclass, replace
from typing import Literal, get_args

from hgru_gym.errors import InputError, require, require_choice, require_range

FormatName = Literal[
    "tianchi",
    "30music",
    "lastfm",
    "online-retail",
    "retailrocket",
    "diginetica",
    "movielens",
    "recbole",
    "xing",
]
TimeUnit = Literal["s", "ms", "us", "ns", "min", "h", "d", "spreadsheet"]
DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalMark = Literal["point", "comma"]
SplitRule = Literal["last-session", "time"]
Column = str | int | None  # a name, or a position from 0

# Each filter's default under each split.
FILTERS = {
    "min_item_events": {"time": 3, "last-session": 20},
    "min_session_events": {"time": 2, "last-session": 3},
    "min_user_sessions": {"time": 1, "last-session": 5},
}

MISSING_VALUES = (
    *("NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "None", "\\N"),
    *("#N/A", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#DIV/0!"),
)


@dataclass(frozen=True)
class DataSettings:
    """How a log is read, filtered and split.

    Args:
        format: A named layout. Ordinary logs need none.
        user_column: The column of user ids, if it has none of the usual names. Each column may
            also be given by its position, counted from 0, and then the file needs no header.
        item_column: The column of item ids, if it has none of the usual names.
        time_column: The column of times, if it has none of the usual names.
        session_column: The column of session ids, if it has none of the usual names.
        event_column: The column of event types, if it has none of the usual names.
        device_column: The column of device ids, which stand in where the user id is empty.
        quantity_column: The column of quantities, if it has none of the usual names.
        value_column: The column of each event's value, such as its price. By default none is read.
        catalogue_item_column: The catalogue's column of item ids.
        catalogue_name_column: The catalogue's column of item names.
        catalogue_category_column: The catalogue's column of categories.
        catalogue_value_column: The catalogue's column of values, such as prices.
        catalogue_description_column: The catalogue's column of longer text.
        catalogue_embedding_column: The catalogue's column of vectors, each a list of numbers.
        catalogue_available_column: The catalogue's column that tells what may be recommended.
        catalogue_attributes: The names of the catalogue's further categorical columns, such as
            brands or tags. By default they are recognised.
        decimal_mark: For values that could be read either way, such as 1,250.
        event_types: Keep only the events of these types. By default all are kept.
        time_unit: The unit of numeric times. By default their size tells it.
        date_order: The order of day, month and year in dates such as 01/02/2024. Giving it also
            turns off the check for dates whose day and month were swapped.
        time_format: A strftime pattern, for times in an unusual spelling.
        encoding: The encoding of a text file that is neither Unicode nor Windows-1252.
        quoted: Whether double quotes enclose fields in a text file, or are plain characters.
        missing_values: The spellings of "no value", besides an empty field.
        guest_ids: The user ids that stand for many people. By default they are recognised.
        keep_anonymous: Keep the rows with no user, as those of a device or of a guest.
        keep_returns: Keep the rows with a negative quantity.
        newest_first: Whether the rows run backwards in time. By default the times tell it.
        shuffle_ties: Whether to shuffle the events that share a session and a time. By default
            the time split does so if they are sorted by item, and `last-session` never does.
        ignore_sessions: Cut sessions at idle gaps even if the log has a session column.
        idle_minutes: Without a session column, a longer gap starts a new session.
        min_item_events: Items with fewer events are left out: under the time split, only of what
            the network learns from. Null is 3 there, and 20 under `last-session`.
        min_session_events: Then sessions with fewer events. Null is 2, or 3.
        min_user_sessions: Then users with fewer sessions. Null is 1, or 5.
        split: Test on the sessions after one global time, or on each user's last session.
        test_share: Under the time split, the share of sessions that start after the cut.
        max_test_targets: If `test` has more targets, a run scores an evenly spaced sample of its
            users that has about this many. Null scores them all.

    Examples:
        ```python
        from hgru_gym.data.prepare import prepare
        from hgru_gym.data.settings import DataSettings

        settings = DataSettings(value_column="price", idle_minutes=60, test_share=0.2)
        log, counts = prepare("clicks.csv", settings)
        print(counts["splits"]["test"])
        ```
    """

    format: FormatName | None = None
    user_column: Column = None
    item_column: Column = None
    time_column: Column = None
    session_column: Column = None
    event_column: Column = None
    event_types: tuple[str | int, ...] = ()
    time_unit: TimeUnit | None = None
    date_order: DateOrder | None = None
    time_format: str | None = None
    encoding: str | None = None
    quoted: bool = True
    missing_values: tuple[str, ...] = MISSING_VALUES
    guest_ids: tuple[str | int, ...] | None = None
    newest_first: bool | None = None
    ignore_sessions: bool = False
    idle_minutes: float = 30.0
    min_item_events: int | None = None
    min_session_events: int | None = None
    min_user_sessions: int | None = None
    split: SplitRule = "time"
    test_share: float = 0.1
    value_column: Column = None
    decimal_mark: DecimalMark | None = None
    shuffle_ties: bool | None = None
    keep_anonymous: bool = True
    keep_returns: bool = False
    device_column: Column = None
    quantity_column: Column = None
    catalogue_item_column: Column = None
    catalogue_name_column: Column = None
    catalogue_category_column: Column = None
    catalogue_value_column: Column = None
    catalogue_description_column: Column = None
    catalogue_embedding_column: Column = None
    catalogue_available_column: Column = None
    catalogue_attributes: tuple[str, ...] | None = None
    max_test_targets: int | None = 250_000

    def __post_init__(self) -> None:
        require_choice("--format", self.format, (*get_args(FormatName), None))
        choices = {"time_unit": TimeUnit, "date_order": DateOrder, "decimal_mark": DecimalMark}
        for name, kind in choices.items():
            require_choice(f"--data.{name}", getattr(self, name), (*get_args(kind), None))
        require_choice("--data.split", self.split, get_args(SplitRule))
        given = (name for name in (*FILTERS, "max_test_targets") if getattr(self, name) is not None)
        require_range(self, " ".join(given), 1, at="--data.")
        require_range(self, "idle_minutes", 0, at="--data.")
        require(0 < self.test_share < 1, "--data.test_share must be between 0 and 1.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InputError("--data.encoding must be a name such as cp1251.") from None
        for field, value in vars(self).items():
            if field.endswith("_column") and value is not None:
                object.__setattr__(self, field, str(value))
        lists = (x for x in ("guest_ids", "catalogue_attributes") if getattr(self, x) is not None)
        for field in ("event_types", "missing_values", *lists):
            value = getattr(self, field)
            require(isinstance(value, list | tuple), f"--data.{field} must be a list.")
            # JSON gives lists, and settings read back from it must equal the originals.
            object.__setattr__(self, field, tuple(value))

    def resolved(self) -> "DataSettings":
        """Return these settings with the split's default for each filter that is null."""
        minimums: dict = {
            name: getattr(self, name) or FILTERS[name][self.split] for name in FILTERS
        }
        return replace(self, **minimums)
