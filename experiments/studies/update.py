"""How close an updated run comes to a fresh one, and what an update costs.

The fresh run is fitted on all before its test cut. A base run on the rows up to a month earlier is
updated with the rows up to that cut, and both are scored on the fresh run's test targets.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

import hgru_gym
from hgru_gym.agents.stored import StoredAgent
from hgru_gym.data.extending.extend import extend, split_bounds
from hgru_gym.data.extending.new_log import read_new_log
from hgru_gym.data.ledger import Ledger
from hgru_gym.data.log import Log, Split
from hgru_gym.data.reading.dates import DAY
from hgru_gym.envs.rollouts import actor_policy, rollout
from hgru_gym.envs.tensor_env import replays
from hgru_gym.models.trace import Trace
from hgru_gym.runs.methods import AGENT, FINAL

MONTH = 30 * DAY


def rows_of(log: Log) -> pl.DataFrame:
    sessions = log.session_of_event
    return pl.DataFrame(
        {
            "user": pl.Series(log.user_ids).gather(log.session_users[sessions]),
            "item": pl.Series(log.item_ids).gather(log.items),
            "time": pl.Series(log.times).cast(pl.Datetime("us")),
            "session": sessions,
        }
    ).sort("time", maintain_order=True)


def between(rows: pl.DataFrame, start: int = 0, stop: int = 2**62) -> pl.DataFrame:
    return rows.filter(pl.col("time").dt.epoch("us").is_between(start, stop, closed="left"))


def with_test(run: hgru_gym.Run, rows: pl.DataFrame) -> Log:
    """The run's log, with the later `rows` as its test sessions. None joins an old session."""
    settings = replace(run.data_settings, idle_minutes=0, min_item_events=2**31)
    new, bounds = read_new_log(rows, run.data_settings, Ledger()), split_bounds(run.log)
    log = extend(run.log, new, settings, run.log.n_items, bounds, Ledger()).log
    is_test = log.times[log.session_offsets[:-1]] > bounds[-1]
    return replace(log, session_splits=np.where(is_test, np.int8(Split.TEST), log.session_splits))


def show(name: str, ranks: np.ndarray) -> None:
    hits = ranks <= 5
    print(f"{name:<30}{hits.mean():.4f} / {(hits / ranks).mean():.4f}  {len(ranks):,}", flush=True)


def score(name: str, run: hgru_gym.Run, rows: pl.DataFrame) -> None:
    log, agent = with_test(run, rows), StoredAgent.load(run, AGENT, "cpu")
    trace = Trace(run.load_model(FINAL, "cpu"), log)
    ranks = rollout(replays(trace, log.sessions("test"), agent.settings.env), actor_policy(agent))
    show(f"{name} {FINAL}", ranks.neutral.numpy())
    show(f"{name} {FINAL}+{AGENT}", ranks.policy.numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log")
    parser.add_argument("--out", type=Path, required=True, help="Runs in it are reused.")
    parser.add_argument("--fresh", help="A finished default run on the log, to save making one.")
    options = parser.parse_args()
    out = options.out
    fresh = (
        hgru_gym.Run(options.fresh) if options.fresh else hgru_gym.train(options.log, out / "fresh")
    )
    rows, (*_, cut, end) = rows_of(fresh.log), split_bounds(fresh.log)
    base = hgru_gym.Run.at(out / "base") or hgru_gym.train(
        between(rows, 0, cut - MONTH), out / "base"
    )

    def update(name: str, run: hgru_gym.Run, new: pl.DataFrame) -> hgru_gym.Run:
        started = time.process_time()
        updated = run.update(new, out / name, quiet=True, overwrite=True)
        print(f"{name}: {len(new):,} rows in {time.process_time() - started:.1f} s of CPU")
        return updated

    # First, so that it pays for importing Lightning: the last 1% of the rows again, but later.
    more = rows.tail(len(rows) // 100)
    shift = pl.duration(microseconds=end + DAY) - pl.duration(
        microseconds=pl.min("time").dt.epoch()
    )
    update("one-percent", fresh, more.with_columns(time=pl.col("time") + shift))
    updated = update("updated", base, between(rows, cut - MONTH, cut))
    print(f"{'':<30}Recall@5 / MRR@5  targets")
    for method in (FINAL, f"{FINAL}+{AGENT}"):
        show(f"fresh {method}", fresh.load(f"ranks/{method}")[0]["ranks"].astype(np.int64))
    score("updated", updated, between(rows, cut))


if __name__ == "__main__":
    main()
