"""Reads the events that an update adds, from a log or from what a recommender observed.

Both give a frame with the columns of `SCHEMA`, ordered by user, by session and then by time.
"""

import time
from contextlib import suppress
from functools import cache

import numpy as np
import polars as pl

from hgru_gym.data.ledger import Ledger
from hgru_gym.data.reading.dates import DAY, YEAR
from hgru_gym.data.reading.events import Events, read_events
from hgru_gym.data.reading.ids import encode
from hgru_gym.data.reading.source import Source
from hgru_gym.data.rules import SECOND, EventRules
from hgru_gym.data.sessions import cut_sessions
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError, NoEventsError

SCHEMA = pl.Schema(
    {
        "user": pl.Categorical(),
        "item": pl.Categorical(),
        "time": pl.Int64(),  # epoch microseconds
        "type": pl.Categorical(),  # "" if there is none
        "value": pl.Float32(),
        "session": pl.Int64(),
        "has_session_id": pl.Boolean(),  # otherwise, idle gaps gave the session
    }
)
NO_EVENTS = SCHEMA.to_frame()


def read_new_log(source: Source, settings: DataSettings, ledger: Ledger, end: int) -> pl.DataFrame:
    """Return the events of a log, which may have none.

    Dates with no year get the year that puts them nearest to `end`, the run's latest time.
    """
    try:
        events = read_events(source, settings, ledger)
    except NoEventsError as error:
        ledger.notice(f"There are no new events. {error}")
        return NO_EVENTS
    frame = _sessionise(events, settings, ledger)
    if ledger.dates_lack_year:
        years = round((end - (events["time"].min() + events["time"].max()) / 2) / YEAR)
        moved = pl.from_epoch("time", "us").dt.offset_by(f"{years}y")
        frame = frame.with_columns(moved.dt.epoch("us"))
        ledger.notice(f"To follow the run's dates, they are then moved by {years} year(s).")
    return frame


def read_observed_events(observed: pl.DataFrame, rules: EventRules, ledger: Ledger) -> pl.DataFrame:
    """Return the events of a store or of a saved file that pass the run's `rules`.

    Args:
        observed: The columns `user`, `item`, `time`, `session`, `type` and `value`.
        rules: The run's rules. An id that they refuse costs only its own events.
        ledger: Counts the events that are left out.
    """
    ids = (_clean_ids(observed[role], rules) for role in ("user", "item", "session", "type"))
    rows = observed.select("time", "value", *ids)
    users = map(cache(rules.visitor), rows["user"], rows["session"])
    is_wanted = map(cache(rules.keeps_type), rows["type"])
    rows = rows.with_columns(user=pl.Series(users, dtype=pl.String)).filter(list(is_wanted))
    rows = rows.drop_nulls(["user", "item"])
    ledger.skip("events of no user, no valid item or another type", len(observed) - len(rows))
    if rows.is_empty():
        return NO_EVENTS

    rows = rows.with_columns(pl.col("time").dt.epoch("us"), pl.col("type").fill_null(""))
    # One client's wrong clock would become the run's present. If most agree, it is a simulation.
    is_ahead = rows["time"] > time.time() * SECOND + DAY
    if 2 * rows["user"].filter(is_ahead).n_unique() < rows["user"].n_unique():
        ledger.skip("events that are dated in the future", int(is_ahead.sum()))
        rows = rows.remove(is_ahead)
    if rows["session"].count() and not rules.settings.ignore_sessions:
        # An event with no session id is in its user's last session, or starts one after a gap.
        starts = rules.starts_session(pl.col("time").diff()).fill_null(True)
        name = pl.coalesce("session", pl.when(starts).then(pl.format("@{}", "time")))
        rows = rows.with_columns(name.forward_fill().over("user", order_by="time"))
    else:
        rows = rows.drop("session")
    settings = DataSettings(idle_minutes=rules.settings.idle_minutes, time_unit="us")
    return _sessionise(as_events(rows, {}), settings, ledger)


def as_events(rows: pl.DataFrame, names: dict[str, pl.Series]) -> Events:
    """Return a frame as `Events`, with its text encoded by the `names` that are given for it."""
    columns = {}
    for role, column in rows.to_dict().items():
        if column.dtype in (pl.String, pl.Categorical):
            columns[role], names[role] = encode(column, names.get(role))
        else:
            columns[role] = column.to_numpy()
    return Events(columns, names)


def decode(names: "pl.Series | list[str] | None", codes: np.ndarray | None) -> pl.Expr:
    """Return the column of `names` that `codes` index, or "" for all rows if there are none."""
    if codes is None:
        return pl.lit("", pl.Categorical)
    return pl.lit(pl.Series(names, dtype=pl.Categorical).gather(codes))


def _clean_ids(column: pl.Series, rules: EventRules) -> pl.Series:
    """Return the ids as the rules spell them, and null for those that they refuse."""
    ids = {}
    for text in column.drop_nulls().unique():
        with suppress(InputError):
            ids[text] = rules.clean_id(column.name, text)
    return column.replace_strict(ids, default=None, return_dtype=pl.String)


def _sessionise(events: Events, settings: DataSettings, ledger: Ledger) -> pl.DataFrame:
    sessions = cut_sessions(events, settings, ledger)
    numbers = np.arange(len(sessions.lengths)).repeat(sessions.lengths)
    frame = pl.select(
        user=decode(sessions.names["user"], sessions.users[numbers]),
        item=decode(sessions.names["item"], sessions["item"]),
        time=sessions["time"],
        type=decode(sessions.names.get("type"), sessions.columns.get("type")),
        value=sessions.columns.get("value"),
        session=numbers,
        has_session_id="session" in events.columns,
    )
    return frame.cast(SCHEMA).fill_nan(None)
