"""Shorthands for the tests of reading."""

from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest

from hgru_gym.data.extend import extend, split_bounds
from hgru_gym.data.ledger import Ledger
from hgru_gym.data.new_events import NO_EVENTS, read_new_log
from hgru_gym.data.prepare import prepare
from hgru_gym.data.reading.events import read_events
from hgru_gym.data.rules import EventRules
from hgru_gym.data.settings import FILTERS, DataSettings
from hgru_gym.errors import InputError

# Under this split, even a log of one session is prepared, and keeps all its rows.
UNFILTERED = dict.fromkeys(FILTERS, 1) | {"split": "last-session"}


def shop(users=6, days=5) -> pl.DataFrame:
    """A log in time order, in which each user has a session of four events every third day."""
    rows = [
        (str(101 + user), str(500 + (user + 3 * day + step**2) % 11), time, f"s{user}-{day}")
        for day in range(days)
        for user in range(users)
        for step in range(4)
        for time in [1_704_272_875 + 3 * 86_400 * day + 3607 * user + 67 * step]
    ]
    return pl.DataFrame(rows, ["user", "item", "time", "session"], orient="row")


def spelled(pattern: str) -> pl.Expr:
    return pl.from_epoch("time").dt.strftime(pattern)


def read(source, **settings) -> list[tuple[str, str, float]]:
    """The (user, item, epoch seconds) of each usable row."""
    events = read_events(source, DataSettings(**settings), Ledger())
    users, items = (events.names[role].gather(events[role]) for role in ("user", "item"))
    return list(zip(users, items, events["time"] / 1e6, strict=True))


def unfiltered(source, **settings):
    return prepare(source, DataSettings(**UNFILTERED | settings))


def sessions_of(source, **settings) -> list[tuple[str, list[str]]]:
    """The (user, items) of each session, with no filters."""
    log, _ = unfiltered(source, **settings)
    return [
        (log.user_ids[user], [log.item_ids[item] for item in log.session_items(session)])
        for session, user in enumerate(log.session_users)
    ]


def notices(source, **settings) -> str:
    return " ".join(unfiltered(source, **settings)[1]["notices"])


def refusal(source, **settings) -> str:
    with pytest.raises(InputError) as error:
        unfiltered(source, **settings)
    assert "\n" not in str(error.value)
    return str(error.value)


def epoch(*fields: int) -> float:
    return datetime(*fields, tzinfo=UTC).timestamp()


def extended(log, source, settings=None, bounds=None, ledger=None):
    """The log with `source` added, as an update does it, and the mask of its new events."""
    rules, ledger = EventRules(settings or DataSettings()), ledger or Ledger(is_update=True)
    new = NO_EVENTS
    if source is not None:
        new = read_new_log(source, rules.settings, ledger, log.times.max())
    known_items, unlearnt = log.learnt("train")[0].n_items, np.zeros(len(log.items), bool)
    return extend(log, unlearnt, new, rules, known_items, bounds or split_bounds(log), ledger)
