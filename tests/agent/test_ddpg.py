import copy
from dataclasses import replace

import pytest
import torch

from hgru_gym.agent.ddpg import Networks, descender, update_actor, update_critic
from hgru_gym.agent.exploration import next_noise
from hgru_gym.agent.learner import Learner, make_optimizers
from hgru_gym.agent.networks import MemoryActor, make_actor
from hgru_gym.agent.replay import ReplayBuffer, Transitions
from hgru_gym.agent.settings import AgentSettings
from hgru_gym.envs.replay.episodes import Pool
from hgru_gym.envs.settings import default_settings
from tests.support import random_replay

TOY = AgentSettings(actor_rate=2e-3, critic_rate=5e-3, action_penalty=0, critic_width=32, tau=0.1)


def solve(settings, transitions):
    torch.manual_seed(0)
    networks = Networks(MemoryActor(1, 16, 1), settings)
    actor_step, critic_step = map(descender, make_optimizers(networks, settings))
    for update in range(600):
        batch = transitions(torch.rand(128, 1) * 2 - 1, torch.rand(128, 1) * 2 - 1)
        update_critic(networks, settings, critic_step, batch, torch.randn(128, 1))
        if update > 250:
            update_actor(networks, settings, actor_step, batch.observation)
    return networks.actor


@pytest.mark.parametrize("twins", [False, True])
def test_updates_equal_autograd_and_plain_adam(twins):
    settings = replace(TOY, gamma=0.9, action_penalty=0.3, twin_critics=twins)
    torch.manual_seed(0)
    ours = Networks(MemoryActor(3, 16, 2), settings).double()
    plain = copy.deepcopy(ours).requires_grad_()
    actor_step, critic_step = map(descender, make_optimizers(ours, settings))
    actor_adam = torch.optim.Adam(plain.actor.parameters(), settings.actor_rate)
    critic_adam = torch.optim.Adam(plain.critic.parameters(), settings.critic_rate)

    def values(critic, *inputs):
        return torch.cat([twin(torch.cat(inputs, 1)) for twin in critic.twins], 1)

    def minimise(loss, optimizer):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    for _ in range(4):
        batch = Transitions(*torch.rand(20, 10).double().split([3, 2, 1, 1, 3], 1))
        seen, taken, reward, continues, following = batch
        ahead = values(plain.target_critic, following, plain.target_actor(following)).detach()
        returns = reward + 0.9 * continues * ahead.amin(1, True)
        loss = minimise((values(plain.critic, seen, taken) - returns).square().mean(), critic_adam)
        torch.testing.assert_close(update_critic(ours, settings, critic_step, batch, None), loss)
        action = plain.actor(seen)
        loss = (0.3 * action.square().sum(1) - values(plain.critic, seen, action)[:, 0]).mean()
        minimise(loss, actor_adam)
        torch.testing.assert_close(update_actor(ours, settings, actor_step, seen), loss)
        for target, weight in zip(plain.targets, plain.learnt, strict=True):
            target.data += settings.tau * (weight.data - target.data)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def test_it_solves_a_quadratic_bandit():
    def bandit(state, action):
        return Transitions(state, action, -((action - 0.6 * state) ** 2), 0 * state, state)

    states = torch.linspace(-0.9, 0.9, 7)[:, None]
    torch.testing.assert_close(solve(TOY, bandit)(states), 0.6 * states, atol=0.12, rtol=0)


@pytest.mark.parametrize(
    ("switches", "best"),
    [
        ({"gamma": 1.0}, 0.5),
        ({"gamma": 1.0, "twin_critics": True, "target_noise": 0.2}, 0.5),
        ({}, 0),
    ],
)
def test_it_pays_now_for_a_later_reward_only_if_it_looks_ahead(switches, best):
    # From state -2, action a costs a^2 and leads to state a, where the episode ends with reward a.
    def two_steps(state, action):
        first = (torch.arange(len(state)) % 2)[:, None].float()
        reward = torch.where(first > 0, -(action**2), state)
        return Transitions(torch.where(first > 0, -2, state), action, reward, first, action)

    actor = solve(replace(TOY, **switches), two_steps)
    assert actor(torch.tensor([[-2.0]])).item() == pytest.approx(best, abs=0.2)


@pytest.mark.parametrize("strategy", ["noise", "gate", "memory"])
def test_actors_start_neutral(strategy):
    actor = make_actor(AgentSettings(env=default_settings(strategy)), 8)
    assert actor(torch.randn(50, actor.inputs)).abs().max() < 0.02


@pytest.mark.parametrize(
    ("part", "unused"),
    [(None, []), ("gate_init", [0]), ("gate_sess", [2]), ("log_step", [3])],
)
def test_an_ablated_actor_ignores_just_that_input(part, unused):
    actor = make_actor(AgentSettings(env=default_settings("noise"), ablate=part), 8)
    torch.nn.init.normal_(actor.output.weight, std=0.1)
    inputs = torch.randn(5, 25, requires_grad=True)
    actor(inputs).sum().backward()
    assert [i for i, grad in enumerate(inputs.grad.split(8, 1)) if not grad.any()] == unused


@pytest.mark.parametrize(("kind", "memory"), [("gaussian", 0), ("ornstein-uhlenbeck", 0.85)])
def test_exploration_has_zero_mean_and_the_stated_spread(kind, memory):
    settings, generator = (
        AgentSettings(exploration=kind, noise=0.3),
        torch.Generator().manual_seed(0),
    )
    noise = torch.full((20_000, 2), 9.0)
    for step in range(5):
        last, noise = (
            noise,
            next_noise(settings, noise, torch.full((20_000,), step == 0), generator),
        )
        assert abs(noise.mean()) < 0.01
        assert noise.std() == pytest.approx(0.3, abs=0.01)
    assert (last * noise).mean() / 0.09 == pytest.approx(memory, abs=0.03)


def test_the_buffer_keeps_the_newest_transitions_whole():
    buffer = ReplayBuffer(5, 1, 1, True, torch.device("cpu"))
    for start in (0, 3, 6):
        values = torch.arange(start, start + 3.0)[:, None]
        buffer.add(Transitions(*(values + 100 * part for part in range(5))))
    batch = torch.cat(buffer.take(buffer.draw(200, torch.Generator().manual_seed(0))), 1)
    assert batch[:, 0].unique().tolist() == [4, 5, 6, 7, 8]
    assert (batch.diff(dim=1) == 100).all()


def learner_of(**options):
    settings = AgentSettings(
        env=default_settings("noise"), rows=8, batch_size=16, gamma=0.9, **options
    )
    pool = Pool.of(
        random_replay(0, users=20, sessions=(4, 6), lengths=(4, 20)), "agent", settings.env
    )
    networks = Networks(make_actor(settings, 8), settings)
    return Learner(networks, make_optimizers(networks, settings), pool, settings, seed=0)


def test_stored_transitions_are_real_decisions_and_chain_within_an_episode():
    learner = learner_of(steps=800)
    for _ in range(12):
        learner.collect_step()
    stored = learner.buffer.take(torch.arange(96))
    continues = stored.continues[:-8, 0] > 0
    assert 10 < continues.sum() < 80
    assert stored.next_observation[:-8][continues].equal(stored.observation[8:][continues])
    assert (stored.observation[8:][~continues][:, -1].exp().round() == 5).all()
    assert (stored.next_observation[:, -1] > stored.observation[:, -1]).all()


def test_the_thesis_schedule_takes_each_decision_once_and_empties_the_buffer():
    learner = learner_of(schedule="thesis", buffer_passes=3)
    decisions = len(learner.pool.core.decisions().slot)
    for rounds in (1, 2):
        learner.run_round()
        assert learner.steps == rounds * decisions
        assert learner.updates == rounds * 3 * -(-decisions // 16)
        assert len(learner.buffer) == 0
