"""Adds new events to a prepared log, so that the models that were fitted on it still fit."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from hgru_gym.data.ledger import Ledger
from hgru_gym.data.log import Log, Split
from hgru_gym.data.matching import match_events
from hgru_gym.data.new_events import as_events, decode
from hgru_gym.data.ordering import break_ties, merge_choices
from hgru_gym.data.prepare import build_log
from hgru_gym.data.reading.columns import MAX_TYPES
from hgru_gym.data.reading.ids import encode
from hgru_gym.data.rules import SAME_EVENT_GAP, SECOND, EventRules
from hgru_gym.data.sessions import Sessions, as_sessions
from hgru_gym.data.splits import learnable
from hgru_gym.errors import require


def split_bounds(log: Log) -> list[int]:
    """Return the start of each split but the first (under the time split), then the log's end."""
    starts = log.times[log.session_offsets[:-1]]
    later = np.unique(log.session_splits)[1:] if log.is_forward else ()
    return [*(int(starts[log.session_splits == one].min()) for one in later), int(log.times.max())]


def extend(
    log: Log,
    unlearnt: np.ndarray,
    new: pl.DataFrame,
    rules: EventRules,
    known_items: int,
    bounds: Sequence[int],
    ledger: Ledger,
) -> tuple[Log, np.ndarray]:
    """Return `log` with the events that it lacks, and a mask of those that are yet to be learnt.

    The result has no catalogue, and no test sessions: those and all new ones count as `valid`.

    Args:
        log: The prepared log.
        unlearnt: A mask of the events in it that the served model has not been trained on.
        new: The events to add, as `new_events` reads them.
        rules: The run's rules. Forgotten users' events are removed, the old ones too.
        known_items: So many items keep their numbers. Those that now pass the filters come next.
        bounds: The `split_bounds` of the log as it was first prepared. Rows that were left out
            then stay out, so that a log that is given again adds nothing.
        ledger: Records the counts.
    """
    settings = rules.settings
    old, added = match_events(_as_frame(log, unlearnt), new, rules.idle_gap)
    events = pl.concat([old, _as_old_events(added, log, bounds)], how="diagonal_relaxed")
    forgotten = list(filter(rules.is_forgotten, events["user"].unique()))
    is_forgotten = events["user"].is_in(forgotten)
    ledger.skip("events of forgotten users", int(is_forgotten.sum()))
    require(not is_forgotten.all(), "Every user of the run is forgotten: make a new run.")
    sessions = _as_sessions(events.remove(is_forgotten), log)

    if not log.is_forward:
        is_later = sessions["time"] > bounds[-1]
        is_kept = ~sessions["is_new"] | is_later | learnable(sessions, settings)
        sessions = sessions.keep_events(is_kept)
    elif "type" in sessions.columns:
        sessions = merge_choices(sessions, Ledger())
    if len(new):
        sessions = break_ties(sessions, settings, ledger, sessions["is_new"])
        ledger.notice(
            f"{sessions['is_new'].sum():,} of the new log's {len(new):,} events were "
            "added. The others were in the run, or were merged or left out by its rules."
        )
    sessions.count("the run, with all that is new", ledger)

    learners, learnt = sessions.columns.pop("learners"), sessions.support
    if log.is_forward:
        sessions.columns["learners"] = np.maximum(learners, learnable(sessions, settings))
        learnt = sessions.support_of(sessions["learners"] > 0)
    numbers = np.arange(len(learnt)).clip(max=known_items)
    items = np.lexsort((sessions.first_times("item"), -learnt, numbers))
    items = items[(items < known_items) | (sessions.support[items] > 0)]
    splits = sessions["split"][sessions.firsts]
    return build_log(sessions, splits, items, learnt), sessions["unlearnt"]


def _as_frame(log: Log, unlearnt: np.ndarray) -> pl.DataFrame:
    sessions = log.session_of_event.astype(np.int64)
    return pl.select(
        row=np.arange(len(sessions)),
        user=decode(log.user_ids, log.session_users[sessions]),
        item=decode(log.item_ids, log.items),
        time=log.times,
        type=decode(log.type_names, log.event_types),
        outcome=decode(log.type_names, log.event_outcomes),
        value=pl.lit(log.event_values, pl.Float32).fill_nan(None),
        session=sessions,
        start=np.rint(log.session_times * SECOND).astype(np.int64)[sessions],
        split=np.minimum(log.session_splits, np.int8(Split.VALID))[sessions],
        learners=pl.lit(log.event_learners, pl.Int8).fill_null(0),
        unlearnt=unlearnt,
        is_new=False,
    )


def _as_old_events(added: pl.DataFrame, log: Log, bounds: Sequence[int]) -> pl.DataFrame:
    """Give new events the columns of the old ones, and drop those that a split had cut off."""
    *cuts, end = bounds
    starts = log.times[log.session_offsets[:-1]]
    limits = pl.Series([*(cut - SAME_EVENT_GAP for cut in cuts), end + 1])
    session_limits = limits.gather(np.searchsorted(cuts, starts, "right"))
    is_cut_off = added["time"].is_between(session_limits.gather(added["old_session"]), end)
    return added.remove(is_cut_off).select(
        *("row", "user", "item", "time", "type", "value"),
        outcome="type",
        session=pl.coalesce("old_session", pl.col("session") + len(starts)),
        start="time",
        split=pl.lit(Split.VALID.value, pl.Int8),
        learners=pl.lit(0, pl.Int8),
        unlearnt=True,
        is_new=True,
    )


def _as_sessions(events: pl.DataFrame, log: Log) -> Sessions:
    """Return the events in a log's order. The items and types of `log` keep their numbers."""

    def extended(names: list[str], role: str) -> pl.Series:
        later = events[role].unique(maintain_order=True)
        return pl.Series([*names, *later]).unique(maintain_order=True)

    users, user_ids = encode(events["user"])
    types = extended(log.type_names or [], "type")
    if len(types) > MAX_TYPES:  # a client's stray types must not block every update
        types = types.head(MAX_TYPES).extend_constant("", 1).unique(maintain_order=True)
    names = {"user": user_ids, "item": extended(log.item_ids, "item"), "type": types}
    codes = pl.col("type", "outcome").cast(pl.Enum(types), strict=False).to_physical()
    events = events.with_columns(
        codes.fill_null(types.index_of("") or 0).cast(pl.Int8),
        pl.min("start").over("session"),
        user=users,
    ).sort("user", "start", "session", "time", "row", nulls_last=True, maintain_order=True)
    # Within a user the splits never decrease, even if a session has come late.
    events = events.with_columns(pl.col("split").cum_min(reverse=True).over("user"))
    unused = ["type", "outcome"] if (types == "").all() else []
    unused += [] if events["value"].count() else ["value"]
    lengths = events["session"].rle().struct["len"].cast(pl.Int64).to_numpy()
    return as_sessions(as_events(events.drop("row", *unused), names), lengths)
