"""Which events of a new log a prepared one lacks, and the session that each belongs to.

Both logs are frames with a row for each event: `user`, `item`, `time`, `type` and `session`. The
old one has `outcome` too.
"""

import polars as pl

from hgru_gym.data.reading.dates import SECOND

_EVENT = ("user", "item", "time")


def place(
    old: pl.DataFrame, new: pl.DataFrame, by_id: bool, idle_minutes: float, untyped: int
) -> pl.DataFrame:
    """The rows of `new` that are not rows of `old`, with two more columns.

    `joins` is the old session that the row goes on with, if any. `after` is the old row of the
    same time that it follows, if the new log shows one. `untyped` is the code for no type.
    """
    end = old.select(pl.max("time")).item()
    old = old.with_row_index("twin").filter(pl.col("user").is_in(new["user"].unique().implode()))
    new = _with_twins(new, old, [*_EVENT, "type"])
    # An event that was observed has no type, and is the same as a typed one in a later export.
    free = old.filter(~pl.col("twin").is_in(new["twin"].implode()))
    if (new["type"] != untyped).any():
        free = free.filter(type=untyped)
    lacking = new["twin"].is_null()
    twins = _with_twins(new.filter(lacking).drop("twin"), free, list(_EVENT))["twin"]
    new = new.with_columns(new["twin"].scatter(lacking.arg_true(), twins))

    new = new.join(old.select("twin", joins="session"), "twin", "left", maintain_order="left")
    new = new.with_columns(
        pl.col("joins").forward_fill().backward_fill().over("session"),
        after=pl.col("twin").forward_fill().over("session", "time"),
    )
    near = _continued(old, new, by_id, idle_minutes * 60 * SECOND)
    new = new.filter(pl.col("twin").is_null()).join(near, "session", "left", maintain_order="left")
    new = new.with_columns(joins=pl.coalesce("joins", "near")).drop("twin", "near")
    return new.filter((new["time"] > end) | ~_was_merged(old, new))


def _was_merged(old: pl.DataFrame, new: pl.DataFrame) -> pl.Series:
    """Whether each row follows an old choice of its item that took in other rows, with no old
    event between their times."""
    old = old.select("item", "time", "type", "outcome", joins="session", at="time").sort("time")
    choices = old.filter(pl.col("outcome") != pl.col("type")).select("joins", "item", choice="at")
    rows = new.select("joins", "item", "time").with_row_index().sort("time")
    options: dict = {"left_on": "time", "check_sortedness": False}
    rows = rows.join_asof(choices, right_on="choice", by=["joins", "item"], **options).join_asof(
        old["joins", "at"], right_on="at", by="joins", allow_exact_matches=False, **options
    )
    is_merged = pl.col("choice") >= pl.coalesce("at", "choice")
    return rows.sort("index").select(is_merged.fill_null(False)).to_series()


def _with_twins(new: pl.DataFrame, old: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    """The nth new row with a key is the nth old one, so that true repeats stay."""
    old = old.filter(pl.col("time") >= new["time"].min()) if len(new) else old.clear()
    nth = pl.int_range(pl.len()).over(key).alias("nth")
    twins = old.select(*key, nth, "twin")
    return (
        new.with_columns(nth).join(twins, [*key, "nth"], "left", maintain_order="left").drop("nth")
    )


def _continued(old: pl.DataFrame, new: pl.DataFrame, by_id: bool, idle: float) -> pl.DataFrame:
    """For each new `session` that shares no event: the old one `near` it, with no idle gap."""
    span = pl.first("user"), pl.min("time").alias("start"), pl.max("time").alias("end")
    olds = old.group_by(near="session").agg(*span).sort("start", "near")
    news = new.filter(pl.col("joins").is_null()).group_by("session").agg(*span)
    reach = pl.col("start") if by_id else pl.col("end") + int(min(idle, 2**62))
    pairs = (
        news.with_columns(reach=reach)
        .sort("reach", "session")
        .join_asof(olds, left_on="reach", right_on="start", by="user", check_sortedness=False)
        .filter(pl.col("start") - pl.col("end_right") <= idle)
    )
    if by_id:
        # A prepared log keeps no session ids. If the new one has a session under another id, or
        # already went on with it, this is not that session.
        shown = new["joins"].drop_nulls().implode()
        pairs = pairs.filter(~pl.col("near").is_in(shown), pl.col("near").is_first_distinct())
    return pairs.select("session", "near")
