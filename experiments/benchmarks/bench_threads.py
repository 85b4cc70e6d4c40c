"""Eight threads make mixed calls on one `Recommender`. Prints its memory as they go."""

import argparse
import resource
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np

from hgru_gym import Recommender

THREADS, ROUNDS = 8, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--reads", type=float, default=0.2, help="The share that do not observe.")
    options = parser.parse_args()
    warnings.simplefilter("error")
    recommender = Recommender.load(options.run)
    users, items = recommender.log.user_ids, list(recommender.log.item_ids)

    def work(seed: int) -> None:
        rng = np.random.default_rng(seed)
        for draw in rng.random(options.calls // (THREADS * ROUNDS)) / options.reads:
            user = users[rng.integers(len(users))]
            item, *session = (
                items[one] for one in rng.integers(len(items), size=rng.integers(1, 6))
            )
            if draw >= 1:
                new = f"new-{rng.integers(1000)}"
                recommender.observe(user, new if draw < 1.05 else item, datetime.now(UTC))
            elif draw < 0.1:
                recommender.explain(user, session, item=item)
            else:
                assert len(recommender.recommend(user, session, exclude=[item])) == 5

    start = time.perf_counter()
    with ThreadPoolExecutor(THREADS) as threads:
        for done in range(1, ROUNDS + 1):
            list(threads.map(work, range(done * THREADS, (done + 1) * THREADS)))
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
            calls = options.calls * done // ROUNDS
            print(f"{calls:>9,} calls, {time.perf_counter() - start:4.0f} s, peak {peak:,.0f} MB")


if __name__ == "__main__":
    main()
