"""From a log's rows to its usable events."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from hgru_gym.data.blocks import take
from hgru_gym.data.details.values import parse_values
from hgru_gym.data.ledger import Ledger, count_distinct
from hgru_gym.data.limits import MAX_TYPES
from hgru_gym.data.reading.formats import FORMATS
from hgru_gym.data.reading.guests import claim_sessions, find_crowds, find_guests, sessions_as_users
from hgru_gym.data.reading.ids import MISSING, Ids, unpack
from hgru_gym.data.reading.parts import find_copies, find_reruns, oldest_first
from hgru_gym.data.reading.source import ID_ROLES, Source, load_table
from hgru_gym.data.reading.tables import EMPTY_LOG
from hgru_gym.data.reading.times import TimeParser
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError


@dataclass(frozen=True, eq=False)
class Events:
    """Events in file order, oldest first. Codes index the ids, which are sorted as strings."""

    users: np.ndarray  # [events] int32
    items: np.ndarray  # [events] int32
    times: np.ndarray  # [events] int64, epoch microseconds
    sessions: np.ndarray | None  # [events] int32, if the log names its sessions
    user_ids: pl.Series
    item_ids: pl.Series
    kinds: np.ndarray | None = None  # [events], if a session keeps each (item, kind) only once
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # by their field of `Log`
    type_names: list[str] | None = None


def read_events(source: Source, settings: DataSettings, ledger: Ledger) -> Events:
    """The rows that have a user, an item and a time, and are of a wanted kind."""
    table = load_table(source, settings, ledger)
    ids = _take_ids(table, settings, ledger)
    if "session" in ids and ids["session"].names.is_empty():
        del ids["session"]
    has_users = "user" in ids and not ("session" in ids and ids["user"].names.is_empty())
    if not has_users:
        ids["user"] = _stand_in_for_users(ids.get("session"), settings, ledger)
    user_ids, item_ids = ids["user"].names, ids["item"].names
    table = table.with_columns(**{role: pl.Series(column.codes) for role, column in ids.items()})

    def drop(rows: pl.Series, what: str, way_out: str) -> None:
        nonlocal table
        if dropped := rows.sum():
            if dropped == len(table):
                raise InputError(f"The log holds only {what}: {way_out}.")
            ledger.notice(f"Dropped {what}: {dropped:,} of {ledger.steps[0]['events']:,} rows.")
            table = table.filter(~rows.fill_null(False))
            users = count_distinct(table["user"].to_numpy(), len(user_ids))
            items = count_distinct(table["item"].to_numpy(), len(item_ids))
            ledger.step(f"drop {what}", users, items, None, len(table))

    is_blank = (table["user"] == MISSING) & (table["item"] == MISSING) & table["time"].is_null()
    if is_blank.any():
        ledger.skip("blank rows", int(is_blank.sum()))
        table = table.filter(~is_blank)
    if table.is_empty():
        raise InputError(EMPTY_LOG)
    ledger.step("rows read", len(user_ids), len(item_ids), None, len(table))
    # A row with no user waits if its session names one elsewhere: they may have logged in later.
    has_logins = has_users and "session" in ids and not settings.format
    no_user = table["user"] == MISSING
    if has_logins and no_user.any():
        no_user &= ~table["session"].is_in(table["session"].filter(~no_user).unique().implode())
    drop(no_user, "rows with no user", "check --data.user_column")
    for role in ("item", "session"):
        if role in ids:
            drop(table[role] == MISSING, f"rows with no {role}", f"check --data.{role}_column")
    if "unwanted" in table:
        drop(table["unwanted"], FORMATS[settings.format].dropped, "check --format")
    if settings.event_types:
        wanted = _event_codes(ids.get("event"), settings)
        drop(~table["event"].is_in(wanted), "other event types", "change --data.event_types")
    parser = TimeParser(
        settings, ledger, table.get_column("part", default=None), "session" not in ids
    )
    times = parser.parse(table["time"], table.get_column("date", default=None))
    table = table.with_columns(time=times)
    drop(table["time"].is_null(), "rows with no time", "check --data.time_column")
    if "part" in table:
        compared = table if settings.event_types else table.drop("event", strict=False)
        drop(find_copies(compared), "copies of another part", "remove them")
    drop(find_reruns(table), "copies of the whole log", "remove them")
    table = oldest_first(table, settings, ledger)

    is_guest = np.zeros(len(user_ids), bool)
    if has_users:
        is_guest = find_guests(table["user"].to_numpy(), user_ids, settings)
    if has_logins and (nobodies := table["user"].is_in([MISSING, *is_guest.nonzero()[0]])).any():
        owners = claim_sessions(table, nobodies)
        if claimed := (owners != table["user"]).sum():
            ledger.notice(f"{claimed:,} rows of no known user go to the one user of their session.")
        table = table.with_columns(user=owners)
        drop(table["user"] == MISSING, "rows with no certain user", "check --data.user_column")
    if is_guest.any():
        table = table.with_columns(guest=take(is_guest, table["user"].to_numpy()))
        crowds = find_crowds(table, table["guest"])
        drop(crowds, "rows of guests with no session of their own", "pass --data.guest_ids '[]'")
        if guest_rows := table["guest"].sum():
            users, sessions = (
                Ids(table[role].to_numpy(), ids[role].names) for role in ("user", "session")
            )
            users = sessions_as_users(users, sessions, is_guest)
            table, user_ids = table.with_columns(user=users.codes), users.names
            ledger.notice(
                f"{guest_rows:,} rows have a guest's id, so each of their sessions is a user "
                "with no past; --data.guest_ids names the guests."
            )

    def optional(role: str | None) -> np.ndarray | None:
        return table[role].to_numpy() if role and role in table else None

    columns, type_names = {}, None
    if "event" in ids and (types := _types(table["event"].to_numpy(), ids["event"].names, ledger)):
        columns["event_types"], type_names = types
    if settings.value_column is not None:
        if "value" not in table:
            raise InputError(f"--format {settings.format} has no values: drop --data.value_column.")
        columns["event_values"] = parse_values(table["value"], settings)
    return Events(
        users=table["user"].to_numpy(),
        items=table["item"].to_numpy(),
        times=table["time"].to_numpy(),
        sessions=optional("session"),
        user_ids=user_ids,
        item_ids=item_ids,
        kinds=optional(FORMATS[settings.format].unique_with),
        columns=columns,
        type_names=type_names,
    )


def _types(
    codes: np.ndarray, names: pl.Series, ledger: Ledger
) -> tuple[np.ndarray, list[str]] | None:
    """The codes and the names of the types that occur, if they are few enough to be types."""
    is_used = np.zeros(len(names) + 1, bool)  # the last stands for MISSING
    is_used[codes] = True
    if (count := is_used[:-1].sum()) > MAX_TYPES:
        ledger.notice(f"The event column has {count:,} distinct values, too many for event types.")
    if not 0 < count <= MAX_TYPES:
        return None
    numbers = (np.cumsum(is_used) - 1).astype(np.int8)
    return take(numbers, codes), pl.concat([names, pl.Series([""])]).filter(is_used).to_list()


def _stand_in_for_users(sessions: Ids | None, settings: DataSettings, ledger: Ledger) -> Ids:
    if sessions is None:
        raise InputError("The log has neither users nor sessions: check --data.user_column.")
    if settings.split != "time":
        raise InputError(
            "The log has sessions but no users, so each session would be its user's last: "
            "name the users with --data.user_column, or pass --data.split time."
        )
    ledger.notice("The log has no users, so each session is a user with no past.")
    return sessions


def _take_ids(table: pl.DataFrame, settings: DataSettings, ledger: Ledger) -> dict[str, Ids]:
    """Remove the packed id columns, and unpack them side by side."""
    # A ledger for each keeps the notices in one order.
    ledgers = {role: Ledger() for role in ID_ROLES if role in table}
    with ThreadPoolExecutor(pl.thread_pool_size()) as threads:
        jobs = {
            role: threads.submit(unpack, table.drop_in_place(role), settings.missing_values, own)
            for role, own in ledgers.items()
        }
    ledger.notices += [notice for own in ledgers.values() for notice in own.notices]
    return {role: job.result() for role, job in jobs.items()}


def _event_codes(types: Ids | None, settings: DataSettings) -> list[int]:
    if types is None:
        raise InputError(f"--format {settings.format} has no event types: drop --data.event_types.")
    names = types.names.to_list()
    for wanted in settings.event_types:
        if str(wanted) not in names:
            raise InputError(
                f"No event has the type {wanted!r}: choose --data.event_types from {names[:20]}."
            )
    return [names.index(str(wanted)) for wanted in settings.event_types]
