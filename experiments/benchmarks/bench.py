"""Time every interface at 5k, 50k and 232k items, on one thread, with trained weights and H = 100.

The runs that it trains are kept in --runs, so only the first call pays for them.
"""

import argparse
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from bench_agent import bench_agent
from synthetic import large_log
from timing import StepTimer, product_flops, seconds, show

from hgru_gym import Recommender
from hgru_gym.agents.settings import AgentSettings
from hgru_gym.data.settings import DataSettings
from hgru_gym.envs.replay import Replay
from hgru_gym.envs.rollouts import rollout
from hgru_gym.envs.settings import default_settings
from hgru_gym.models.settings import ModelSettings
from hgru_gym.models.trace import Trace
from hgru_gym.recommender import Query
from hgru_gym.recommender.states import store_states
from hgru_gym.runs import Run
from hgru_gym.runs.claim import claimed
from hgru_gym.runs.prepared import Prepared
from hgru_gym.signals.selection import FROM_MODEL
from hgru_gym.signals.table import generate_candidates
from lightning_modules.fitter import Fitter
from lightning_modules.modules.agent import DDPGModule
from lightning_modules.modules.model import HGRU4RECModule

SIZES = (5_000, 50_000, 232_000)
H = 100
MODEL = ModelSettings(hidden_size=H, epochs=1)
DATA = DataSettings(min_item_events=1, split="last-session")
IDS = ("HGRU4REC-v0", "HGRU4REC-Memory-v0")


def trained_run(folder: Path, items: int, fitter: Fitter) -> Run:
    if not (folder / "agents/agent.safetensors").exists():
        log = large_log(2000, items, 700_000, skew=1.2)
        with claimed(folder, Prepared.of(log, DATA), overwrite=True):
            fitter.fit(HGRU4RECModule(str(folder), MODEL))
            # Only the agent's speed matters here, and few sessions make it quick to train.
            agent = AgentSettings(epochs=1, steps=8192)
            fitter.fit(
                DDPGModule(str(folder), replace(agent, env=replace(agent.env, min_sessions=90)))
            )
    if not Run(folder).has("models/hgru4rec"):
        fitter.fit(HGRU4RECModule(str(folder), MODEL, "train"))
    return Run(folder)


def bench_training(run: Run, fitter: Fitter, flops: float, graphs: bool | None) -> list[float]:
    rates = []
    for negatives in (512, 2048):
        settings = replace(MODEL, negatives=negatives)
        module = HGRU4RECModule(str(run.path), settings, store=False, cuda_graphs=graphs)
        timer = StepTimer(10, 150)
        fitter.fit(module, callbacks=[timer])
        rates.append(timer.rate * module.targets / module.steps_per_epoch)
        floor = flops / (6 * H * (6 * H + negatives))
        show(f"training, {negatives} negatives", rates[-1], "targets/s", products_alone=floor)
    return rates


def bench_ranking(run: Run, device: str, flops: float) -> None:
    log, model = run.log, run.load_model("environment", device)
    sessions = log.thin(log.sessions("test"), 4500)
    states = Trace(model, log).target_states(sessions)
    targets = model.tensor(log.items[log.targets(sessions)]).long()
    states, targets = (x[targets < model.n_items] for x in (states, targets))
    weights, bias = (
        model.network.output_embeddings.contiguous(),
        model.network.output_bias.contiguous(),
    )

    def plain(rows: slice) -> torch.Tensor:
        scores = torch.addmm(bias, states[rows], weights.T)
        return (scores >= scores.gather(1, targets[rows, None])).sum(1)

    wide = len(states[:512]) / seconds(lambda: plain(slice(512)), 2)
    bare = len(states[:512]) / seconds(lambda: states[:512] @ weights.T, 2)
    for cutoff in (20, 5):
        ranks = model.catalogue.rank(states, targets, cutoff)
        hits = (ranks <= cutoff).float().mean()
        differing = int((ranks[:512] != plain(slice(512)).clamp(max=cutoff + 1)).sum())
        show(
            f"ranking to {cutoff} ({hits:.0%} hits, {differing} differ)",
            len(states)
            / seconds(lambda k=cutoff: model.catalogue.rank(states, targets, k), 2, False),
            "targets/s",
            wide_product_and_comparison=wide,
            bare_wide_product=bare,
            product_at_peak=flops / (2 * weights.numel()),
        )


def bench_rollout(run: Run, device: str) -> None:
    """The thesis's env under random actions. Its tables hold the neutral policy's ranks."""
    log, trace = run.log, Trace(run.load_model("environment", device), run.log)
    sessions, settings = log.thin(log.sessions("test"), 9000), default_settings("noise")
    replay = Replay(trace, sessions, settings)

    def roll(replay: Replay) -> None:
        rollout([replay], lambda cursor: torch.randn_like(cursor.state) * 0.1)

    acted_on = (log.session_lengths[sessions] - settings.min_step).clip(0).sum()
    show("env rollout", acted_on / seconds(lambda: roll(replay), 1), "targets/s")
    whole = seconds(lambda: roll(Replay(trace, sessions, settings)), 1, False)
    show("  with its tables built first", len(log.targets(sessions)) / whole, "targets/s")


def step_rate(envs: gym.vector.VectorEnv, steps: int) -> float:
    envs.reset(seed=0)
    actions = envs.action_space.sample() * 0.05
    return envs.num_envs / seconds(lambda: envs.step(actions), steps)


def bench_envs(run: Run, device: str) -> None:
    options = {"run": str(run.path), "split": "valid", "device": device, "min_sessions": 60}
    for env_id in IDS:
        native = step_rate(gym.make_vec(env_id, 1024, **options), 3)
        # Its cost is per row, so on large catalogues a few rows tell its rate.
        rows = 1024 if run.log.n_items < 10_000 else 32
        sync = step_rate(gym.make_vec(env_id, rows, "sync", **options), 2)
        show(f"{env_id}, 1,024 rows", native, "steps/s", SyncVectorEnv=sync)


def bench_boost(run: Run, device: str) -> None:
    log, model = run.log, run.load_model("environment", device)
    sessions = log.thin(log.sessions("test"), 4500)
    prefixes = Replay(Trace(model, log), sessions, default_settings("noise"))
    batch = prefixes.at_rows(prefixes.target_rows)
    states = batch.state
    generate_candidates(batch.take(slice(1)), signals=True)
    rate = len(states) / seconds(lambda: generate_candidates(batch, signals=True), 2, False)
    top_k = 256 / seconds(lambda: model.catalogue.scores(states[:256]).topk(FROM_MODEL), 2)
    show("signals and candidates", rate, "targets/s", product_and_top_k=top_k)
    options = {"run": str(run.path), "split": "valid", "device": device, "min_sessions": 60}
    boost, memory = (
        step_rate(
            gym.make_vec(f"HGRU4REC-{name}-v0", 1024, observation="features", **options), steps
        )
        for name, steps in (("Boost", 30), ("Memory", 5))
    )
    show("HGRU4REC-Boost-v0, 1,024 rows", boost, "steps/s", Memory=memory)


def bench_simulator(run: Run, device: str) -> None:
    options = {"run": str(run.path), "split": "valid", "device": device}
    for strategy in ("slate", "noise", "boost"):
        envs = gym.make_vec("HGRU4REC-Sim-v1", 1024, strategy=strategy, **options)
        sync = step_rate(
            gym.make_vec("HGRU4REC-Sim-v1", 32, "sync", strategy=strategy, **options), 5
        )
        native = step_rate(envs, 15 if run.log.n_items < 10_000 else 2)
        show(f"the simulator, {strategy}, 1,024 rows", native, "steps/s", SyncVectorEnv=sync)


def bench_recommend(run: Run, device: str) -> None:
    store_states(run, device)
    log, recommender = run.log, Recommender.load(run.path, device)
    # A real agent acts for every user, which this one was not trained for.
    recommender.agent = replace(
        recommender.agent, settings=AgentSettings(), best=recommender.agent.last
    )
    queries = [
        Query(
            log.user_ids[log.session_users[s]], [log.item_ids[i] for i in log.session_items(s)[:6]]
        )
        for s in log.sessions("test")[:300]
    ]
    weights = recommender.model.network.output_embeddings.contiguous()
    floor = 1 / seconds(lambda: (weights @ weights[0]).topk(5).indices.tolist(), 50)
    for label in ("a user's first call", "later calls"):
        each = [
            seconds(lambda q=q: recommender.recommend(q.user, q.items), 1, False)
            for q in queries[:40]
        ]
        show(f"recommend, {label}", 1 / np.median(each), "calls/s", product_and_top_k=floor)
    rest = queries[40:]
    batch = len(rest) / seconds(lambda: recommender.recommend_batch(rest), 1, False)
    show("recommend_batch, first calls", batch, "queries/s", product_and_top_k=floor)


MAKE_TWICE = """
import time, gymnasium as gym
for label in ("first", "second"):
    start = time.perf_counter()
    gym.make("hgru_gym:{}")
    print(f"{{label}} {{time.perf_counter() - start:.4f}} s", end="; ")
"""


def bench_start_up(run: Run) -> None:
    hgru = [sys.executable, "-m", "lightning_modules.cli"]
    for label, command in (
        ("hgru --help", [*hgru, "--help"]),
        ("hgru recommend", [*hgru, "recommend", run.path, "--user", "1", "--items", "1", "2"]),
        ("import torch, for comparison", [sys.executable, "-c", "import torch"]),
    ):
        taken = seconds(lambda c=command: subprocess.run(c, check=True, capture_output=True), 2)
        print(f"{label:<40}{taken:>10.2f} s")
    for env_id in IDS:
        output = subprocess.check_output(
            [sys.executable, "-c", MAKE_TWICE.format(env_id)], text=True
        )
        print(f"{'gym.make ' + env_id:<40}{output}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs/bench"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--real", type=Path, nargs="+", default=[], help="More runs to rank in.")
    options = parser.parse_args()
    device, fitter = options.device, Fitter(options.device, progress=False)
    runs = [trained_run(options.runs / str(size), size, fitter) for size in options.sizes]
    torch.set_num_threads(1)
    flops, training = product_flops(device), []
    print(f"matrix product at peak: {flops / 1e9:.0f} GFLOP/s")
    for run in runs:
        print(f"\n{run.log.n_items:,} items")
        training.append(bench_training(run, fitter, flops, None))
        bench_ranking(run, device, flops)
        bench_rollout(run, device)
        bench_envs(run, device)
        bench_boost(run, device)
        bench_simulator(run, device)
        bench_recommend(run, device)
    kept = " and ".join(
        f"{last / first:.0%}" for first, last in zip(training[0], training[-1], strict=True)
    )
    print(f"\nTraining on the largest catalogue keeps {kept} of its speed on the smallest.\n")
    for run in map(Run, options.real):
        print(f"{run.path}, {run.log.n_items:,} items")
        bench_ranking(run, device, flops)
    bench_agent(runs[0], fitter, flops, None)
    if fitter.device.type == "cuda":
        print("\nWithout CUDA graphs")
        bench_training(runs[-1], fitter, flops, False)
        bench_agent(runs[0], fitter, flops, False)
    bench_start_up(runs[len(runs) // 2])


if __name__ == "__main__":
    main()
