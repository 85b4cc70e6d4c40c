"""The default run and the simulator, on a GPU."""

from dataclasses import replace

import gymnasium as gym
import pytest
import torch

from hgru_gym.runs import Run
from hgru_gym.simulation.settings import SimulationSettings
from lightning_modules.fitting.fitter import Fitter
from lightning_modules.pipeline import run_pipeline
from lightning_modules.simulate import run_simulation
from tests.support import BOOST, NO_DROPOUT, tiny_log

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("strategy", ["slate", "item", "boost"])
def test_the_simulator_plays_as_on_the_cpu(strategy):
    seen = []
    for device in ("cpu", "cuda"):
        envs = gym.make_vec("hgru_gym:HGRU4REC-Sim-v0", 255, strategy=strategy, device=device)
        envs.reset(seed=0), envs.action_space.seed(0)
        seen.append([envs.step(envs.action_space.sample()) for _ in range(5)][-1][4]["target"])
    assert (seen[0] == seen[1]).mean() > 0.9


def test_graphs_are_the_default_and_change_no_result_and_simulate_runs(tmp_path):
    figures, fitter = [], Fitter("cuda", progress=False)
    settings = replace(BOOST, model=replace(BOOST.model, **NO_DROPOUT))
    for graphs in (False, None):
        own = replace(settings, agent=replace(BOOST.agent, cuda_graphs=graphs))
        with torch.profiler.profile() as profile:
            results = run_pipeline(tiny_log(), tmp_path / str(graphs), own, fitter=fitter)
        assert any("GraphLaunch" in one.key for one in profile.key_averages()) == (graphs is None)
        figures.append([results["test"][x]["all"]["mrr@5"] for x in ("hgru4rec", "hgru4rec+agent")])
    assert figures[0] == pytest.approx(figures[1], abs=0.02)
    small = SimulationSettings(steps=4096, episodes=300, other_pulls=())
    results = run_simulation(Run(tmp_path / "None"), small, fitter=fitter)
    length = results["calibration"]["session_length"]
    assert length["simulated"] == pytest.approx(length["log"], rel=0.15)
