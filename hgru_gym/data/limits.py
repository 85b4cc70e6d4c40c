"""The largest logs that are accepted."""

from hgru_gym.errors import InputError

MAX_ROWS = 600_000_000
MAX_ITEMS = 5_000_000
MAX_TYPES = 100  # a column with more holds something else


def check_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(
            f"The log has {rows:,} rows, past the limit of {MAX_ROWS:,}: "
            "keep a sample of its users, or a shorter period."
        )


def check_items(items: int) -> None:
    if items > MAX_ITEMS:
        raise InputError(
            f"{items:,} items pass the filters, past the limit of {MAX_ITEMS:,}: "
            "raise --data.min_item_events."
        )
