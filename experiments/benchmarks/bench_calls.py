"""Time the Python calls and the short commands on some finished runs, on one thread."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from timing import seconds

import hgru_gym
from hgru_gym.recommender import Query

QUERIES = 256


def report(name: str, taken: float) -> None:
    print(f"{name:<44}{1000 * taken:>12,.2f} ms", flush=True)


def bench_recommender(run: Path, device: str) -> None:
    log = hgru_gym.Run(run).log
    sessions = log.with_targets(log.sessions("test"))
    queries = [
        Query(
            log.user_ids[log.session_users[session]],
            [log.item_ids[item] for item in log.session_items(session)[:6]],
        )
        for session in np.resize(np.random.default_rng(0).permutation(sessions), 2 * QUERIES)
    ]
    folder = tempfile.TemporaryDirectory()

    def load() -> hgru_gym.Recommender:
        recommender = hgru_gym.Recommender.load(run, device, store=Path(folder.name, "store"))
        recommender.recommend()
        return recommender

    report("Recommender.load, and a first answer", seconds(load, 1, False))
    recommender, item = load(), log.item_ids[0]
    calls = {
        "recommend, a user's first call": lambda one: recommender.recommend(one.user, one.items),
        "recommend, later calls": lambda one: recommender.recommend(one.user, one.items),
        "explain": lambda one: recommender.explain(one.user, one.items, item=item),
        "similar_items": lambda one: recommender.similar_items(one.items[0]),
        "observe": lambda one: recommender.observe(one.user, one.items[0]),
        "update_items": lambda one: recommender.update_items([{"item": item, "available": True}]),
    }
    for name, call in calls.items():
        some = queries[: 5 if name == "update_items" else 60]
        report(name, np.median([seconds(lambda c=call, q=one: c(q), 1, False) for one in some]))
    batch, users = queries[QUERIES:], log.user_ids[:QUERIES]
    for name, call in {
        "recommend_batch, a query": lambda: recommender.recommend_batch(batch),
        "recommend_frame, a user": lambda: recommender.recommend_frame(users=users),
    }.items():
        report(name, seconds(call, 1, False) / QUERIES)
    report("save", seconds(lambda: recommender.save(Path(folder.name, "saved")), 1, False))
    report("forget", seconds(lambda: recommender.forget(queries[0].user), 1, False))
    report("the answer after that", seconds(recommender.recommend, 1, False))
    recommender.close()
    folder.cleanup()


def bench_scoring(run: Path) -> None:
    stored = hgru_gym.Run(run)
    size, first = stored.hidden_size, stored.log.item_ids[:20]
    for name, call in {
        "Run.results": stored.results,
        "Run.events": stored.events,
        "compare": lambda: hgru_gym.compare(run),
        "evaluate_policy, HGRU4REC-v0": lambda: hgru_gym.evaluate_policy(
            lambda seen: np.full((len(seen), size), 0.01), "HGRU4REC-v0", run=run
        ),
        "evaluate_ranker, a fixed list": lambda: hgru_gym.evaluate_ranker(
            lambda queries, k: [first] * len(queries), run
        ),
    }.items():
        report(name, seconds(call, 1, False))


def bench_commands(run: Path) -> None:
    hgru = [sys.executable, "-m", "lightning_modules.cli"]
    for name, command in {
        "hgru --help": [*hgru, "--help"],
        "hgru recommend": [*hgru, "recommend", run],
        "hgru compare": [*hgru, "compare", run],
    }.items():
        report(name, seconds(lambda c=command: subprocess.check_output(c), 1, False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for run in options.runs:
        print(run)
        bench_recommender(run, options.device)
        bench_scoring(run)
        bench_commands(run)


if __name__ == "__main__":
    main()
