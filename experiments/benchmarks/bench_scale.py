"""Each long command on a synthetic log of 30Music's shape, and on a tenth of it: time and memory.

Models get one epoch, `update` gets 1% more events, and `simulate` takes a tenth of its usual steps.
`serve` is timed from its start until it has answered 1,000 requests.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from http.client import HTTPConnection
from multiprocessing import get_context
from pathlib import Path

import polars as pl
from synthetic import large_log

USERS, ITEMS, EVENTS = 37_000, 232_000, 15_000_000
HGRU = ["-m", "lightning_modules.cli"]
HOST, REQUESTS = "127.0.0.1", 1000


def commands(device: str, split: str, port: int) -> dict[str, list[str]]:
    on = f"--accelerator={device}"
    data = ["--data.min_item_events=1", f"--data.split={split}"]
    small = ["--steps=8000", "--episodes=400", "--other_impatiences=[]"]
    return {
        "run": ["run", "old.parquet", "--out=run", "--model.epochs=1", *data, on],
        "update": ["update", "run", "new.parquet", "--out=updated", on],
        "simulate": ["simulate", "run", *small, on],
        "serve": ["serve", "run", f"--port={port}", f"--device={device}"],
    }


def ask(server: subprocess.Popen, port: int) -> None:
    """Wait for the server, send it events and questions in turn, and stop it."""
    while server.poll() is None:
        with socket.socket() as probe:
            if not probe.connect_ex((HOST, port)):
                break
        time.sleep(0.05)
    connection = HTTPConnection(HOST, port)
    for number in range(REQUESTS):
        user = {"user": number // 10}
        path, body = ("/recommend", user) if number % 2 else ("/events", user | {"item": number})
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        answer = response.read()
        assert response.status == 200, answer
    connection.close()
    server.send_signal(signal.SIGINT)


def write_logs(folder: Path, share: float, items: int) -> None:
    log = large_log(int(USERS * share), items, int(EVENTS * share), skew=0.6)
    is_old = pl.col("time") < log["time"].quantile(0.99)
    log.filter(is_old).write_parquet(folder / "old.parquet")
    log.filter(~is_old).write_parquet(folder / "new.parquet")


def measure(arguments: list[str], folder: Path, port: int) -> tuple[float, float]:
    """Return the seconds that a command takes, and its peak memory in GB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *HGRU, *arguments], cwd=folder)
    if arguments[0] == "serve":
        ask(process, port)
    _, status, usage = os.wait4(process.pid, 0)
    if status and arguments[0] != "serve":
        sys.exit(f"{arguments} failed.")
    return time.perf_counter() - start, usage.ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shares", type=float, nargs="+", default=[0.1, 1.0])
    parser.add_argument("--items", type=int, default=ITEMS)
    parser.add_argument("--split", default="last-session")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--skip", nargs="+", default=[], help="Commands to leave out.")
    parser.add_argument("--keep", type=Path, help="A new folder in which to leave the runs.")
    parser.add_argument("--port", type=int, default=8791)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for share in options.shares:
            folder = Path(options.keep or temporary, str(share))
            folder.mkdir(parents=True)
            # In a process of its own, or every child would count this one's peak as its own.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                pool.submit(write_logs, folder, share, options.items).result()
            for name, arguments in commands(options.device, options.split, options.port).items():
                if name not in options.skip:
                    seconds, peak = measure(arguments, folder, options.port)
                    label = f"{name}, {EVENTS * share:,.0f} events"
                    print(f"{label}: {seconds:.0f} s, {peak:.1f} GB", flush=True)


if __name__ == "__main__":
    main()
