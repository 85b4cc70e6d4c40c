"""From a user's log to a `Log`: sessions, filters and splits."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hgru_gym.data.log import Log, Split, offsets
from hgru_gym.data.settings import DataSettings


def prepare(source: str | Path | pl.DataFrame, settings: DataSettings) -> tuple[Log, dict[str, Any]]:
    """The prepared log, and the counts for `data.json`."""
    if isinstance(source, pl.DataFrame):
        frame = source
    elif str(source).endswith(".parquet"):
        frame = pl.read_parquet(source)
    else:
        frame = pl.read_csv(source, infer_schema=False).with_columns(pl.col("time").str.to_datetime())
    if frame["time"].dtype.is_temporal():
        frame = frame.with_columns(pl.col("time").dt.epoch("ms") / 1000)
    frame = frame.with_columns(pl.col("user", "item").cast(pl.String)).sort("user", "time", maintain_order=True)
    if "session" not in frame.columns:
        gap = pl.col("time").diff() > settings.idle_minutes * 60
        frame = frame.with_columns(session=gap.fill_null(False).cum_sum())
    frame = frame.with_columns(first=pl.int_range(pl.len())).with_columns(pl.col("first").min().over("user", "session"))
    frame = frame.sort("first", maintain_order=True)
    frame = frame.filter(pl.len().over("item") >= settings.min_item_events)
    frame = frame.filter(pl.len().over("first") >= settings.min_session_events)
    frame = frame.filter(pl.col("first").n_unique().over("user") >= settings.min_user_sessions)
    sessions = frame.group_by("first", maintain_order=True).agg(pl.len(), pl.col("user", "time").first())
    users = sessions.group_by("user", maintain_order=True).len()
    counts = users["len"].to_numpy().astype(np.int64)
    user = np.repeat(np.arange(len(counts)), counts)
    number = np.arange(len(user)) - offsets(counts)[user]
    splits = np.where(user % 5 == 0, Split.VALID, Split.AGENT).astype(np.int8)
    splits[number < (counts[user] - 1) * 4 // 5] = Split.ENVIRONMENT
    splits[number == counts[user] - 1] = Split.TEST
    lengths = sessions["len"].to_numpy().astype(np.int64)
    frame = frame.with_columns(trains=np.repeat(splits != Split.TEST, lengths))
    ids = frame.group_by("item").agg(pl.col("trains").sum()).sort("trains", "item", descending=[True, False])["item"]
    log = Log(
        frame["item"].cast(pl.Enum(ids)).to_physical().to_numpy().astype(np.int32),
        offsets(lengths),
        offsets(counts),
        splits,
        sessions["time"].to_numpy().astype(np.float64),
        users["user"].to_list(),
        ids.to_list(),
    )
    return log, {"users": log.n_users, "items": log.n_items, "sessions": len(lengths), "events": len(log.items), "steps": [], "notices": []}
