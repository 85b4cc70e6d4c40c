"""Finds which new events a run's log already holds, and the sessions that the others continue.

Both logs are frames with the columns of `new_events.SCHEMA`. The old one also has each event's
`row` number and `outcome`.
"""

import polars as pl

from hgru_gym.data.rules import SAME_EVENT_GAP, same_choice

_TIME, _TYPE = pl.col("time"), pl.col("type")


def match_events(
    old: pl.DataFrame, new: pl.DataFrame, idle_gap: int
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the old events, with the types and values that `new` gives them, and the new ones.

    Each new event gains `old_session`, the session that it continues, and `row`, the old event
    that it follows if their times tie. Either may be null.
    """
    end = pl.lit(old["time"].max())
    nearby = old.filter(pl.col("user").is_in(new["user"].unique().implode()))
    details = nearby.select("row", pl.col("session", "time", "type", "outcome").name.prefix("old_"))
    new = new.with_columns(item_run=pl.struct("session", "item").rle_id())
    merges = same_choice(_TYPE, _TYPE.shift(), _TYPE.first()).over("item_run")
    new = new.with_columns(merges=merges.fill_null(False))
    new = new.with_columns(row=_same_events(nearby, new))
    new = new.join(details, "row", "left", maintain_order="left")
    learnt = new.drop_nulls("row").select(
        "row",
        "value",
        type=pl.when(old_type="").then("type"),
        outcome=pl.when(old_outcome="").then("type"),
    )
    new = new.with_columns(
        pl.col("old_session").forward_fill().backward_fill().over("session"),
        is_known=pl.col("row").is_not_null()
        | _was_merged(new, end)
        | _ends_a_choice(nearby, new, end),
        row=pl.coalesce(pl.col("row").forward_fill(), pl.col("row").backward_fill() - 1).over(
            "session"
        ),
        # Another route's clock must not put an event before the one that it follows.
        time=pl.max_horizontal(_TIME, pl.col("old_time").forward_fill().over("session")),
    )
    new = new.update(_continued_sessions(nearby, new, idle_gap), on="session")
    return old.update(learnt, on="row"), new.filter(is_known=False)


def _same_events(old: pl.DataFrame, new: pl.DataFrame) -> pl.Series:
    """Return the old row that each new event is a copy of, or null.

    A burst is a user's events on one item that are each within `SAME_EVENT_GAP` of the one before.
    In a burst, the nth new event of a type is the nth old one, so true repeats stay. Of those that
    are left, an event with no type matches any other.
    """
    first, last = new.select(pl.min("time") - SAME_EVENT_GAP, last=pl.max("time") + SAME_EVENT_GAP)
    old = old.filter(_TIME.is_between(first, last, closed="none"))
    key = ["user", "item", "time", "type"]
    both = pl.concat(
        [old.select(*key, "row"), new.select(*key, "merges").with_row_index("copy")], how="diagonal"
    )
    both = both.sort(pl.col("user", "item").to_physical(), "time", maintain_order=True)
    both = both.with_columns(burst=(_TIME.diff().fill_null(0) >= SAME_EVENT_GAP).cum_sum())

    rows = pl.repeat(None, len(new), dtype=pl.Int64, eager=True)
    is_old, is_untyped = pl.col("row").is_not_null(), _TYPE == ""
    for may_match, by_type in (
        (True, ["type"]),
        (is_untyped | ~is_old, []),
        (is_untyped | is_old, []),
    ):
        key = ["user", "item", "burst", *by_type]
        # In a log with types, an event that merges into the one before it has no row to match.
        pairs = (
            both.filter(may_match)
            .sort("merges" if by_type else "burst", maintain_order=True)
            .group_by(*key, nth=pl.int_range(pl.len()).over(*key, is_old))
            .agg(pl.max("row", "copy"))
            .drop_nulls()
        )
        rows.scatter(pairs["copy"], pairs["row"])
        for side in ("row", "copy"):
            both = both.join(pairs, side, "anti", maintain_order="left")
    return rows


def _was_merged(new: pl.DataFrame, end: pl.Expr) -> pl.Series:
    """Return which new events were merged into an old choice, and so have no row of their own.

    The log, which runs to `end`, keeps only a choice's first and last type. A step after that
    last one, such as a purchase that only the new log has, is new.
    """
    first_type, outcome = pl.col("old_type"), pl.col("old_outcome")
    # Each event gets the details of the latest merged choice in its run of one item.
    new = new.with_columns(
        pl.when(outcome != first_type).then(pl.col("row", "old_type", "old_outcome")).name.keep(),
    ).with_columns(pl.col("row", "old_type", "old_outcome").forward_fill().over("item_run"))
    is_outcome, is_late = outcome == _TYPE, end >= _TIME
    leads_to_outcome = is_outcome.cum_sum(reverse=True).over("row") > 0
    is_known_step = leads_to_outcome | (is_late & ~is_outcome.any().over("row"))
    is_known_repeat = is_late | pl.col("merges")
    is_step = (first_type != _TYPE) & (_TYPE != "")
    is_known = pl.when(is_step).then(is_known_step).otherwise(is_known_repeat)
    return new.select(pl.col("row").is_not_null() & is_known).to_series()


def _ends_a_choice(old: pl.DataFrame, new: pl.DataFrame, end: pl.Expr) -> pl.Series:
    """Return which new events are the rest of a merged choice that starts before the new log."""
    before = old.sort("time", maintain_order=True)["user", "item", "time", "type", "outcome"]
    rows = new.with_row_index().sort("time")
    rows = rows.join_asof(
        before, on="time", by="user", allow_exact_matches=False, check_sortedness=False
    )
    first_type, outcome = pl.col("type_right"), pl.col("outcome")
    is_rest = pl.all_horizontal(
        end >= _TIME,
        pl.col("item") == pl.col("item_right"),
        outcome != first_type,
        (first_type == _TYPE) | (outcome == _TYPE),
        pl.col("item_run") == pl.first("item_run").over("session"),
    )
    return rows.sort("index").select(is_rest.fill_null(False)).to_series()


def _continued_sessions(old: pl.DataFrame, new: pl.DataFrame, idle_gap: int) -> pl.DataFrame:
    """Pair each new `session` that shares no event with an old one with any within an idle gap."""
    span = pl.first("user"), pl.min("time").alias("start"), pl.max("time").alias("end")
    olds = old.group_by(old_session="session").agg(*span).sort("start", "old_session")
    news = new.filter(pl.col("old_session").is_null()).group_by("session", "has_session_id")
    has_id, old_session = pl.col("has_session_id"), pl.col("old_session")
    # A prepared log keeps no session ids. If the new one has a session under another id, or has
    # already continued it, then this is not that session.
    is_free = ~old_session.is_in(new["old_session"].implode()) & old_session.is_first_distinct()
    return (
        news.agg(*span)
        .with_columns(reach=pl.when(has_id).then("start").otherwise(pl.col("end") + idle_gap))
        .sort("reach", "session")
        .join_asof(olds, left_on="reach", right_on="start", by="user", check_sortedness=False)
        .filter(pl.col("start") - pl.col("end_right") <= idle_gap)
        .filter(is_free | ~has_id)
        .select("session", "old_session")
    )
