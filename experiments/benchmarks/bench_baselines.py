"""Time each baseline's indexing, fitting and ranking together, at its starting settings."""

import argparse
import time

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
    print(f"{'method':<18}{'CPU seconds':>12}{'targets/s':>12}")
    for name in arguments.methods:
        fitter(name, log, log.sessions("train")[:1])({}).rank(targets[:1])  # compiles the kernels
        start = time.process_time()
        fitter(name, log, log.sessions("train"))({}).rank(targets)
        seconds = time.process_time() - start
        print(f"{name:<18}{seconds:>12.2f}{len(targets) / seconds:>12,.0f}", flush=True)


if __name__ == "__main__":
    main()
