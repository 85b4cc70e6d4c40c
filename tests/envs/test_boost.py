import pickle
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from hgru_gym import InputError, evaluate_policy
from hgru_gym.envs import tensor_env
from hgru_gym.envs.observations import observe
from hgru_gym.envs.replay import Replay
from hgru_gym.envs.rollouts import rollout
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.envs.strategies.rerankers import SIGNAL_GAIN, Boost, count_matches
from hgru_gym.envs.tensor_env import replays
from hgru_gym.signals.selection import FROM_MODEL
from hgru_gym.signals.table import FEATURES, LEVELS
from tests import references
from tests.signals.small_worlds import small_trace

BOOST, ACTIONS = "HGRU4REC-Boost-v0", list(Boost.actions)
FORMAT_1 = Path(__file__).parents[1] / "stored" / "format_1"
catalogues = pytest.mark.parametrize(("n_items", "known"), [(9, 6), (400, 150)])


def replay_of(trace, **options):
    return Replay(trace, np.arange(len(trace.log.session_times)), EnvSettings(**options))


def weighing(**weights):
    return torch.tensor([weights.get(name, 0.0) for name in ACTIONS])


@catalogues
def test_scores_ranks_rewards_and_losses_follow_the_formula(n_items, known):
    replay = replay_of(small_trace(0, n_items, known))
    cursors, generator = replay.decisions(), torch.Generator().manual_seed(0)
    actions = torch.rand(len(cursors), len(ACTIONS), generator=generator) * 2.2 - 1.1
    tried = replay.try_actions(cursors, torch.stack([actions, 0 * actions], 1))
    actions = actions.clamp(-1, 1)
    scores, outcome = replay.strategy.scores(cursors, actions), replay.advance(cursors, actions)
    assert tried[:, 0].equal(outcome.rewards) and not tried[:, 1].any()
    losses = replay.strategy.cross_entropy(cursors, actions)
    tables = [cursors[name] for name in ("candidates", "logp", "signals")]
    for row in range(0, len(actions), 3):
        items, logp, signals = (table[row] for table in tables)
        weights, real = actions[row].double(), items >= 0
        wanted = (1 + weights[0]) * logp + SIGNAL_GAIN * weights[1:] @ signals.double() / LEVELS
        items, wanted = items[real].tolist(), wanted[real]
        torch.testing.assert_close(scores[row, items].double(), wanted, atol=1e-4, rtol=0)
        plain = references.scores(replay.model.network, cursors.state[row])
        others = sorted(set(range(known)) - {*items}, key=lambda item: -plain[item])
        listed = scores[row].argsort(descending=True)[: scores[row].isfinite().sum()]
        assert set(listed[: len(items)].tolist()) == {*items}
        assert set(listed[len(items) :].tolist()) == {*others}
        assert (scores[row, others].diff() <= 1e-5).all()
        target = replay.log.session_items(cursors.slot[row])[cursors.length[row]]
        rank, loss = 21, 0
        if target in items:
            rank = references.rank(wanted.tolist(), items.index(target))
            loss = -wanted.log_softmax(0)[items.index(target)]
        neutral = references.rank(plain, target)
        assert (outcome.ranks[row], outcome.neutral_ranks[row]) == (rank, neutral)
        gains = [(one <= 20) / np.log2(1 + one) for one in (rank, neutral)]
        assert outcome.rewards[row] == pytest.approx(gains[0] - gains[1], abs=1e-6)
        assert losses[row] == pytest.approx(float(loss), abs=1e-4)


@catalogues
@pytest.mark.parametrize("forward", [True, False])
@pytest.mark.parametrize("scale", [0.0, 0.5])
def test_with_no_signal_weighed_the_ranks_are_the_models(
    n_items, known, forward, scale, monkeypatch
):
    monkeypatch.setattr(tensor_env, "replay_events", lambda *_: 200)
    # Under any action but zero, an unknown item may follow the few known ones.
    trace = small_trace(1, known if scale else n_items, known, forward)
    sessions = np.arange(len(trace.log.session_times))

    def policy(cursor):
        return weighing(model=scale).expand(len(cursor), -1)

    ranks = rollout(replays(trace, sessions, EnvSettings()), policy)
    assert ranks.policy.equal(trace.ranks(sessions)) and ranks.policy.equal(ranks.neutral)
    assert ranks.opening.equal(references.opening_ranks(trace, sessions))


def test_it_can_recommend_an_item_that_the_model_never_saw():
    replay = replay_of(small_trace(0, 60, 20))
    cursors = replay.decisions()
    action = weighing(model=-0.9, past_faded=1.0, live_faded=0.5).expand(len(cursors), -1)
    outcome, unknown = replay.advance(cursors, action), cursors["targets"] >= 20
    assert (outcome.neutral_ranks[unknown] == 21).all()
    assert (outcome.ranks[unknown] == 1).any()
    assert (outcome.ranks[unknown & (cursors.length == 0)] <= 5).any()


@pytest.mark.parametrize(
    ("options", "seen"),
    [({}, [0, 1, 2, 3]), ({"min_step": 2}, [2, 3]), ({"interval": 2, "carry": True}, [1, 3])],
)
def test_it_decides_at_the_start_only_if_it_decides_at_every_event(options, seen):
    trace = small_trace()
    session = np.flatnonzero(trace.log.session_lengths == 4)[-1:]
    everywhere, replay = (Replay(trace, session, EnvSettings(**one)) for one in ({}, options))
    cursors = replay.decisions()
    assert cursors.length.tolist() == seen
    action = weighing(mixture=0.5, past_had=0.5).expand(len(seen), -1)
    ours, theirs = (
        one.advance(one.at(cursors.slot, cursors.length), action).ranks[: len(seen)]
        for one in (replay, everywhere)
    )
    assert ours.equal(theirs)
    torch.testing.assert_close(
        observe(cursors), observe(everywhere.at(cursors.slot, cursors.length))
    )


def test_a_cutoff_beyond_the_models_candidates_is_refused():
    replace(EnvSettings(cutoff=FROM_MODEL), strategy="memory", cutoff=FROM_MODEL + 1)
    with pytest.raises(InputError, match="cutoff must be"):
        EnvSettings(cutoff=FROM_MODEL + 1)


def test_an_episode_opens_with_an_empty_session_and_features_leave_the_states_out(boost_run):
    env, short = (
        gym.make(BOOST, run=boost_run.path, observation=kind, render_mode="ansi").unwrapped
        for kind in ("all", "features")
    )
    assert env.observation_space.shape == (3 * 16 + 1 + len(FEATURES),)
    assert env.action_space.shape == (len(ACTIONS),)
    (observation, info), parts = env.reset(seed=0), env.observation_slices
    np.testing.assert_array_equal(short.reset(seed=0)[0], observation[parts["features"]])
    np.testing.assert_array_equal(observation[parts["init"]], observation[parts["session"]])
    assert observation[parts["log_step"]] == 0
    assert observation[parts["features"]][FEATURES.index("session_opening")] == 1
    assert "event 0 of" in env.render() and "agent:" not in env.render()
    log, ended = boost_run.log, False
    for position, item in enumerate(log.session_items(info["session"]), 1):
        assert not ended
        observation, _, ended, _, info = env.step(weighing(mixture=0.5, past_had=0.4).numpy())
        assert info["position"] == position and observation in env.observation_space
        target, *lines = env.render().splitlines()[2:]
        assert target.split()[-1] == log.item_ids[item]
        for line, key in zip(lines, ("neutral_ranks", "ranks"), strict=True):
            assert line.endswith(f" {min(info[key][0], 20)})")
            assert (f" {log.item_ids[item]}," in line.replace(" (", ",")) == (info[key][0] <= 5)
    assert ended
    assert pickle.loads(pickle.dumps(env)).render().endswith("the session has ended\n")


def test_a_policy_is_scored_on_openings_too(boost_run):
    def scored(**weights):
        action = weighing(**weights).numpy()
        return evaluate_policy(
            lambda rows: np.tile(action, (len(rows), 1)), BOOST, run=boost_run.path
        )

    zero, other = scored(), scored(mixture=1.0, past_faded=0.5)
    assert zero["policy"] == zero["neutral"] == other["neutral"]
    assert other["policy"]["opening"] != other["neutral"]["opening"]


@pytest.mark.parametrize("make", [gym.make, gym.make_vec])
def test_a_run_of_format_1_is_told_that_it_lacks_event_times(make):
    with pytest.raises(InputError, match=r"each event's time.*format 1.*hgru run LOG"):
        make(BOOST, run=FORMAT_1)


@pytest.mark.parametrize("strategy", ["boost", "slate", "memory"])
def test_reading_in_parts_and_skipping_the_ends_changes_no_decision(strategy, monkeypatch):
    trace, settings = small_trace(0, 400, 150), EnvSettings(strategy)
    sessions = np.arange(len(trace.log.session_times))
    whole = Replay(trace, sessions, settings)
    monkeypatch.setattr("hgru_gym.envs.replay._READ_ROWS", 37)
    lean = Replay(trace, sessions, settings, observes_ends=False)
    torch.testing.assert_close(*(observe(one.decisions()) for one in (lean, whole)))


def test_matches_are_counted_alike_on_every_device(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    candidates, items = (torch.randint(-1, 9, (20, n), generator=generator).int() for n in (6, 11))
    weights = torch.rand(11, generator=generator)
    expected = [
        [float(weights[(taken == item) & (item >= 0)].sum()) for item in own]
        for own, taken in zip(candidates, items, strict=True)
    ]
    for is_cpu in (True, False):
        monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu)
        np.testing.assert_allclose(count_matches(candidates, items, weights), expected, atol=1e-6)
