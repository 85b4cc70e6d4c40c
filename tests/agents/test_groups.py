import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hgru_gym.agents.controls import CONTROLS
from hgru_gym.agents.ddpg import DDPG
from hgru_gym.agents.learners import (
    CONSTANT_SHARE,
    DDPGLearner,
    GroupLearner,
    estimate_gradient,
    rate_factor,
)
from hgru_gym.agents.networks import FeatureActor, make_actor
from hgru_gym.agents.settings import AgentSettings
from hgru_gym.agents.stored import StoredAgent
from hgru_gym.envs.observations import actor_inputs
from hgru_gym.envs.settings import EnvSettings, default_settings
from hgru_gym.envs.strategies import Boost
from hgru_gym.envs.tensor_env import EpisodePool
from hgru_gym.errors import InputError
from hgru_gym.models.trace import Trace
from hgru_gym.runs import Run
from hgru_gym.sessions import SessionBatch
from lightning_modules.modules.agent import DDPGModule
from lightning_modules.modules.metrics import CHOICE_METRIC
from tests.signals.small_worlds import small_trace
from tests.support import BOOST, QUIET

SHORT = AgentSettings(EnvSettings("boost"), steps=320, epochs=1, rows=32, batch_size=32)


@pytest.fixture(autouse=True)
def full_rate_on_toy_logs(monkeypatch):
    monkeypatch.setattr("hgru_gym.agents.learners._AMPLE_DECISIONS", 100)


def test_the_actor_slows_down_on_few_decisions():
    assert [rate_factor(decisions) for decisions in (25, 100, 400)] == [0.25, 1, 1]


def test_the_measured_slope_is_a_known_functions_whatever_its_level():
    generator, spread = torch.Generator().manual_seed(0), 0.1
    at, peak = torch.rand(2, 4, 1, 3, generator=generator)
    noise = torch.randn(4, 20_000, 3, generator=generator)
    rewards = torch.tensor([[0], [50], [-50], [7]]) - (at + spread * noise - peak).square().sum(2)
    slope = estimate_gradient(rewards, noise, spread)
    torch.testing.assert_close(slope, 2 * (peak - at)[:, 0], atol=0.05, rtol=0)


class Bandit:
    """The best action is 0.3 + 0.4 x. Luck, which no action changes, has a spread of 100."""

    def __init__(self):
        self.inputs, self.luck = torch.linspace(-1, 1, 500)[:, None], 100 * torch.randn(500, 1)

    def decisions(self):
        return SessionBatch(self, torch.arange(500), torch.arange(500), self.inputs)

    def lookup(self, cursor, name):
        return cursor.state if name == "features" else None

    def try_actions(self, cursor, actions):
        return self.luck[cursor.slot] - (actions[..., 0] - 0.3 - 0.4 * cursor.state).square()


def test_it_learns_a_constant_and_then_solves_a_bandit_whose_reward_is_mostly_luck():
    torch.manual_seed(0)
    settings = replace(SHORT, steps=500 * 32, action_penalty=0, group_rate=4e-3)
    ddpg, bandit = DDPG(FeatureActor(1, 16, 1), settings), Bandit()
    trace = SimpleNamespace(model=SimpleNamespace(device="cpu"))
    pool = SimpleNamespace(replay=bandit, trace=trace)
    learner = GroupLearner(ddpg, ddpg.make_optimizers(), pool, seed=0)
    for _ in range(int(CONSTANT_SHARE * settings.rounds)):
        learner.run_round()
    assert ddpg.actor.is_constant
    assert ddpg.actor(bandit.inputs).unique().tolist() == [pytest.approx(0.3, abs=0.05)]
    while learner.rounds < settings.rounds:
        learner.run_round()
        assert not ddpg.actor.is_constant
    best = 0.3 + 0.4 * bandit.inputs
    torch.testing.assert_close(ddpg.actor(bandit.inputs), best, atol=0.05, rtol=0)


def trained(settings, seed=0, rank=0, default_device="cpu"):
    torch.manual_seed(0)
    ddpg, trace = DDPG(make_actor(settings, 8), settings), small_trace()
    with torch.device(default_device):
        pool = EpisodePool.sample(trace, "train", settings.env)
        learner = GroupLearner(ddpg, ddpg.make_optimizers(), pool, seed, rank)
        for _ in range(settings.rounds):
            learner.run_round()
    return ddpg.actor(actor_inputs(pool.replay.decisions())).detach()


@pytest.mark.parametrize(
    "change",
    [
        {"group": 4},
        {"group_noise": 0.3},
        {"group_rate": 5e-4},
        {"batch_size": 16},
        {"action_penalty": 0.1},
        {"reward_scale": 0.01},
        {"anneal": False},
        {"env": EnvSettings(reward="hit")},
    ],
    ids=lambda change: next(iter(change)),
)
def test_every_setting_has_an_effect(change):
    assert (trained(replace(SHORT, **change)) - trained(SHORT)).abs().max() > 1e-3


def test_a_seed_repeats_on_any_default_device_and_each_rank_draws_its_own():
    assert trained(SHORT).equal(trained(SHORT, default_device="meta"))
    assert not trained(SHORT).equal(trained(SHORT, seed=1))
    assert not trained(SHORT).equal(trained(SHORT, rank=1))


@pytest.mark.parametrize("strategy", ["boost", "slate", "memory", "noise"])
def test_a_group_earns_what_each_of_its_actions_would(strategy):
    replay = EpisodePool.of(small_trace(), "train", EnvSettings(strategy)).replay
    cursors, generator = replay.decisions(), torch.Generator().manual_seed(0)
    actions = torch.randn(len(cursors), 3, replay.action_size, generator=generator).clamp(-1, 1)
    alone = torch.stack([replay.advance(cursors, one).rewards for one in actions.unbind(1)], 1)
    assert replay.try_actions(cursors, actions).equal(alone) and alone.any()


@pytest.mark.parametrize(
    "critic",
    [
        {"gamma": 0.9},
        {"twin_critics": True},
        {"target_noise": 0.2},
        {"schedule": "thesis"},
        {"env": EnvSettings("slate", carry=True)},
    ],
    ids=lambda critic: next(iter(critic)),
)
def test_a_setting_that_needs_a_critic_gets_one_or_a_refusal(critic):
    settings = AgentSettings(**critic)
    assert (settings.group_size, settings.env.strategy) == (1, "boost")
    with pytest.raises(InputError, match="has no critic"):
        AgentSettings(group=8, **critic)


def test_only_rerankers_have_groups_by_default_and_they_are_even():
    assert AgentSettings().group_size == Boost.group > 1
    assert AgentSettings(default_settings("memory")).group_size == 1
    for size in (0, 3, -2):
        with pytest.raises(InputError, match="1 or an even number"):
            AgentSettings(group=size)


@pytest.mark.parametrize("name", ["constant", "backprop", "blend"])
def test_a_control_learns_from_boosts_candidates(name, monkeypatch):
    monkeypatch.setattr("hgru_gym.agents.controls._STEPS", 30)
    replay = EpisodePool.of(small_trace(), "train", EnvSettings()).replay
    cursors, actor = replay.decisions(), CONTROLS[name](replay, SHORT, 0)
    assert actor.is_constant == (name != "backprop")
    assert replay.advance(cursors, actor(actor_inputs(cursors))).rewards.mean() > 0.05


@pytest.fixture
def run(boost_run, tmp_path):
    return Run(shutil.copytree(boost_run.path, tmp_path / "copy"))


def test_the_stored_agent_says_whether_a_constant_is_served(run):
    class WorseAfterTheConstant(DDPGModule):
        def evaluate(self, sessions):
            return super().evaluate(sessions) | {self.choice: 0.0 if self.current_epoch else 1.0}

    QUIET.fit(WorseAfterTheConstant(str(run.path), BOOST.agent, "early"))
    agent, metadata = StoredAgent.load(run, "early", "cpu"), run.metadata("agents/early")
    assert (metadata["best_epoch"], metadata["constant"], metadata["neutral"]) == (1, True, False)
    inputs = torch.rand(5, agent.last.inputs)
    assert len(agent(inputs).unique(dim=0)) == 1 < len(agent.last(inputs).unique(dim=0))
    for name, best in (("late", agent.last), ("none", None)):
        replace(agent, best=best).save(run, name, {})
        assert not run.metadata(f"agents/{name}")["constant"]


def test_a_group_of_one_is_plain_ddpg(run):
    plain = replace(BOOST.agent, group=1, epochs=2, steps=1024, updates=4, critic_warmup=4)
    QUIET.fit(module := DDPGModule(str(run.path), plain, "plain"))
    assert isinstance(module.learner, DDPGLearner)
    last, grouped = module.history[-1], run.metadata("agents/agent")["history"]
    assert last["train/critic_loss"] > 0 and last["train/actor_loss"] != 0
    assert not module.networks.actor.is_constant
    assert grouped[-1]["train/critic_loss"] == 0
    assert grouped[-1][CHOICE_METRIC] > grouped[0][CHOICE_METRIC]


def test_under_last_session_no_test_event_reaches_what_the_agent_learns_from(tiny_run):
    log, tables = tiny_run.log, []
    is_test = np.isin(log.session_of_event, log.sessions("test"))
    for items in (log.items, np.where(is_test, 0, log.items)):
        trace = Trace(tiny_run.load_model("environment", "cpu"), replace(log, items=items))
        replay = EpisodePool.of(trace, "agent", EnvSettings("boost")).replay
        tables.append(replay.decisions()["signals"])
    assert log.times[is_test].min() < np.median(log.times[log.events(log.sessions("agent"))])
    assert tables[0].equal(tables[1])


def test_a_setting_that_the_chosen_form_ignores_gets_a_warning(tiny_run):
    with pytest.warns(UserWarning, match="ignores actor_rate"):
        DDPGModule(str(tiny_run.path), AgentSettings(actor_rate=0.1))
    assert AgentSettings(group=1, actor_rate=0.1, group_rate=0.1).idle == ["group_rate"]
