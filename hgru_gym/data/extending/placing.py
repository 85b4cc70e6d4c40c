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
    """Return the rows of `new` that are not rows of `old`, with two more columns.

    `joins` is the old session that the row continues, if any. `after` is the old row of the
    same time that it follows, if the new log shows one. `untyped` is the code for no type.
    """
    end = old.select(pl.max("time")).item()
    old = old.with_row_index("match").filter(pl.col("user").is_in(new["user"].unique().implode()))
    new = _with_matches(new, old, [*_EVENT, "type"])
    # An event that was observed has no type, and is the same as a typed one in a later export.
    free = old.filter(~pl.col("match").is_in(new["match"].implode()))
    if (new["type"] != untyped).any():
        free = free.filter(type=untyped)
    lacking = new["match"].is_null()
    matches = _with_matches(new.filter(lacking).drop("match"), free, list(_EVENT))["match"]
    new = new.with_columns(new["match"].scatter(lacking.arg_true(), matches))

    new = new.join(old.select("match", joins="session"), "match", "left", maintain_order="left")
    new = new.with_columns(
        pl.col("joins").forward_fill().backward_fill().over("session"),
        after=pl.col("match").forward_fill().over("session", "time"),
    )
    near = _continued(old, new, by_id, idle_minutes * 60 * SECOND)
    new = new.filter(pl.col("match").is_null()).join(near, "session", "left", maintain_order="left")
    new = new.with_columns(joins=pl.coalesce("joins", "near")).drop("match", "near")
    return new.filter((new["time"] > end) | ~_was_merged(old, new))


def _was_merged(old: pl.DataFrame, new: pl.DataFrame) -> pl.Series:
    """Return which new rows were merged into an old choice when the log was prepared.

    Such a row follows a merged choice of its item, with no old event between their times.
    """
    old = old.select("item", "time", "type", "outcome", joins="session", at="time").sort("time")
    choices = old.filter(pl.col("outcome") != pl.col("type")).select("joins", "item", choice="at")
    rows = new.select("joins", "item", "time").with_row_index().sort("time")
    options: dict = {"left_on": "time", "check_sortedness": False}
    rows = rows.join_asof(choices, right_on="choice", by=["joins", "item"], **options).join_asof(
        old["joins", "at"], right_on="at", by="joins", allow_exact_matches=False, **options
    )
    is_merged = pl.col("choice") >= pl.coalesce("at", "choice")
    return rows.sort("index").select(is_merged.fill_null(False)).to_series()


def _with_matches(new: pl.DataFrame, old: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    """Match the nth new row with a key to the nth old one, so that true repeats stay."""
    old = old.filter(pl.col("time") >= new["time"].min()) if len(new) else old.clear()
    nth = pl.int_range(pl.len()).over(key).alias("nth")
    matches = old.select(*key, nth, "match")
    return (
        new.with_columns(nth)
        .join(matches, [*key, "nth"], "left", maintain_order="left")
        .drop("nth")
    )


def _continued(old: pl.DataFrame, new: pl.DataFrame, by_id: bool, idle: float) -> pl.DataFrame:
    """Pair each new `session` that shares no event with an old one `near` it in time, if any."""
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
        # already continued it, this is not that session.
        shown = new["joins"].drop_nulls().implode()
        pairs = pairs.filter(~pl.col("near").is_in(shown), pl.col("near").is_first_distinct())
    return pairs.select("session", "near")
