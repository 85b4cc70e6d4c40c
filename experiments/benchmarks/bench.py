"""Time every interface at 5k, 50k and 232k items, on one thread, with trained weights and H = 100.

The runs that it trains are kept in --runs, so only the first call pays for them.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
from bench_agent import bench_agent
from bench_calls import bench_recommender
from bench_envs import ENVS, bench_envs
from synthetic import large_log
from timing import StepTimer, product_flops, seconds, show

from hgru_gym.agents.settings import AgentSettings
from hgru_gym.data.settings import DataSettings
from hgru_gym.models.settings import ModelSettings
from hgru_gym.models.trace import Trace
from hgru_gym.recommender.states import store_states
from hgru_gym.runs import Run
from hgru_gym.runs.claim import claimed
from hgru_gym.runs.prepared import Prepared
from lightning_modules.fitter import Fitter
from lightning_modules.modules.agent import DDPGModule
from lightning_modules.modules.model import HGRU4RECModule

SIZES = (5_000, 50_000, 232_000)
H = 100
MODEL = ModelSettings(hidden_size=H, epochs=1)
DATA = DataSettings(min_item_events=1, split="last-session")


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
        bench_envs(run.path, device, [1024 if device == "cpu" else 16384], list(ENVS))
        store_states(run, device)
        bench_recommender(run.path, device)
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


if __name__ == "__main__":
    main()
