"""Time each baseline at its default settings, on the log that is the one argument."""

import argparse
import time

import numpy as np
import torch

from hgru_gym.data.prepare import prepare
from hgru_gym.data.settings import DataSettings
from lightning_modules.baseline_search import METHODS, fitter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log")
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--targets", type=int, default=50_000, help="the most test targets to rank")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    log, _ = prepare(arguments.log, DataSettings())
    targets = log.targets(log.sessions("test"))[: arguments.targets]
    print(f"{log.n_items:,} items, {len(log.items):,} events, {len(targets):,} targets")
    print(f"{'method':<16}{'fit (s)':>9}{'targets/s':>12}")
    for name in arguments.methods:
        fitter(name, log, np.arange(1))({}).rank(targets[:1])  # compiles, outside the timing
        start = time.perf_counter()
        baseline = fitter(name, log, log.sessions("train"))({})
        fitted = time.perf_counter()
        baseline.rank(targets)
        rate = len(targets) / (time.perf_counter() - fitted)
        print(f"{name:<16}{fitted - start:>9.2f}{rate:>12,.0f}", flush=True)


if __name__ == "__main__":
    main()
