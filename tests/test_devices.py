"""The accelerator's code paths. Most run without a card, on torch's `meta` device."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from hgru_gym.agent.ddpg import Networks
from hgru_gym.agent.learner import Learner, make_optimizers
from hgru_gym.agent.networks import make_actor
from hgru_gym.agent.settings import AgentSettings
from hgru_gym.envs.episodes import Episodes, Pool
from hgru_gym.envs.observations import action_size
from hgru_gym.envs.settings import default_settings
from hgru_gym.model.batches import Batches
from hgru_gym.model.frozen import FrozenModel, Replay
from hgru_gym.model.optimizer import RowAdagrad
from hgru_gym.model.training import backward_step
from hgru_gym.recommender import Recommender
from lightning_modules.pipeline import run_pipeline
from lightning_modules.training import Fitter
from tests.support import TINY, random_replay, tiny_log

STRATEGIES = ["noise", "gate", "memory"]
SHAPE = {"users": 12, "sessions": (4, 6), "lengths": (4, 14)}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def moved(replay, device):
    return Replay(FrozenModel(replay.model.network.to(device), replay.model.rules), replay.log)


def networks_on(device, strategy, **options):
    settings = AgentSettings(
        default_settings(strategy), rows=8, updates=4, gamma=0.9, critic_warmup=0, **options
    )
    torch.manual_seed(0)
    return Networks(make_actor(settings, 8), settings).to(device), settings


def learn(replay, networks, settings, rounds):
    pool = Pool.sample(replay, "agent", settings.env)
    learner = Learner(networks, make_optimizers(networks, settings), pool, settings, seed=0)
    return torch.stack([learner.run_round() for _ in range(rounds)])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_env_never_reads_a_value_back_to_the_host(strategy):
    # Meta tensors hold no values, so any host sync raises.
    pool = Pool.of(moved(random_replay(0, **SHAPE), "meta"), "agent", default_settings(strategy))
    rows = Episodes(pool, 4)
    rows.reset(torch.ones(4, dtype=torch.bool, device="meta"))
    outcome = rows.step(torch.zeros(4, action_size(pool.settings, 8), device="meta"))
    rows.reset(outcome.terminated)
    assert outcome.reward.is_meta
    assert rows.core.observe(rows.cursor).is_meta


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_agent_makes_no_tensor_on_the_default_device(strategy):
    replay, (networks, settings) = (
        random_replay(0, **SHAPE),
        networks_on("cpu", strategy, target_noise=0.2),
    )
    with torch.device("meta"):
        figures = learn(replay, networks, settings, 2)
    assert figures.isfinite().all()


@pytest.mark.parametrize("loss", ["cross-entropy", "bpr-max"])
def test_training_makes_no_tensor_on_the_default_device(loss):
    replay = random_replay(0, model={"loss": loss, "lanes": 4}, **SHAPE)
    network, lanes = replay.model.network.requires_grad_(), torch.zeros(4, 2, 8)
    before = network.items.clone()
    with torch.device("meta"):
        batches = Batches(replay.log, replay.log.sessions("train"), network.settings, 0)
        backward_step(network, batches.get(0, 0, lanes.device), lanes, torch.Generator())
        RowAdagrad(network.parameters(), 0.1).step()
    assert not network.items.equal(before)


def test_recommending_makes_no_tensor_on_the_default_device(tiny_run):
    ours, theirs = (Recommender.load(tiny_run.path, "cpu") for _ in "ab")
    with torch.device("meta"):
        answer = ours.recommend("user-1", ["item-1", "item-2"], exclude_seen=True)
    assert answer == theirs.recommend("user-1", ["item-1", "item-2"], exclude_seen=True)


@needs_gpu
def test_the_gpu_gives_the_cpus_ranks():
    replay = random_replay(0, **SHAPE)
    sessions = np.arange(len(replay.log.session_users))
    expected = replay.ranks(sessions)
    assert (moved(replay, "cuda").ranks(sessions).cpu() == expected).float().mean() > 0.99


@needs_gpu
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_cuda_graphs_learn_what_plain_calls_do(strategy):
    replay, results = moved(random_replay(0, **SHAPE), "cuda"), []
    for graphs in (False, True):
        results.append(learn(replay, *networks_on("cuda", strategy, cuda_graphs=graphs), 8))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-2)


@needs_gpu
def test_a_whole_run_on_the_gpu_opens_on_the_cpu(tmp_path):
    settings = replace(TINY, seed=1)
    results = run_pipeline(
        tiny_log(), tmp_path, settings, methods=["blend", "constant"], fitter=Fitter("cuda", False)
    )
    assert results["test"]["hgru4rec"]["all"]["recall@5"] > 0.3
    assert len(Recommender.load(tmp_path, "cpu").recommend("user-1", ["item-1"])) == 5
