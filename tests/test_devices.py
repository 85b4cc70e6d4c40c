"""The accelerator's code paths. Most run without a card, on torch's `meta` device."""

import copy
from collections import Counter
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import pytest
import torch
from lightning import Trainer

from hgru_gym._support.files import write_json
from hgru_gym.agents.ddpg import DDPG
from hgru_gym.agents.learners import DDPGLearner
from hgru_gym.agents.networks import make_actor
from hgru_gym.agents.settings import AgentSettings
from hgru_gym.envs.observations import observe
from hgru_gym.envs.rollouts import rollout
from hgru_gym.envs.settings import default_settings
from hgru_gym.envs.tensor_env import EpisodePool, TensorEnv
from hgru_gym.errors import InputError
from hgru_gym.models.frozen import FrozenModel
from hgru_gym.models.hgru4rec_batches import UserParallelBatches
from hgru_gym.models.hgru4rec_training import GradientStep
from hgru_gym.models.ranking import Catalogue
from hgru_gym.models.settings import ModelSettings
from hgru_gym.models.trace import Trace
from hgru_gym.recommender import Recommender
from lightning_modules.fitter import TRAINER_DEFAULTS, Fitter
from lightning_modules.modules.agent import DDPGModule
from lightning_modules.modules.datamodule import RunDataModule
from lightning_modules.modules.metrics import CHOICE_METRIC
from lightning_modules.modules.model import HGRU4RECModule
from lightning_modules.pipeline import run_pipeline
from tests.support import NO_DROPOUT, QUIET, TINY, random_trace, tiny_log

STRATEGIES = ["noise", "gate", "memory"]
SHAPE = {"users": 12, "sessions": (4, 6), "lengths": (4, 14)}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def moved(trace, device):
    return Trace(FrozenModel(trace.model.network.to(device), trace.model.rules), trace.log)


def networks_on(device, strategy, **options):
    settings = AgentSettings(
        default_settings(strategy), rows=8, updates=4, gamma=0.9, critic_warmup=0, **options
    )
    torch.manual_seed(0)
    return DDPG(make_actor(settings, 8), settings).to(device), settings


def learner_of(trace, networks, settings):
    pool = EpisodePool.sample(trace, "agent", settings.env)
    return DDPGLearner(networks, networks.make_optimizers(), pool, seed=0)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_env_never_reads_a_value_back_to_the_host(strategy, monkeypatch):
    # Meta tensors hold no values, so any host sync raises. Building the tables may sync.
    monkeypatch.setattr("hgru_gym.envs.memory.reads.timelines", lambda sessions: ())
    pool = EpisodePool.of(
        moved(random_trace(0, **SHAPE), "meta"), "agent", default_settings(strategy)
    )
    rows = TensorEnv(pool, 4)
    rows.reset(torch.ones(4, dtype=torch.bool, device="meta"))
    outcome, _ = rows.step(torch.zeros(4, pool.replay.action_size, device="meta"))
    rows.reset(outcome.terminated)
    assert outcome.rewards.is_meta
    assert observe(rows.sessions).is_meta


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_agent_makes_no_tensor_on_the_default_device(strategy):
    trace, (networks, settings) = (
        random_trace(0, **SHAPE),
        networks_on("cpu", strategy, target_noise=0.2),
    )
    with torch.device("meta"):
        figures = learner_of(trace, networks, settings).run_round()
    assert figures.isfinite().all()


@pytest.mark.parametrize("loss", ["cross-entropy", "bpr-max"])
def test_training_makes_no_tensor_on_the_default_device(loss):
    trace = random_trace(0, model={"loss": loss, "lanes": 4}, **SHAPE)
    network, lanes = trace.model.network.requires_grad_(), torch.zeros(4, 2, 8)
    before, adagrad = network.items.clone(), network.make_optimizer()
    with torch.device("meta"):
        batches = UserParallelBatches(trace.log, trace.log.sessions("train"), network.settings, 0)
        backward = GradientStep(network, lanes, torch.Generator())
        backward(batches.get(0, 0, lanes.device))
        backward.update(adagrad)
    assert not network.items.equal(before)


def test_recommending_makes_no_tensor_on_the_default_device(tiny_run):
    ours, theirs = (Recommender.load(tiny_run.path, "cpu") for _ in "ab")
    with torch.device("meta"):
        answer = ours.recommend("user-1", ["item-1", "item-2"], exclude_seen=True)
    assert answer == theirs.recommend("user-1", ["item-1", "item-2"], exclude_seen=True)


def test_graphs_are_refused_on_the_cpu_but_what_they_began_goes_on(run_copy, tmp_path):
    graphed = replace(TINY, agent=replace(TINY.agent, cuda_graphs=True))
    with pytest.raises(InputError, match="cuda_graphs needs"):
        run_pipeline(tiny_log(), tmp_path / "new", graphed, fitter=QUIET)
    write_json(
        run_copy.path / "config.json",
        run_copy.read_json("config.json") | {"agent": asdict(graphed.agent)},
    )
    stored = run_copy.read_json("results.json")
    assert run_pipeline(tiny_log(), run_copy.path, TINY, fitter=QUIET)["test"] == stored["test"]


@pytest.fixture
def ranked_as_on_a_gpu(monkeypatch):
    """By a full product whose rounding, much magnified, depends on the batch's shape."""

    def rank(catalogue, states, targets, cutoff):
        return catalogue._rank_by_product(states + 1 / len(states), targets, cutoff)

    monkeypatch.setattr(Catalogue, "_rank_by_screens", rank)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_zero_is_neutral_whatever_the_batch_shape(strategy, ranked_as_on_a_gpu):
    replay = EpisodePool.of(random_trace(0, **SHAPE), "agent", default_settings(strategy)).replay
    cursors = replay.decisions()
    for row in range(len(cursors)):
        zero = torch.zeros(1, replay.action_size)
        outcome = replay.advance(cursors.take(slice(row, row + 1)), zero)
        assert outcome.ranks.equal(outcome.neutral_ranks)


def test_divergence_raises_an_error_and_never_a_device_assertion(ranked_as_on_a_gpu):
    trace = random_trace(0, **SHAPE)
    replay = EpisodePool.of(trace, "agent", default_settings("noise")).replay
    with pytest.raises(FloatingPointError):
        rollout([replay], lambda cursor: cursor.state * torch.nan)
    trace.model.network.items[-1, 0] = torch.nan
    with pytest.raises(FloatingPointError):
        trace.ranks(trace.log.sessions("test"))
    # A failed assertion on a GPU would end its context, before any handler could run.
    with torch.profiler.profile() as profile:
        moved(random_trace(0), "meta").model.catalogue.rank(
            torch.zeros(2, 8, device="meta"), torch.zeros(2, dtype=torch.long, device="meta")
        )
    assert not [event for event in profile.events() if "assert" in event.name]


def test_an_accelerator_takes_larger_chunks(monkeypatch):
    monkeypatch.setattr("hgru_gym.models.trace.CHUNK_EVENTS", 30)
    calls, run = Counter(), Trace._encode

    def counted(trace, sessions):
        calls[trace.model.device.type] += 1
        return run(trace, sessions)

    monkeypatch.setattr(Trace, "_encode", counted)
    for device in ("cpu", "meta"):
        trace = moved(random_trace(0, **SHAPE), device)
        trace.states(trace.log.sessions("train"))
    assert 2 * calls["meta"] < calls["cpu"]


@needs_gpu
def test_the_gpu_gives_the_cpus_ranks():
    trace = random_trace(0, **SHAPE)
    sessions = np.arange(len(trace.log.session_users))
    expected = trace.ranks(sessions)
    assert (moved(trace, "cuda").ranks(sessions).cpu() == expected).float().mean() > 0.99


@contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_gpu_gives_the_cpus_observations(strategy):
    trace, seen = random_trace(0, **SHAPE), []
    for device in ("cpu", "cuda"):
        replay = EpisodePool.of(moved(trace, device), "agent", default_settings(strategy)).replay
        cursor = replay.decisions()
        action = torch.full((len(cursor), replay.action_size), 0.3, device=device)
        seen.append([observe(cursor).cpu(), replay.strategy.next_state(cursor, action).cpu()])
    torch.testing.assert_close(*seen, atol=1e-3, rtol=1e-3)


@needs_gpu
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_cuda_graphs_learn_what_plain_calls_do_with_no_host_sync(strategy):
    trace, results = moved(random_trace(0, **SHAPE), "cuda"), []
    for graphs in (False, True):
        networks, settings = networks_on("cuda", strategy, cuda_graphs=graphs, target_noise=0.2)
        learner = learner_of(trace, networks, settings)
        figures = [learner.run_round() for _ in range(5)]
        with no_host_sync():
            figures += [learner.run_round() for _ in range(5)]
        results.append([figures, networks.state_dict(), learner.collector.env.state_dict()])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-2)


@needs_gpu
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"hierarchical": False, "tied_embeddings": False},
        {"loss": "top1-max", "in_batch_negatives": True, "propagation": "all"},
    ],
)
def test_the_gpu_trains_as_the_cpu_does_with_no_host_sync(graphs, shape):
    options = {
        "lanes": 3,
        "piece_length": 4,
        "negatives": 16,
        "learning_rate": 1e-3,
        **shape,
        **NO_DROPOUT,
    }
    trace, results = random_trace(0, model=options, **SHAPE), []
    batches = UserParallelBatches(
        trace.log, trace.log.sessions("train"), trace.model.network.settings, 0
    )

    def train(device):
        network = copy.deepcopy(trace.model.network).to(device).requires_grad_()
        lanes, graphed = torch.zeros(3, 2, 8, device=device), graphs and device == "cuda"
        backward = GradientStep(network, lanes, torch.Generator(device), graphed)
        optimizer = network.make_optimizer()
        for step in range(12):
            loss = backward(batches.get(0, step, device, graphed))
            taken = [loss.clone(), *(weight.grad.clone() for weight in network.parameters())]
            backward.update(optimizer)
            yield taken

    for steps in map(train, ("cpu", "cuda")):
        taken = [next(steps) for _ in range(6)]
        with no_host_sync():
            taken += steps
        results.append([[part.cpu().to_dense() for part in step] for step in taken])
    torch.testing.assert_close(*results, atol=0.03, rtol=0.01)


@needs_gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("graphs", [False, True])
def test_the_gpu_resumes_both_stages(run_copy, precision, graphs):
    for make in (
        partial(HGRU4RECModule, settings=TINY.model, cuda_graphs=graphs),
        partial(DDPGModule, settings=replace(TINY.agent, cuda_graphs=graphs)),
    ):
        checkpoint, scores = run_copy.path / "part.ckpt", []
        for most_epochs, start in ((-1, None), (1, None), (-1, checkpoint)):
            module = make(str(run_copy.path), store=False)
            options = TRAINER_DEFAULTS | {"max_epochs": most_epochs, "precision": precision}
            trainer = Trainer(accelerator="cuda", devices=1, barebones=True, **options)
            trainer.fit(module, RunDataModule(str(run_copy.path)), ckpt_path=start)
            trainer.save_checkpoint(checkpoint)
            scores.append([row[CHOICE_METRIC] for row in module.history])
        assert len(set(scores[0])) > 1
        assert scores[2] == pytest.approx(scores[0], abs=0.01)


@needs_gpu
def test_a_whole_run_on_the_gpu_opens_on_the_cpu(tmp_path):
    settings = replace(TINY, seed=1)
    results = run_pipeline(
        tiny_log(), tmp_path, settings, methods=["blend", "constant"], fitter=Fitter("cuda", False)
    )
    assert results["test"]["hgru4rec"]["all"]["recall@5"] > 0.3
    assert len(Recommender.load(tmp_path, "cpu").recommend("user-1", ["item-1"])) == 5


@needs_gpu
def test_user_episodes_and_a_reward_function_agree_with_the_cpu():
    def reward(outcome):
        return outcome.item_novelty[outcome.slate].mean(1) + outcome.hit

    settings = replace(default_settings("gate"), episode="user", min_sessions=1, reward=reward)
    earned = []
    for device in ("cpu", "cuda"):
        replay = EpisodePool.of(moved(random_trace(0, **SHAPE), device), "train", settings).replay
        played = rollout([replay], lambda cursor: cursor.state.abs() / 2, rewarded=True)
        earned.append(played.rewards.cpu())
    assert torch.isclose(*earned).float().mean() > 0.98


@needs_gpu
@pytest.mark.parametrize("backbone", ["Transformer", "Lstm", "Decay"])
def test_an_own_backbone_trains_on_a_gpu_and_ranks_as_on_the_cpu(run_copy, backbone):
    settings = ModelSettings(backbone=f"tests.backbones.{backbone}", epochs=2)
    Fitter("cuda", progress=False).fit(HGRU4RECModule(str(run_copy.path), settings, name="own"))
    log = run_copy.log
    on_cpu, on_gpu = (
        Trace(run_copy.load_model("own", device), log).ranks(log.sessions("test")).cpu()
        for device in ("cpu", "cuda")
    )
    assert (on_cpu == on_gpu).float().mean() > 0.97
