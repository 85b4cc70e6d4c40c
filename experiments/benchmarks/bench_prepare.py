"""Times `prepare` against the same steps in pandas, on a synthetic log of Tianchi's shape.

Each side runs in a process of its own, from the CSV file to the flat arrays. Both keep ids as
text, as they must for "007" and "7" to differ, both keep each event's time and type, and both must
give the same result under the `last-session` split. The default split is timed alone.
"""

import argparse
import hashlib
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

# Tianchi's user_log_format1.csv
ROWS, USERS, ITEMS, DAYS = 54_925_330, 424_170, 1_090_390, 186
USERS_PER_BLOCK = 10_000


def write_log(path: Path, rows: int, seed: int) -> None:
    """Write a log whose rows are grouped by user, with the days mixed, as in the real file."""
    import polars as pl

    generator = np.random.default_rng(seed)
    n_users, n_items = (max(count * rows // ROWS, 1) for count in (USERS, ITEMS))
    activity = generator.lognormal(size=n_users)
    user_rows = generator.multinomial(rows, activity / activity.sum())
    user_ids, item_ids = generator.permutation(n_users) + 1, generator.permutation(n_items) + 1
    calendar = pl.Series(np.datetime64("2014-05-11") + np.arange(DAYS)).dt.strftime("%m%d")
    with path.open("wb") as file:
        for start in range(0, n_users, USERS_PER_BLOCK):
            block = slice(start, start + USERS_PER_BLOCK)
            users = np.repeat(user_ids[block], user_rows[block])
            items = item_ids[(generator.random(len(users)) ** 4 * n_items).astype(int)]
            visits = generator.integers(np.repeat(user_rows[block] // 8 + 1, user_rows[block]))
            columns = {
                "user_id": users,
                "item_id": items,
                "cat_id": items % 1658,
                "seller_id": items % 4995,
                "brand_id": items % 8444,
                "time_stamp": calendar.gather((users + 37 * visits) % DAYS),
                "action_type": generator.integers(4, size=len(users)),
            }
            pl.DataFrame(columns).write_csv(file, include_header=start == 0)
        os.fsync(file.fileno())  # or the first side would be timed while the disk catches up


def with_prepare(path: Path, split: Any = "last-session") -> list[np.ndarray]:
    from hgru_gym.data.prepare import prepare
    from hgru_gym.data.settings import DataSettings

    log, _ = prepare(path, DataSettings(format="tianchi", split=split))
    return [log.items, log.session_lengths, log.session_splits, log.times, log.event_types]


def with_pandas(path: Path) -> list[np.ndarray]:
    import pandas as pd

    names = {"user_id": "user", "item_id": "item", "time_stamp": "day", "action_type": "type"}
    types = {"user_id": str, "item_id": str, "time_stamp": "int16", "action_type": "category"}
    events = pd.read_csv(path, usecols=list(names), dtype=types).rename(columns=names).dropna()
    for column in ("user", "item"):
        events[column] = pd.factorize(events[column], sort=True)[0]
    events = events.sort_values(["user", "day"], kind="stable")
    events["session"] = (events["user"].diff().ne(0) | events["day"].diff().ne(0)).cumsum()
    events = events[events.groupby("item")["item"].transform("size") >= 20]
    events = events[events.groupby("session")["session"].transform("size") >= 3]
    events = events[events.groupby("user")["session"].transform("nunique") >= 5]

    sessions = events.groupby("session").agg(user=("user", "first"), length=("user", "size"))
    users = sessions.groupby("user")
    number, training = users.cumcount(), users["user"].transform("size") - 1
    splits = np.select(
        [number == training, number < training * 4 // 5, users.ngroup() % 5 == 0], [3, 0, 2], 1
    )
    events["trains"] = np.repeat(splits != 3, sessions["length"])
    support = events.groupby("item")["trains"].sum().sort_values(ascending=False, kind="stable")
    codes, days = pd.factorize(events["day"])
    calendar = pd.to_datetime(20_000_000 + days.astype(int), format="%Y%m%d").as_unit("us")
    return [
        support.index.get_indexer(events["item"]),
        sessions["length"].to_numpy(),
        splits,
        calendar.asi8[codes],
        events["type"].cat.codes.to_numpy(),
    ]


@dataclass(frozen=True)
class Measurement:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    digest: str

    def __str__(self) -> str:
        peak = self.peak_bytes / 1e9
        return f"{self.seconds:6.1f} s, {self.cpu_seconds:6.1f} s of CPU, peak {peak:5.2f} GB"


def measure(side: Callable[[Path], list[np.ndarray]], path: Path) -> Measurement:
    start, cpu_start = time.perf_counter(), time.process_time()
    arrays = side(path)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    digest = hashlib.sha256(np.concatenate(arrays, dtype=np.int64).data).hexdigest()
    return Measurement(
        seconds, cpu_seconds, peak * (1 if sys.platform == "darwin" else 1024), digest
    )


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--skip-pandas", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "user_log_format1.csv"
        in_new_process(write_log, path, arguments.rows, arguments.seed)
        print(f"{arguments.rows:,} rows, {path.stat().st_size / 1e9:.2f} GB of CSV")
        forward = in_new_process(measure, partial(with_prepare, split="time"), path)
        print(f"prepare, time         {forward}", flush=True)
        ours = in_new_process(measure, with_prepare, path)
        print(f"prepare, last-session {ours}", flush=True)
        if not arguments.skip_pandas:
            theirs = in_new_process(measure, with_pandas, path)
            print(f"pandas,  last-session {theirs}")
            if ours.digest != theirs.digest:
                sys.exit("The two results differ.")
            print(f"prepare is {theirs.seconds / ours.seconds:.1f}x as fast, with the same result")


if __name__ == "__main__":
    main()
