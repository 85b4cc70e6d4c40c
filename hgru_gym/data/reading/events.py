"""From a log's rows to its usable events."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from hgru_gym.data.blocks import count_used, take, tally
from hgru_gym.data.ledger import Ledger
from hgru_gym.data.reading.columns import MAX_TYPES
from hgru_gym.data.reading.dates import refuse_swapped_dates
from hgru_gym.data.reading.formats import FORMATS
from hgru_gym.data.reading.ids import MISSING, Ids, find_fillers
from hgru_gym.data.reading.parts import find_copies, find_repetitions, oldest_first
from hgru_gym.data.reading.source import Source, load_table
from hgru_gym.data.reading.tables import EMPTY_LOG
from hgru_gym.data.reading.times import TimeParser
from hgru_gym.data.reading.users import identify_users
from hgru_gym.data.reading.values import parse_values
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import NoEventsError, require


@dataclass(frozen=True, eq=False)
class Events:
    """A log's events, as one array for each role.

    Attributes:
        columns: Each event's `user` and `item` (int32 codes) and its `time` (epoch microseconds).
            If the log has them, also its `session` and `type` (codes) and `value` (float32).
        names: The ids that the codes of each role index.
    """

    columns: dict[str, np.ndarray]
    names: dict[str, pl.Series]

    def __getitem__(self, role: str) -> np.ndarray:
        return self.columns[role]

    def with_columns(self, **columns: np.ndarray) -> Self:
        """Return these events with some columns added or replaced."""
        return replace(self, columns=self.columns | columns)

    def reordered(self, order: np.ndarray) -> Self:
        """Return the events at the positions `order`."""
        return replace(self, columns={role: take(self[role], order) for role in self.columns})


def read_events(source: Source, settings: DataSettings, ledger: Ledger) -> Events:
    """Return the usable rows in file order, oldest first. Their ids are sorted as strings."""
    layout = FORMATS[settings.format]
    table, names = load_table(source, settings, ledger)

    def drop(rows: pl.Series, what: str, way_out: str) -> None:
        nonlocal table
        if dropped := rows.sum():
            require(dropped < len(table), f"The log holds only {what}: {way_out}.", NoEventsError)
            ledger.notice(f"Dropped {what}: {dropped:,} of {ledger.steps[0]['events']:,} rows.")
            table = table.remove(rows)
            users, items = (
                count_used(tally(table[role].to_numpy(), len(names[role])))
                for role in ("user", "item")
            )
            ledger.step(f"drop {what}", users, items, None, len(table))

    is_blank = (table["item"] == MISSING) & table["time"].is_null()
    if is_blank.any():
        ledger.skip("blank rows and repeated headers", int(is_blank.sum()))
        table = table.remove(is_blank)
    require(len(table) > 0, EMPTY_LOG, NoEventsError)
    if "session" in table and "user" in table:
        # Such as an order id, which only the purchases have.
        is_sparse = (
            not settings.session_column and (table["session"] == MISSING).sum() > len(table) / 2
        )
        if is_sparse:
            ledger.notice("Most rows have no session id, so idle gaps start the sessions.")
        if is_sparse or settings.ignore_sessions:
            table = table.drop("session")
    has_users = "user" in table and (
        "session" not in table or any(len(names.get(role, ())) for role in ("user", "device"))
    )
    if not has_users:
        require(
            settings.split == "time",
            "The log has sessions but no users, so each session would be its user's last: "
            "name the users with --data.user_column, or pass --data.split time.",
        )
        ledger.notice("The log has no users, so each session is a user with no past.")
        table, names["user"] = table.with_columns(user="session"), names["session"]
    ledger.step("rows read", len(names["user"]), len(names["item"]), None, len(table))

    if not (settings.keep_anonymous and layout.keep_anonymous):
        drop(table["user"] == MISSING, "rows with no user", "check --data.user_column")
    fillers = ledger.fillers.setdefault(
        "item", find_fillers(table["item"].to_numpy(), names["item"])
    )
    no_item = names["item"].is_in(fillers if settings.missing_values else []).arg_true()
    drop(table["item"].is_in([MISSING, *no_item]), "rows with no item", "check --data.item_column")
    if "session" in table:
        drop(table["session"] == MISSING, "rows with no session", "check --data.session_column")
    if "unwanted" in table:
        drop(table["unwanted"], layout.dropped, "check --format")
    if "quantity" in table and not settings.keep_returns:
        drop(table["quantity"], "returns, whose quantity is negative", "pass --data.keep_returns")
    if settings.event_types:
        present = list(names.get("event", ()))
        wanted = list(map(str, settings.event_types))
        for name in wanted:
            require(
                name in present or (ledger.is_update and "event" in table),  # a day may lack some
                f"No event has the type {name!r}: choose --data.event_types from {present[:20]}.",
            )
        is_other = ~table["event"].is_in(names["event"].is_in(wanted).arg_true().to_list())
        drop(is_other, "other event types", "change --data.event_types")

    parser = TimeParser(settings, ledger, cuts_sessions="session" not in table)
    times = parser.parse(table["time"], table.get_column("date", default=None))
    table = table.with_columns(time=times)
    drop(times.is_null(), "rows with no time", "check --data.time_column")
    if not settings.date_order:
        refuse_swapped_dates(table)
    if "part" in table:
        drop(find_copies(table), "copies of another part", "remove them")
    drop(find_repetitions(table), "copies of the whole log", "remove them")
    table = oldest_first(table, settings, ledger)
    if has_users:
        codes, names["user"] = identify_users(table, names, settings, ledger)
        table = table.with_columns(user=codes)
        drop(
            table["user"] == MISSING,
            "rows with no user, or a guest's id, and no session or device of their own",
            "check --data.user_column and --data.guest_ids",
        )

    roles = ["user", "item", "time", "session", "interaction"]
    columns = {role: table[role].to_numpy() for role in roles if role in table}
    if "event" in table and (types := _types(table["event"].to_numpy(), names["event"], ledger)):
        columns["type"], names["type"] = types
    if settings.value_column is not None:
        require("value" in table, f"--format {settings.format} has no --data.value_column.")
        columns["value"] = parse_values(table["value"], settings, ledger)
    return Events(columns, names)


def _types(codes: np.ndarray, names: pl.Series, ledger: Ledger) -> Ids | None:
    """Return the types that occur, unless they are too many. A row with none has the type ""."""
    is_used = np.zeros(len(names) + 1, bool)  # the last stands for MISSING
    is_used[codes] = True
    if (count := is_used[:-1].sum()) > MAX_TYPES:
        ledger.notice(f"The event column has {count:,} distinct values, too many for event types.")
    if not 0 < count <= MAX_TYPES:
        return None
    numbers = (np.cumsum(is_used) - 1).astype(np.int8)
    return Ids(take(numbers, codes), pl.Series([*names, ""]).filter(is_used))
