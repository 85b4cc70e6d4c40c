"""From a user's log to a `Log`: sessions, filters and splits."""

from dataclasses import asdict
from typing import Any

import numpy as np

from hgru_gym.data.blocks import count_used, take
from hgru_gym.data.catalogue import read_catalogue, with_catalogue
from hgru_gym.data.ledger import Ledger
from hgru_gym.data.log import Log, Split, offsets
from hgru_gym.data.ordering import break_ties, merge_choices, number_types_by_arrival
from hgru_gym.data.reading.dates import SECOND
from hgru_gym.data.reading.events import read_events
from hgru_gym.data.reading.source import Source
from hgru_gym.data.sessions import Sessions, cut_sessions
from hgru_gym.data.settings import DataSettings
from hgru_gym.data.splits import count_learners, pass_filters, split_by_time, split_by_user
from hgru_gym.errors import require

MAX_ITEMS = 5_000_000


def prepare(
    source: Source, settings: DataSettings, items: "Source | None" = None
) -> tuple[Log, dict[str, Any]]:
    """Return the prepared log, and the counts for `data.json`.

    Args:
        source: A file, a folder of parts, or a polars or pandas frame.
        settings: How to read, filter and split it.
        items: A catalogue, in any of the same forms: item ids with their details.

    Raises:
        InputError: If the log cannot be read without guessing, or nothing is left of it.

    Examples:
        ```python
        from hgru_gym.data.prepare import prepare
        from hgru_gym.data.settings import DataSettings

        log, counts = prepare("clicks.csv", DataSettings(), items="products.csv")
        print(log.n_users, log.n_items, counts["notices"])
        ```
    """
    ledger = Ledger()
    catalogue = [] if items is None else read_catalogue(items, settings, ledger)
    with ledger.explaining():
        sessions = cut_sessions(read_events(source, settings, ledger), settings, ledger)
        if settings.split == "time":
            sessions, splits = split_by_time(sessions, settings.test_share, ledger)
            if "type" in sessions.columns:  # after the cuts, so that no outcome crosses one
                sessions = merge_choices(number_types_by_arrival(sessions), ledger)
            sessions = break_ties(sessions, settings, ledger)
            learners = sessions.columns["learners"] = count_learners(sessions, splits, settings)
            # No event after a cut may change the order of the items that are learnt before it.
            first, learnt = (sessions.support_of(learners > least) for least in (1, 0))
            order = np.lexsort((sessions.first_times("item"), -learnt * (first == 0), -first))
        else:
            sessions = sessions.keep_events(pass_filters(sessions, settings, ledger))
            sessions = break_ties(sessions, settings, ledger)
            splits, learnt = split_by_user(sessions), sessions.support
        in_test = sessions.support_of(np.repeat(splits == Split.TEST, sessions.lengths))
        in_training = sessions.support - in_test
        if settings.split != "time":
            order = np.argsort(-in_training, kind="stable")
        order = order[sessions.support[order] > 0]
        log = with_catalogue(build_log(sessions, splits, order, learnt), catalogue, ledger)
        return log, counts_of(log, in_training[order] > 0, ledger)


def build_log(sessions: Sessions, splits: np.ndarray, items: np.ndarray, learnt: np.ndarray) -> Log:
    """Return the sessions as a `Log`, whose items are numbered in the order of `items`.

    `learnt` counts the events of each item that pass the filters.
    """
    require(
        (size := count_used(learnt)) <= MAX_ITEMS,
        f"{size:,} items pass the filters, past the limit of {MAX_ITEMS:,}: "
        "raise --data.min_item_events.",
    )
    numbers = np.empty(len(learnt), np.int32)
    numbers[items] = np.arange(len(items))
    user_sessions = np.bincount(sessions.users)
    users = np.flatnonzero(user_sessions)
    column, names = sessions.columns.get, sessions.names
    return Log(
        items=take(numbers, sessions["item"]),
        session_offsets=offsets(sessions.lengths),
        user_offsets=offsets(user_sessions[users]),
        session_splits=splits,
        session_times=sessions.starts / SECOND,
        user_ids=names["user"].gather(users).to_list(),
        item_ids=names["item"].gather(items).to_list(),
        event_times=column("time"),
        event_learners=column("learners"),
        type_names=names["type"].to_list() if "type" in sessions.columns else None,
        event_types=column("type"),
        event_outcomes=column("outcome", column("type")),
        event_values=column("value"),
    )


def counts_of(log: Log, seen: np.ndarray, ledger: Ledger) -> dict[str, Any]:
    """Return the contents of `data.json`. `seen` marks the items of the training sessions."""
    splits = {}
    for split in Split:
        targets = log.session_lengths[log.session_splits == split] - 1
        splits[split.name.lower()] = {"sessions": len(targets), "targets": int(targets.sum())}
    test_targets = log.items[log.targets(log.sessions("test"))]
    return {
        "users": log.n_users,
        "items": log.n_logged_items,
        "sessions": len(log.session_lengths),
        "events": len(log.items),
        **asdict(ledger),
        "splits": splits,
        "unseen_test_targets": count_used(~seen[test_targets]),
    }
