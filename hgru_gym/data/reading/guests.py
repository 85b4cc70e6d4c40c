"""Rows that belong to no one person: those of guests, and those of logs with no users."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from hgru_gym.data.blocks import take, tally
from hgru_gym.data.reading.ids import Ids
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError

PLACEHOLDER = (
    r"(?i)^[(<\[]?(-1|guest|anon|anonymous|unknown|undefined|none|null|nil|not[ _]set"
    r"|(not[ _]logged[ _]in)|logged[ _]out|-|0{8}(-0+)+)([ _]?user)?[)>\]]?$"
)
ZERO = r"^0+$"  # as often the first real user as a placeholder
# An id stands out if it has this many events, among this many users, and so many times the next's.
MANY_EVENTS, MANY_USERS, ZERO_RATIO, OTHER_RATIO = 50, 5, 5, 10
LARGE_SHARE = 0.25  # of the log, which an ordinary id must also hold


def find_guests(users: np.ndarray, names: pl.Series, settings: DataSettings) -> np.ndarray:
    """Whether each of `names` stands for many people."""
    if settings.guest_ids is not None:
        return names.is_in([str(name) for name in settings.guest_ids]).to_numpy()
    is_guest = names.str.contains(PLACEHOLDER).to_numpy(writable=True)
    events = tally(users, len(names)) * ~is_guest
    if np.count_nonzero(events) < MANY_USERS:
        return is_guest
    top = int(events.argmax())
    second, most = np.partition(events, -2)[-2:]
    if most < MANY_EVENTS:
        return is_guest
    if names.str.contains(ZERO)[top] and most >= ZERO_RATIO * second:
        is_guest[top] = True
    elif most >= OTHER_RATIO * second and most >= LARGE_SHARE * len(users):
        listed = ", ".join(f'"{name}"' for name in [names[top], *names.filter(is_guest)])
        raise InputError(
            f"The user {names[top]!r} has {most / len(users):.0%} of the events, "
            f"{most // second} times as many as the next: pass --data.guest_ids '[{listed}]' if "
            "the id stands for many people, or --data.guest_ids '[]' if it is one person's."
        )
    return is_guest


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
