"""Time each env on some runs, on one thread: until its first step, and then steps a second."""

import argparse
from pathlib import Path

import gymnasium as gym
import torch
from timing import now, show

import hgru_gym  # noqa: F401

ENVS = {
    "HGRU4REC-v0": ("HGRU4REC-v0", {}),
    "Memory-v0": ("HGRU4REC-Memory-v0", {}),
    "Boost-v0, features": ("HGRU4REC-Boost-v0", {"observation": "features"}),
    "Sim-v1": ("HGRU4REC-Sim-v1", {}),
    "Sim-v1 with signals": ("HGRU4REC-Sim-v1", {"strategy": "boost"}),
}
WARM_UP_STEPS, SECONDS = 30, 2


def step_rate(envs: gym.vector.VectorEnv, actions: object, most_steps: float = 1e9) -> float:
    """Return the steps a second over `SECONDS`. Preparing more of a large split counts too."""
    start, steps = now(), 0
    while steps < most_steps and now() - start < SECONDS:
        for _ in range(3):  # between looks at the clock, which wait for a GPU
            envs.step(actions)
        steps += 3
    return steps * envs.num_envs / (now() - start)


def bench_envs(run: Path, device: str, sizes: list[int], names: list[str]) -> None:
    array = "numpy" if device == "cpu" else "torch"
    for name in names:
        env_id, options = ENVS[name]
        for size in sizes:
            start = now()
            envs = gym.make_vec(env_id, size, run=run, device=device, array=array, **options)
            envs.reset(seed=0)
            actions = envs.action_space.sample() * 0.05
            actions = actions if array == "numpy" else torch.tensor(actions, device=device)
            envs.step(actions)
            first = now() - start
            step_rate(envs, actions, WARM_UP_STEPS)
            label = f"{name}, {size:,} envs ({first:.1f} s to start)"
            show(label, step_rate(envs, actions), "steps/s")
            envs.close()


def bench_sync(run: Path) -> None:
    rates = []
    for size, mode in ((1024, "vector_entry_point"), (64, "sync")):
        envs = gym.make_vec("HGRU4REC-v0", size, mode, run=run, split="valid")
        envs.reset(seed=0)
        rates.append(step_rate(envs, envs.action_space.sample() * 0.05))
    show("HGRU4REC-v0 on valid", rates[0], "steps/s", SyncVectorEnv=rates[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--device", default="cpu", help="On a GPU, the envs give tensors.")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1024, 16384])
    parser.add_argument("--envs", nargs="+", choices=ENVS, default=list(ENVS))
    parser.add_argument("--sync", action="store_true", help="Also time Gymnasium's SyncVectorEnv.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for run in options.runs:
        print(run)
        bench_envs(run, options.device, options.sizes, options.envs)
        if options.sync:
            bench_sync(run)


if __name__ == "__main__":
    main()
