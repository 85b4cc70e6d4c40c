"""`hgru run` on a synthetic log of 30Music's shape, and on a tenth of it: time and peak memory."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from synthetic import large_log

USERS, ITEMS, EVENTS = 37_000, 232_000, 15_000_000


def measure(share: float) -> float:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log.parquet"
        large_log(int(USERS * share), ITEMS, int(EVENTS * share), skew=0.6).write_parquet(log)
        flags = ["--out", f"{folder}/run", "--model.epochs=1", "--data.min_item_events=1"]
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "lightning_modules.cli", "run", log, *flags]
        )
        _, status, usage = os.wait4(process.pid, 0)
        minutes = (time.perf_counter() - start) / 60
    if status:
        sys.exit("hgru run failed.")
    print(f"{EVENTS * share:,.0f} events: {minutes:.1f} minutes, {usage.ru_maxrss / 1e6:.1f} GB")
    return minutes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shares", type=float, nargs="+", default=[0.1, 1.0])
    times = [measure(share) for share in parser.parse_args().shares]
    print(f"The longest took {max(times) / min(times):.1f} times as long as the shortest.")
