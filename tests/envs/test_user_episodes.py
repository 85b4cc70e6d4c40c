import pickle
import warnings
from dataclasses import asdict, replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode

import hgru_gym
from hgru_gym import sessions as sessions_module
from hgru_gym.envs import tensor_env
from hgru_gym.envs.dynamics import Episodes
from hgru_gym.envs.observations import observe
from hgru_gym.envs.replay import Replay
from hgru_gym.envs.rollouts import play, rollout
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.envs.tensor_env import EpisodePool, TensorEnv, replays
from hgru_gym.models.trace import Trace
from hgru_gym.runs.settings import parse_settings
from lightning_modules.modules.agent import DDPGModule
from lightning_modules.presets import thesis_agent
from tests import references
from tests.envs.sameness import assert_same
from tests.signals.small_worlds import small_trace
from tests.support import QUIET, log_of, random_model, random_trace

USER = EnvSettings("noise", "hit", paired=False, interval=2, min_step=3, carry=True, episode="user")


def action_at(session, seen):
    return (3 * session + seen + torch.arange(8)).sin() / 2


def policy(cursor):
    sessions = torch.from_numpy(cursor.sessions)[:, None]
    return action_at(sessions, cursor.length[:, None])


def plain_user(trace, user, acted, settings, most_open=15):
    """The rank of each event of the sessions `acted`, and each decision's first state, state,
    and the ranks up to the next one."""
    log, network = trace.log, trace.model.network
    own = range(*log.user_offsets[user : user + 2])
    neutral = references.trace(
        network, list(map(log.session_items, own)), log.past_counts[own].tolist()
    )
    starts, ranks, decisions = [(torch.zeros(8),) * 2], {}, []
    for number, session in enumerate(own):
        past, items = log.past_counts[session], log.session_items(session)
        first, read = starts[past] if number - past <= most_open else neutral[number][:2]
        state = first
        for seen, item in enumerate(items):
            since = seen - settings.first_step
            is_due = since >= 0 and not since % settings.interval
            if session in acted and is_due and past + 1 >= settings.min_sessions:
                decisions.append((first, state, []))
                action = action_at(session, seen)
                if settings.strategy == "noise":
                    state = (state + action).clamp(-1, 1)
                else:
                    predicted = references.next_start(network, state, read)[0]
                    state = state + action.relu() * (predicted - state)
            if session in acted:
                rank = references.rank(references.scores(network, state), item)
                ranks[log.session_offsets[session] + seen] = rank
                if decisions:
                    decisions[-1][2].append(rank)
            state = references.step(network, item, state, read)
        known = min(items) < trace.model.n_items
        starts.append(references.next_start(network, state, starts[-1][1]) if known else starts[-1])
    return ranks, decisions


def worlds():
    """The second has sessions that overlap, and items that the model does not know."""
    yield random_trace(1, users=4, model={"propagation": "all"}, sessions=(4, 8), lengths=(1, 9))
    yield small_trace(0, n_items=30, known=12)


@pytest.mark.parametrize("strategy", ["noise", "gate"])
@pytest.mark.parametrize("most_open", [15, 0])
def test_an_action_reaches_later_sessions_as_in_a_plain_loop(strategy, most_open, monkeypatch):
    monkeypatch.setattr(sessions_module, "_MAX_OPEN_SESSIONS", most_open)
    settings, moved = replace(USER, strategy=strategy, min_sessions=2), 0
    for trace in worlds():
        log, ranks = trace.log, {}
        sessions = log.sessions("train")
        for user in np.unique(log.session_users[sessions]):
            own = sessions[log.session_users[sessions] == user]
            plain, decisions = plain_user(trace, user, own, settings, most_open)
            ranks |= plain
            replay = Replay(trace, own, settings)
            steps = list(play(replay, policy))
            for step, (first, state, stretch) in zip(steps, decisions, strict=True):
                cursor = step.before
                seen = observe(cursor)[0]
                torch.testing.assert_close(seen[:8], first, atol=1e-4, rtol=0)
                torch.testing.assert_close(seen[16:24], state, atol=1e-4, rtol=0)
                assert step.rewards.item() == pytest.approx(np.mean(np.array(stretch) <= 5))
                assert step.terminated.item() == (step is steps[-1])
                moved += not torch.allclose(
                    first, trace.starts(own[cursor.slot.tolist()])[0][0], atol=1e-2
                )
        played = rollout(replays(trace, sessions, settings), policy)
        assert played.policy.tolist() == [ranks[event] for event in log.targets(sessions)]
        assert played.opening.tolist() == [ranks[event] for event in log.session_offsets[sessions]]
    assert moved > 5


@pytest.mark.parametrize("strategy", ["noise", "gate", "memory", "boost"])
@pytest.mark.parametrize("min_step", [1, 3])
def test_zero_actions_give_the_frozen_model_exactly(strategy, min_step, monkeypatch):
    monkeypatch.setattr(tensor_env, "replay_events", lambda *_: 150)
    trace = small_trace(0)
    settings = replace(USER, strategy=strategy, interval=1, min_step=min_step, paired=True)
    sessions = trace.log.sessions("train")

    def zero(cursor):
        replay = cursor.source
        assert cursor.state.equal(replay.at(cursor.slot, cursor.length).state)
        assert cursor.users.equal(replay.logged_user_states(cursor.slot))
        return torch.zeros(len(cursor), replay.action_size)

    ranks = rollout(replays(trace, sessions, settings), zero, rewarded=True)
    earned = ranks.rewards.T
    assert ranks.policy.equal(trace.ranks(sessions)) and earned[0].equal(earned[1])
    assert ranks.opening.equal(references.opening_ranks(trace, sessions))


def test_slates_agree_with_the_ranks_of_later_sessions():
    trace = next(worlds())
    settings = replace(
        USER, strategy="gate", reward=lambda o: (o.slate == o.target[:, None]).any(1)
    )
    ranks = rollout(replays(trace, trace.log.sessions("train"), settings), policy, rewarded=True)
    assert ranks.rewards[:, 0].equal((ranks.policy <= 5).float())


def test_a_split_too_large_for_one_replay_plays_the_same_users(monkeypatch):
    trace = random_trace(1, users=40, sessions=(3, 7), lengths=(1, 9))
    whole = EpisodePool.of(trace, "train", USER)
    monkeypatch.setattr(tensor_env, "replay_events", lambda *_: 90)
    parts = EpisodePool.of(trace, "train", USER)
    assert whole.fits and not parts.fits
    everyone, both = (
        torch.ones(4, dtype=torch.bool),
        [TensorEnv(pool, 4) for pool in (whole, parts)],
    )
    for rows in both:
        rows.seed(torch.arange(4), everyone)
        rows.reset(everyone)
    for number in range(40):
        if number == 20:
            saved, both[1] = both[1].state_dict(), TensorEnv(parts, 4)
            both[1].load_state_dict(saved)
        seen = [observe(rows.sessions) for rows in both]
        torch.testing.assert_close(*seen, atol=1e-4, rtol=0)
        for rows in both:
            rows.reset(rows.step(policy(rows.sessions))[0].terminated)


def test_samples_and_shares_hold_whole_users():
    log = random_trace(0, users=60, sessions=(3, 7), lengths=(1, 6)).log
    sessions = log.sessions("train")
    spans, scorable = Episodes(log, sessions, USER), sessions[log.session_lengths[sessions] > 1]
    shares = [spans.starting_in(scorable[rank::3]) for rank in range(3)]
    assert sorted(log.targets(np.concatenate(shares))) == log.targets(sessions).tolist()
    for part in (*shares, spans.thin(200), *spans.chunks(50)):
        theirs = np.isin(log.session_users[sessions], log.session_users[part])
        assert 0 < len(part) < len(sessions) and part.tolist() == sessions[theirs].tolist()


def test_with_no_user_level_an_action_ends_with_its_session():
    log = log_of([[[0, 1, 2, 3, 4]] * 4], 40)
    trace = Trace(random_model(log, hierarchical=False), log)
    sessions = log.sessions("train")
    ours, theirs = (
        rollout([Replay(trace, sessions, replace(USER, episode=kind))], policy).policy
        for kind in ("user", "session")
    )
    assert ours.equal(theirs)


@pytest.mark.parametrize("env_id", ["HGRU4REC-v0", "HGRU4REC-Memory-v0", "HGRU4REC-Boost-v0"])
def test_the_checker_passes_and_an_episode_is_a_users_sessions(env_id, boost_run):
    env = gym.make(env_id, run=boost_run.path, split="test", episode="user").unwrapped
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(env, skip_render_check=True)
    log, settings = boost_run.log, replace(env.options.settings, episode="session")
    playable = Episodes.playable(log, "test", settings).sessions
    user = np.bincount(log.session_users[playable]).argmax()
    own, visited, ended = playable[log.session_users[playable] == user], [], False
    env.reset(options={"session": int(own[-1])})
    while not ended:
        _, _, ended, _, info = env.step(env.neutral_action + 0.1)
        visited.append(info["session"])
    assert len(own) > 1 and list(dict.fromkeys(visited)) == own.tolist()


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_the_native_env_equals_sync_vector_env_and_its_own_pickle(mode, boost_run):
    options = {"run": boost_run.path, "episode": "user", "min_sessions": 1, "top_k": 2}
    native = gym.make_vec("HGRU4REC-v0", 3, autoreset_mode=mode, **options)
    plain = gym.make_vec("HGRU4REC-v0", 3, "sync", {"autoreset_mode": mode}, **options)
    assert_same(native.reset(seed=1), plain.reset(seed=1))
    ends = 0
    for number, action in enumerate(np.random.default_rng(0).normal(0, 0.2, (30, 3, 16))):
        native = pickle.loads(pickle.dumps(native)) if number == 11 else native
        assert_same(ours := native.step(action), plain.step(action))
        ends += ours[2].sum()
        if mode is AutoresetMode.DISABLED and ours[2].any():
            assert_same(*(env.reset(options={"reset_mask": ours[2]}) for env in (native, plain)))
    assert ends > 3


def test_evaluate_policy_counts_the_openings_that_actions_reach(boost_run):
    def score(episode):
        return hgru_gym.evaluate_policy(
            lambda seen: np.ones((len(seen), 16)),
            "HGRU4REC-v0",
            run=boost_run.path,
            episode=episode,
        )

    user, session = score("user"), score("session")
    assert (
        session["policy"]["opening"] == session["neutral"]["opening"] == user["neutral"]["opening"]
    )
    assert user["policy"]["opening"] != user["neutral"]["opening"]


@pytest.mark.parametrize("schedule", ["steady", "thesis"])
def test_the_thesis_agent_trains_over_users_and_is_judged_on_all_of_valid(boost_run, schedule):
    short = {"epochs": 2, "steps": 200, "rows": 20, "updates": 1, "buffer_passes": 1}
    settings = replace(thesis_agent("noise"), schedule=schedule, **short)
    QUIET.fit(module := DDPGModule(str(boost_run.path), settings, "trial", store=False))
    log, pool = boost_run.log, module.learner.pool
    assert pool.episodes.counts.max() > 1
    assert {row["valid/targets"] for row in module.history} == {
        len(log.targets(log.sessions("valid")))
    }


def test_settings_stored_with_no_episode_keep_single_sessions():
    stored = asdict(thesis_agent("gate").env)
    assert stored.pop("episode") == "user"
    assert parse_settings(EnvSettings, stored).episode == "session"
