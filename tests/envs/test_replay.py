import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from hgru_gym.envs import tensor_env
from hgru_gym.envs.dynamics import Episodes
from hgru_gym.envs.memory import READS
from hgru_gym.envs.observations import observe
from hgru_gym.envs.replay import Replay
from hgru_gym.envs.rollouts import rollout
from hgru_gym.envs.settings import EnvSettings, default_settings
from hgru_gym.envs.tensor_env import EpisodePool, TensorEnv, replays
from hgru_gym.errors import InputError
from hgru_gym.models.trace import Trace
from tests import references
from tests.signals.small_worlds import small_trace
from tests.support import log_of, random_model, random_trace, random_users

STRATEGIES = ["noise", "gate", "memory"]
NOISE = EnvSettings("noise")
WORTH = {
    "hit": lambda r: r <= 5,
    "mrr": lambda r: (r <= 20) / r,
    "ndcg": lambda r: (r <= 20) / math.log2(1 + r),
}


def plain_episode(trace, session, settings, actions):
    """Each decision's (observation, ranks, neutral ranks), one event at a time."""
    log, network = trace.log, trace.model.network
    own = [*range(*log.past(session)), session]
    history, pasts = list(map(log.session_items, own)), log.past_counts[own].tolist()
    (first, user, neutral), items = references.trace(network, history, pasts)[-1], history[-1]
    state, decisions = first, []
    for t in range(1, len(items)):
        state = (
            references.step(network, items[t - 1], state, user)
            if settings.carry
            else neutral[t - 1]
        )
        if t >= settings.min_step and (t - settings.min_step) % settings.interval == 0:
            predicted, action = (
                references.next_start(network, state, user)[0],
                actions[len(decisions)],
            )
            seen = torch.cat([first, predicted, state.clamp(-1, 1), torch.tensor([math.log(t)])])
            decisions.append((seen, [], []))
            if settings.strategy == "noise":
                state = (state + action).clamp(-1, 1)
            elif settings.strategy == "gate":
                state = (1 - action.relu()) * state + action.relu() * predicted
            else:
                reads = references.memory(trace.model, history, t - 1, pasts=pasts)[0]
                mixed = sum(a * reads[name] for a, name in zip(action[1:], READS, strict=True))
                state = (1 + 0.75 * action[0]) * state + 2.5 * mixed
        if decisions:
            for ranks, source in zip(decisions[-1][1:], (state, neutral[t - 1]), strict=True):
                ranks.append(references.rank(references.scores(network, source), items[t]))
    return decisions


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "options",
    [
        {"carry": True, "interval": 3, "min_step": 2, "reward": "hit", "paired": False},
        {"carry": False, "interval": 2, "min_step": 3, "reward": "mrr", "min_sessions": 1},
        {"carry": True},
    ],
)
def test_steps_follow_the_reference(strategy, options):
    trace = random_trace(2, model={"propagation": "all"}, users=3, sessions=(2, 4), lengths=(5, 12))
    settings = EnvSettings(strategy, **options)
    assert_follows_the_reference(
        trace, Episodes.playable(trace.log, "test", settings).sessions, settings
    )


def assert_follows_the_reference(trace, sessions, settings):
    replay = Replay(trace, sessions, settings)
    actions = (
        torch.rand(
            12, settings.action_strategy.action_size(8), generator=torch.Generator().manual_seed(0)
        )
        - 0.5
    )
    for slot, session in enumerate(replay.sessions):
        cursor, plain = (
            replay.begin(torch.tensor([slot])),
            plain_episode(trace, session, settings, actions),
        )
        for number, (observation, ranks, neutral) in enumerate(plain):
            torch.testing.assert_close(observe(cursor)[0, :25], observation, atol=1e-4, rtol=0)
            outcome = replay.advance(cursor, actions[number, None])
            cursor, padding = outcome.after, [0] * (settings.interval - len(ranks))
            assert outcome.ranks.tolist() == ranks + padding
            assert outcome.neutral_ranks.tolist() == neutral + padding
            earned, free = (
                np.mean([WORTH[settings.reward](r) for r in x]) for x in (ranks, neutral)
            )
            assert outcome.rewards == pytest.approx(earned - settings.paired * free, abs=1e-6)
            assert outcome.terminated == (number == len(plain) - 1)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("carry", [False, True])
def test_under_the_forward_split_an_unknown_item_leaves_the_state_as_it_is(strategy, carry):
    trace = small_trace(0, n_items=30, known=12)
    settings = EnvSettings(strategy, carry=carry, interval=2)
    assert_follows_the_reference(
        trace, Episodes.playable(trace.log, "train", settings).sessions[::2], settings
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("carry", [False, True])
def test_the_zero_action_gives_the_frozen_ranks_exactly(strategy, carry, monkeypatch):
    monkeypatch.setattr(tensor_env, "REPLAY_BYTES", 40_000)
    trace = random_trace(0, users=40, lengths=(1, 25))
    settings = replace(default_settings(strategy), carry=carry)
    sessions, size = trace.log.sessions("test"), settings.action_strategy.action_size(8)

    def ranks_under(value):
        def policy(cursor):
            return torch.full((len(cursor), size), value)

        return rollout(replays(trace, sessions, settings), policy)[:2]

    (zero, neutral), (other, _) = ranks_under(0.0), ranks_under(0.7)
    assert zero.equal(trace.ranks(sessions))
    assert zero.equal(neutral)
    assert not zero.equal(other)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_split_too_large_for_one_replay_plays_the_same_episodes(strategy, monkeypatch):
    trace = random_trace(1, users=60, sessions=(3, 6), lengths=(6, 12))
    whole = EpisodePool.of(trace, "agent", default_settings(strategy))
    monkeypatch.setattr(tensor_env, "replay_events", lambda *_: 90)
    partial = EpisodePool.of(trace, "agent", default_settings(strategy))
    assert whole.fits and not partial.fits
    everyone, both = (
        torch.ones(4, dtype=torch.bool),
        [TensorEnv(pool, 4) for pool in (whole, partial)],
    )
    for rows in both:
        rows.seed(torch.arange(4), everyone)
        rows.reset(everyone)
    action = torch.full((4, whole.replay.action_size), 0.1)
    for step in range(40):
        if step == 20:
            saved, both[1] = both[1].state_dict(), TensorEnv(partial, 4)
            both[1].load_state_dict(saved)
        observations = [observe(rows.sessions) for rows in both]
        torch.testing.assert_close(*observations, atol=1e-4, rtol=0)
        outcomes = [rows.step(action)[0] for rows in both]
        assert outcomes[0].ranks.equal(outcomes[1].ranks)
        for rows, outcome in zip(both, outcomes, strict=True):
            rows.reset(outcome.terminated)


def test_episodes_are_drawn_evenly_and_rows_do_not_follow_each_other():
    pool = EpisodePool.of(
        random_trace(0, users=20, sessions=(3, 4), lengths=(3, 4)), "agent", NOISE
    )
    drawn = pool.draw(torch.arange(200)[:, None], torch.arange(200))
    assert (drawn.flatten().bincount() - 2000).abs().max() < 200
    assert (drawn[1:, :-1] == drawn[:-1, 1:]).float().mean() < 0.06


def test_a_split_with_no_decision_names_the_way_out():
    with pytest.raises(InputError, match=r"No session of the agent split.*Lower min_step"):
        EpisodePool.of(random_trace(0), "agent", replace(NOISE, min_step=50))


def test_one_huge_session_does_not_crowd_the_others_out_of_a_sample(monkeypatch):
    monkeypatch.setattr(tensor_env, "replay_events", lambda *_: 200)
    users = random_users(0, users=100, sessions=(3, 4), lengths=(4, 5))
    users[0][1] = np.zeros(190)
    log = log_of(users, 40)
    pool = EpisodePool.sample(Trace(random_model(log), log), "agent", NOISE)
    assert len(pool.episodes) == 50
    assert log.session_users[pool.episodes.sessions].max() > 95


def test_a_short_last_stretch_is_averaged_over_its_own_targets():
    log = log_of([[[0, 1], [1, 2], [0, 1, 2]]], 3)  # of three items, every rank is a hit
    settings = EnvSettings("noise", reward="hit", paired=False, interval=5)
    replay = Replay(Trace(random_model(log), log), log.sessions("test"), settings)
    outcome = replay.advance(replay.decisions(), torch.zeros(1, 8))
    assert (outcome.ranks > 0).sum() == 2
    assert outcome.rewards.tolist() == [1]
