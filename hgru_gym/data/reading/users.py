"""Who the user of each row is, where its id is empty or stands for many people."""

import json
from collections.abc import Mapping

import numpy as np
import polars as pl

from hgru_gym.data.blocks import count_used, tally
from hgru_gym.data.ledger import Ledger
from hgru_gym.data.reading.dates import DAY
from hgru_gym.data.reading.ids import MANY_EVENTS, MISSING, Ids, encode, find_fillers
from hgru_gym.data.rules import GUEST
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError

# Up to three ids are outliers if each has ten times the events of the next user. They are
# refused if they hold a tenth of the log, beside at least four other users.
MAX_OUTLIERS, OUTLIER_RATIO, LARGE_SHARE, MIN_OTHER_USERS = 3, 10, 0.1, 4
MAX_DEVICE_USERS = 3  # an id that more users share is a kiosk, or a kind of device


def find_guests(
    codes: np.ndarray, names: pl.Series, settings: DataSettings, ledger: Ledger
) -> np.ndarray:
    """Return which user ids stand for many people, or refuse an id that is in doubt."""
    if settings.guest_ids is not None:
        return names.is_in(list(map(str, settings.guest_ids))).to_numpy()
    fillers = ledger.fillers.setdefault("user", find_fillers(codes, names))
    is_guest = (names.str.contains(GUEST) | names.is_in(fillers)).to_numpy()
    if ledger.is_update:  # any one busy user may dominate a day
        return is_guest
    counts = tally(codes, len(names)) * ~is_guest
    busiest = np.argsort(-counts, kind="stable")
    for size in range(1, min(MAX_OUTLIERS, count_used(counts) - MIN_OTHER_USERS) + 1):
        least, following = counts[busiest[size - 1 : size + 1]]
        share = counts[busiest[:size]].sum() / len(codes)
        if least >= max(MANY_EVENTS, OUTLIER_RATIO * following) and share >= LARGE_SHARE:
            outliers = names.gather(busiest[:size]).to_list()
            guests = names.filter(is_guest).to_list()
            raise InputError(
                f"The user {' or '.join(map(repr, outliers))} has {share:.0%} of the events, "
                f"{least // following} times as many as the next: pass --data.guest_ids "
                f"'{json.dumps(outliers + guests)}' if it stands for many people, or "
                f"--data.guest_ids '{json.dumps(guests)}' if not."
            )
    return is_guest


def identify_users(
    table: pl.DataFrame, names: Mapping[str, pl.Series], settings: DataSettings, ledger: Ledger
) -> Ids:
    """Return each row's user, or MISSING where nothing tells one visitor from another.

    An anonymous row goes to the first that exists of: the only user who logged in during its
    session or on its device; the device itself; a guest with that one session.

    Args:
        table: The `time` of each row, and its codes for the `user` and any `session` and `device`.
        names: The ids that each of those columns indexes.
    """
    codes = table["user"].to_numpy()
    is_guest = find_guests(codes, names["user"], settings, ledger)
    if not (is_guest.any() or MISSING in codes):
        return Ids(codes, names["user"])
    rows = table.select(
        "time",
        anonymous=np.append(is_guest, True)[codes],
        **{
            role: names[role].gather(table[role].replace(MISSING, None))
            if role in table
            else pl.lit(None, pl.String)
            for role in ("user", "session", "device")
        },
    )
    user, session, device = pl.col("user"), pl.col("session"), pl.col("device")
    known = pl.when(~pl.col("anonymous")).then(user)
    known_users = known.n_unique() - 1  # in a group with an anonymous row, null is a value too
    only_user = pl.when(known_users == 1).then(known.max())
    # A session id that spans more than a day is shared by many visits.
    is_visit = pl.max("time") - pl.min("time") <= DAY
    login = pl.coalesce(
        pl.when(session.is_not_null(), is_visit.over(session, device)).then(
            only_user.over(session, device)
        ),
        pl.when(device.is_not_null()).then(only_user.over(device)),
    )
    distinct = pl.when(device.is_in(names["user"].implode())).then("device/" + device)
    own_device = pl.when(known_users.over(device) <= MAX_DEVICE_USERS).then(
        distinct.otherwise(device)
    )
    guest = pl.when(is_visit.over(user, session)).then(user.fill_null("guest") + "/" + session)
    choices = {
        "go to the one user who logged in during their session or on their device": login,
        "have their device id as the user": own_device,
        "are guests': each of their sessions is a user with no past": guest,
    }
    found = rows.select(known).to_series()
    for outcome, choice in rows.select(**choices).to_dict().items():
        if count := choice.filter(found.is_null()).count():
            ledger.notice(f"{count:,} rows with no user, or with a guest's id, {outcome}.")
        found = found.fill_null(choice)
    return encode(found)
