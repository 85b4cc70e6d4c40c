"""Checks on each part's events: that none is read twice, and which way they run."""

import numpy as np
import polars as pl

from hgru_gym.data.ledger import Ledger
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError

TELLING_EVENTS = 10  # fewer may recur in another part by chance
SAMPLE_RUNS, RUN_ROWS = 50, 1000  # the stretches of a part that show its direction
MAX_REPETITIONS = 10  # how many copies of itself a log is searched for
MIN_FALLS, FALLS_PER_RISE = 3, 20


def find_copies(table: pl.DataFrame) -> pl.Series:
    """Return which rows are in a part that has exactly the events of an earlier one.

    Raises:
        InputError: If parts share more events than the log's own repeats explain.
    """
    roles = [role for role in ("user", "item", "time", "session", "event") if role in table]
    events = table.select("part", key=pl.struct(roles).hash())
    digests = events.group_by("part", maintain_order=True).agg(
        pl.len(), (pl.col("key") // 2**32).sum()
    )
    originals = digests.unique(["len", "key"], keep="first")["part"]
    is_original = table["part"].is_in(originals.implode())
    _refuse_overlap(events.filter(is_original))
    return ~is_original


def find_repetitions(table: pl.DataFrame) -> pl.Series:
    """Return which rows repeat all those before, as when an export is appended to itself."""
    for copies in range(MAX_REPETITIONS, 1, -1):
        size, rest = divmod(len(table), copies)
        if rest or size < TELLING_EVENTS or table.row(0) != table.row(size):
            continue
        if table[size:].equals(table[:-size]) and table["time"][:size].n_unique() > 1:
            return pl.int_range(len(table), eager=True) >= size
    return pl.repeat(False, len(table), eager=True)


def _refuse_overlap(events: pl.DataFrame) -> None:
    keys = np.sort(events["key"].to_numpy())
    repeated = pl.Series(keys[1:][keys[1:] == keys[:-1]])
    recurring = events.filter(pl.col("key").is_in(repeated.implode()))
    distinct = recurring.unique(maintain_order=True)
    shared = distinct.filter(pl.col("key").is_duplicated())
    across = len(shared) - shared["key"].n_unique()
    if across < TELLING_EVENTS // 2:
        return
    # Had the log's own repeats been dealt out at random, a share would have stayed together.
    is_excessive = across > 2 * shared["part"].n_unique() * (len(recurring) - len(distinct))
    is_contained = pl.col("key").is_in(shared["key"].implode()).all() & (pl.len() >= TELLING_EVENTS)
    if is_excessive or events.group_by("part").agg(is_contained)["key"].any():
        one, other, *_ = shared.filter(key=shared["key"][0])["part"]
        raise InputError(
            f"{across:,} events are in several parts, such as {one!r} and {other!r}, and would be "
            "read twice: remove the overlap or, if they are different events, join the parts into "
            "one file."
        )


def oldest_first(table: pl.DataFrame, settings: DataSettings, ledger: Ledger) -> pl.DataFrame:
    """Reverse each part that runs newest first, so that its tied events run forwards too."""
    parts = table.partition_by("part") if "part" in table else [table]
    backwards = [
        _is_newest_first(part) if settings.newest_first is None else settings.newest_first
        for part in parts
    ]
    if not any(backwards):
        return table
    ledger.notice(
        "Rows that run newest first are read from the end, so that tied events are too; "
        "--data.newest_first false keeps the file's order."
    )
    parts = [part.reverse() if turn else part for part, turn in zip(parts, backwards, strict=True)]
    return pl.concat(parts[::-1] if all(backwards) and _is_newest_first(table) else parts)


def _is_newest_first(part: pl.DataFrame) -> bool:
    """Return whether times nearly always fall: for each user or, failing that, in the file."""
    starts = range(0, len(part), max(len(part) // SAMPLE_RUNS, RUN_ROWS))
    sample = pl.concat([part.slice(start, RUN_ROWS)["user", "time"] for start in starts])
    for step in (pl.col("time").diff().over("user"), pl.col("time").diff()):
        falls, rises = sample.select(falls=step < 0, rises=step > 0).sum().row(0)
        if falls + rises >= MIN_FALLS:
            return falls > FALLS_PER_RISE * rises
    return False
