"""The order of a session's events: breaking ties, and merging the rows of one choice."""

from dataclasses import replace

import numpy as np
import polars as pl

from hgru_gym.data.ledger import Ledger
from hgru_gym.data.rules import same_choice
from hgru_gym.data.sessions import Sessions, stable_order
from hgru_gym.data.settings import DataSettings

SAMPLE_EVENTS = 50_000
# A sort explains nearly every pair of items: 99.8% on Tmall. Real habits explain fewer: 66% in
# Online Retail's invoices, and 93% among music plays.
SORTED_SHARE = 0.98
# A rule must hold in this many sessions. One customer's repeated order makes pairs recur without
# any sort, so a rule of recurrence must hold for this many users, or in six times as many sessions.
MIN_WITNESSES, SESSIONS_PER_WITNESS = 15, 6
MIN_SUCCESSORS = 1.5


def break_ties(
    sessions: Sessions, settings: DataSettings, ledger: Ledger, is_new: np.ndarray | None = None
) -> Sessions:
    """Shuffle the events that share a session and a time, if a sort by item gave their order.

    The thesis's protocol keeps the file's order, unless `settings.shuffle_ties` says otherwise.
    With `is_new`, only those events are examined and moved, and what is found holds for them alone.
    """
    if settings.shuffle_ties is False:
        return sessions
    if not (settings.shuffle_ties or ledger.ties_shuffled):
        if not _are_ties_sorted(sessions if is_new is None else sessions.keep_events(is_new)):
            return sessions
        if settings.split != "time":
            ledger.notice(
                "Events with the same time are sorted by item, so their order is not the real one, "
                "and results will look better than they are; --data.shuffle_ties shuffles them."
            )
            return sessions
    ledger.ties_shuffled |= is_new is None
    ledger.notice(
        "Events with the same time are sorted by item, which is not the order in which they "
        "happened, so they are shuffled; --data.shuffle_ties false keeps the file's order."
    )
    times, starts_group = sessions["time"], sessions.changes("time")
    if is_new is not None:
        starts_group |= ~(is_new & np.roll(is_new, 1))
    # The keys are drawn in time order, so that later events cannot change earlier ones' order.
    keys = np.empty(len(times), np.int64)
    keys[np.argsort(times, kind="stable")] = np.random.default_rng(0).integers(
        2**16, size=len(times)
    )
    return sessions.reordered(stable_order(np.cumsum(starts_group), keys))


def _are_ties_sorted(sessions: Sessions) -> bool:
    """Return whether one order of the items explains the order of tied events.

    That order may be the ids', as text or as numbers, or any other that recurs, such as a hash's.
    """
    ids = sessions.names["item"].gather(sessions["item"][:SAMPLE_EVENTS])
    numbers = np.searchsorted(sessions.firsts, np.arange(len(ids)), "right") - 1
    events = pl.select(
        user=sessions.users[numbers],
        session=numbers,
        time=sessions["time"][:SAMPLE_EVENTS],
        item=ids.rank("dense").cast(pl.Int64),
        number=ids.cast(pl.Float64, strict=False),
    )
    item = pl.col("item")
    pairs = (
        events.unique(["session", "time", "item"], keep="first", maintain_order=True)
        .with_columns(
            pair=pl.struct(low=item.rolling_min(2), high=item.rolling_max(2)).hash(),
            by_text=item.diff() > 0,
            by_number=pl.col("number").diff() > 0,
        )
        .filter(pl.all_horizontal(pl.col("session", "time").diff() == 0))
    )
    # Items with a single successor, such as episodes, keep their order without any sort.
    has_choice = pairs["pair"].n_unique() >= MIN_SUCCESSORS * pairs["item"].n_unique()
    recurs = (pl.col("by_text") == pl.col("by_text").shift()) & has_choice
    ascends = pl.col("by_text", "by_number")
    rules = pairs.select(
        ascends,
        ascends.not_().name.suffix(", descending"),
        for_everyone=recurs.over("pair"),
        for_the_user=recurs.over("user", "pair"),
    )
    for rule in rules:
        users, witnesses = (pairs[role].filter(rule).n_unique() for role in ("user", "session"))
        if rule.name.startswith("for_"):
            witnesses = max(users, witnesses // SESSIONS_PER_WITNESS)
        if witnesses >= MIN_WITNESSES and rule.sum() >= SORTED_SHARE * rule.count():
            return True
    return False


def merge_choices(sessions: Sessions, ledger: Ledger) -> Sessions:
    """Merge the rows of one choice, such as a view and then a cart of the same item.

    In a run of rows of one item, a row is merged into the kept row before it if its type differs
    from the previous row's or from the run's first. The kept row records it as its outcome.
    """
    types = sessions["type"]
    rows = np.flatnonzero(~sessions.changes("item"))
    rows = rows[same_choice(types[rows], types[rows - 1], types[_before_run(rows)])]
    choices = _before_run(rows)

    is_other = types[rows] != types[choices]
    if "outcome" in sessions.columns:  # in an update, a row with no type must not erase one
        is_other &= (sessions.names["type"] != "").to_numpy()[types[rows]]
    # Of a choice's several rows, `put` writes the last one last.
    outcomes = sessions.columns.get("outcome", types).copy()
    outcomes.put(choices[is_other], types[rows[is_other]])
    sessions = sessions.with_columns(outcome=outcomes)
    if "value" in sessions.columns:
        values = sessions.columns["value"] = sessions["value"].copy()
        has_value = np.isnan(values[choices]) & ~np.isnan(values[rows])
        values.put(choices[has_value], values[rows[has_value]])
    if len(rows):
        kept = np.ones(len(types), bool)
        kept[rows] = False
        sessions = sessions.keep_events(kept)
        sessions.count("one choice for an item's types in a row", ledger)
    return sessions


def number_types_by_arrival(sessions: Sessions) -> Sessions:
    """Renumber the types by first occurrence, so that a later type changes no earlier code."""
    order = np.argsort(sessions.first_times("type"), kind="stable")
    sessions = sessions.with_columns(type=np.argsort(order).astype(np.int8)[sessions["type"]])
    return replace(sessions, names=sessions.names | {"type": sessions.names["type"][order]})


def _before_run(rows: np.ndarray) -> np.ndarray:
    """Return, for each of the ascending `rows`, the nearest earlier row that is not among them."""
    return np.maximum.accumulate(np.where(np.diff(rows, prepend=-1) > 1, rows - 1, 0))
