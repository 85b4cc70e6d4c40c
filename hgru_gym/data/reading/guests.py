"""Rows that belong to no one person: those of guests, and those of logs with no users."""

import json
from collections.abc import Mapping

import numpy as np
import polars as pl

from hgru_gym.data.blocks import take, tally
from hgru_gym.data.reading.dates import DAY
from hgru_gym.data.reading.ids import Ids
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError

PLACEHOLDER = (
    r"(?i)^[(<\[]?(guest|anon|anonymous|unknown|undefined|none|null|nil|not[ _]set"
    r"|(not[ _]logged[ _]in)|logged[ _]out|-|0{8}(-0+)+)([ _]?user)?[)>\]]?$"
)
ZERO = r"^0+$"  # as often the first real user as a placeholder
# Up to three ids stand out, if each has this many events and so many times those of the next user.
MANY_EVENTS, MOST_STANDING_OUT, ZERO_RATIO, OTHER_RATIO = 50, 3, 5, 10
# Ordinary ids must also hold this share of the log, beside at least so many other users.
LARGE_SHARE, FEW_USERS = 0.1, 4


def find_guests(users: np.ndarray, names: pl.Series, settings: DataSettings) -> np.ndarray:
    """Whether each of `names` stands for many people."""
    if settings.guest_ids is not None:
        return names.is_in([str(name) for name in settings.guest_ids]).to_numpy()
    is_guest = names.str.contains(PLACEHOLDER).to_numpy(writable=True)
    events = tally(users, len(names) + 1)[:-1] * ~is_guest  # the last stands for MISSING
    # Where ids run through 0 or below it, -1 may be just one of them.
    if (is_minus_one := (names == "-1").to_numpy()).any():
        is_in_line = names.str.contains(r"^(0|-\d+)$").sum() > 1
        if not is_in_line or events[is_minus_one][0] > events[~is_minus_one].max():
            is_guest |= is_minus_one
            events[is_minus_one] = 0
    busiest = pl.Series(events).arg_sort(descending=True).head(2 * MOST_STANDING_OUT + 1).to_numpy()
    for count in range(1, MOST_STANDING_OUT + 1):
        top, rest = busiest[:count], events[busiest[count:]]
        if np.count_nonzero(rest) <= count or events[top[-1]] < MANY_EVENTS:
            break
        ratio = events[top[-1]] // rest[0]
        if ratio >= (ZERO_RATIO if count == 1 else OTHER_RATIO):
            is_guest[top] |= names.gather(top).str.contains(ZERO).to_numpy()
        doubtful = top[~is_guest[top]]
        share = events[doubtful].sum() / len(users)
        if ratio >= OTHER_RATIO and share >= LARGE_SHARE and np.count_nonzero(rest) >= FEW_USERS:
            who, guests = names.gather(doubtful).to_list(), names.filter(is_guest).to_list()
            raise InputError(
                f"The user {' or '.join(map(repr, who))} has {share:.0%} of the events, {ratio} "
                f"times as many as the next: pass --data.guest_ids '{json.dumps(who + guests)}' if "
                f"it stands for many people, or --data.guest_ids '{json.dumps(guests)}' if not."
            )
    return is_guest


def claim_sessions(table: pl.DataFrame, is_nobody: pl.Series) -> pl.Series:
    """The users, with nobody's rows given to the one user who logged in during their session."""
    known = pl.col("user").filter(~pl.col("nobody"))
    is_one_visit = (known.n_unique() == 1) & (pl.max("time") - pl.min("time") <= DAY)
    owner = pl.when(is_one_visit).then(known.first()).over("session")
    return table.with_columns(nobody=is_nobody).select(owner.fill_null(pl.col("user"))).to_series()


def find_crowds(table: pl.DataFrame, is_guest: pl.Series) -> pl.Series:
    """The guests' rows that no session tells apart: it is absent, or it lasts over a day."""
    if "session" not in table:
        return is_guest
    span = (pl.max("time") - pl.min("time")).over("user", "session")
    is_long = table.filter(is_guest).select(span > DAY).to_series()
    return is_guest.clone().scatter(is_guest.arg_true(), is_long)


def sessions_as_users(users: Ids, sessions: Ids, is_guest: np.ndarray) -> Ids:
    """The users, with each session of a guest as a new one, named `guest/session`."""
    rows = np.flatnonzero(take(is_guest, users.codes))
    size = np.int64(len(sessions.names))
    visits, visit_of = np.unique(
        users.codes[rows] * size + sessions.codes[rows], return_inverse=True
    )
    new = users.names.gather(visits // size) + "/" + sessions.names.gather(visits % size)
    names = pl.concat([users.names, new])
    codes = users.codes.copy()
    codes[rows] = len(users.names) + visit_of
    numbers = (names.rank("dense") - 1).cast(pl.Int32).to_numpy()
    return Ids(take(numbers, codes), names.unique().sort())


def refuse_overlooked_users(sessions: pl.Series, others: Mapping[str, pl.Series]) -> None:
    """Refuses to read a log as having no users while one of its columns may hold them."""
    for name, values in others.items():
        if values.dtype.is_nested() or values.dtype == pl.Object:
            continue
        pairs = pl.DataFrame({"session": sessions, "value": values}).drop_nulls().unique()
        if len(pairs) and pairs["session"].is_unique().all() and pairs["value"].n_unique() > 1:
            raise InputError(
                f"No user column has a usual name, but {name!r} stays the same within each "
                f"session: pass --data.user_column {name!r} if it holds the users, or "
                f"--data.user_column {sessions.name!r} if the log has none."
            )
