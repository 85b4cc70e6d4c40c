"""The start-up time and the memory of a `Recommender`, by the number of events in its store.

A tenth of the events are one bot's, so that the cost of its call is measured too.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

from hgru_gym import Recommender
from hgru_gym.recommender.store import EventStore
from hgru_gym.runs import DEMO_RUN, Run

# SQL makes the rows, which is ten times faster than `observe_batch`. A visit has 8 events.
FILL = """
WITH RECURSIVE numbers(n) AS (SELECT ? UNION ALL SELECT n + 1 FROM numbers WHERE n < ?)
INSERT INTO hgru_events (position, user, item, time, key)
SELECT n, iif(n % 10, printf('visitor-%07d', n / 8), 'bot'),
    (SELECT item FROM temp.items WHERE rowid = 1 + n * n % 999983 % ?),
    ? + n * 10000, CAST(printf('%016d', n) AS BLOB)
FROM numbers
"""


def fill(path: Path, run: Run, count: int) -> None:
    """Add events to a store until it has `count`."""
    log = run.log
    with closing(EventStore(path)) as store, store.transaction():
        store.query("CREATE TEMP TABLE items (item)")
        store.insert("items", [(item,) for item in log.item_ids])
        store.query(FILL, store.head()[0] + 1, count, log.n_items, int(log.times.max()))
        store.query("UPDATE hgru_meta SET position = ?", count)


def measure(path: Path, run: Path) -> str:
    """Return one row of the table. It needs a process of its own."""
    Recommender.load(run).recommend()  # loads the compiled kernels
    times = [time.process_time()]
    recommender = Recommender.load(run, store=path)
    recommender.recommend()
    times.append(time.process_time())
    recommender.recommend("bot")
    times.append(time.process_time())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    return (
        f"start-up {times[1] - times[0]:5.1f} s of CPU, peak memory {peak:,.0f} MB, "
        f"the bot's call {1000 * (times[2] - times[1]):.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", default=DEMO_RUN)
    parser.add_argument("--events", type=int, nargs="+", default=[1_000_000, 10_000_000])
    options = parser.parse_args()
    run, spawn = Run(options.run), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "events.sqlite"
        for count in sorted(options.events):
            fill(path, run, count)
            with ProcessPoolExecutor(1, spawn) as process:
                row = process.submit(measure, path, run.path).result()
            print(f"{count:>11,} events: {row}", flush=True)


if __name__ == "__main__":
    main()
