"""Each command on a synthetic log of 30Music's shape, and on a tenth of it: time and peak memory.

Models get one epoch, `update` gets 1% more events, and `simulate` plays only 512 episodes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import polars as pl
from synthetic import large_log

USERS, ITEMS, EVENTS = 37_000, 232_000, 15_000_000
HGRU = ["-m", "lightning_modules.cli"]
FRAME = "import hgru_gym; hgru_gym.Run('run').recommender({!r}).recommend_frame(10)"


def commands(device: str, split: str) -> dict[str, list[str]]:
    on = [f"--accelerator={device}"]
    small = ["--episodes=512", "--other_impatiences=[]"]
    return {
        "run": [
            *HGRU,
            "run",
            "old.parquet",
            "--out=run",
            "--model.epochs=1",
            "--data.min_item_events=1",
            f"--data.split={split}",
            *on,
        ],
        "update": [*HGRU, "update", "run", "new.parquet", "--out=updated", *on],
        "recommend_frame": ["-c", FRAME.format(device)],
        "simulate": [*HGRU, "simulate", "run", *small, *on],
    }


def write_logs(folder: Path, share: float, items: int) -> None:
    log = large_log(int(USERS * share), items, int(EVENTS * share), skew=0.6)
    is_old = pl.col("time") < log["time"].quantile(0.99)
    log.filter(is_old).write_parquet(folder / "old.parquet")
    log.filter(~is_old).write_parquet(folder / "new.parquet")


def measure(arguments: list[str], folder: Path) -> tuple[float, float]:
    """Seconds, and the peak in GB."""
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, *arguments], cwd=folder).pid, 0)
    if status:
        sys.exit(f"{arguments} failed.")
    return time.perf_counter() - start, usage.ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shares", type=float, nargs="+", default=[0.1, 1.0])
    parser.add_argument("--items", type=int, default=ITEMS)
    parser.add_argument("--split", default="last-session")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--skip", nargs="+", default=[], help="Commands to leave out.")
    options = parser.parse_args()
    for share in options.shares:
        with tempfile.TemporaryDirectory() as folder:
            # In a process of its own, or every child would count this one's peak as its own.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                pool.submit(write_logs, Path(folder), share, options.items).result()
            for name, arguments in commands(options.device, options.split).items():
                if name not in options.skip:
                    seconds, peak = measure(arguments, Path(folder))
                    print(
                        f"{name}, {EVENTS * share:,.0f} events: {seconds:.0f} s, {peak:.1f} GB",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
