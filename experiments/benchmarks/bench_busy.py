"""Time the demo on two cores while other work takes one. Further flags go to `hgru run`. Linux."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

# Name: whether a core is taken, and the variables that are set.
CASES = {
    "one": (False, {"OMP_NUM_THREADS": "1"}),
    "busy": (True, {}),
    "idle": (False, {}),
    "busy-one": (True, {"OMP_NUM_THREADS": "1"}),
    # GNU OpenMP's own default.
    "busy-spinning": (True, {"GOMP_SPINCOUNT": "300000"}),
    "idle-spinning": (False, {"GOMP_SPINCOUNT": "300000"}),
}


def seconds_of(case: str, flags: list[str]) -> float:
    taken, variables = CASES[case]
    plain = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    with ExitStack() as stack:
        out = stack.enter_context(tempfile.TemporaryDirectory())
        if taken:
            loop = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(loop.kill)
        command = [sys.executable, "-m", "lightning_modules.cli", "run", "--out", out, *flags]
        start = time.perf_counter()
        subprocess.run(command, env=plain | variables, check=True, capture_output=True)
        return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options, flags = parser.parse_known_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    first = None
    for case in options.cases:
        seconds = seconds_of(case, flags)
        first = first or seconds
        print(f"{case:<14}{seconds:7.1f} s{seconds / first:7.2f}x", flush=True)
