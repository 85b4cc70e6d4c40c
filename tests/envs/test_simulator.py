import math
import pickle
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

import hgru_gym
from hgru_gym import Feedback, InputError, LoggedUser, User
from hgru_gym._support.seeding import uniforms
from hgru_gym.envs import tensor_env
from hgru_gym.envs.observations import observe
from hgru_gym.envs.replay import Replay
from hgru_gym.envs.rollouts import rollout
from hgru_gym.envs.settings import EnvSettings, simulator_settings
from hgru_gym.envs.strategies import STRATEGIES
from hgru_gym.envs.tensor_env import EpisodePool, TensorEnv
from hgru_gym.envs.users import MAX_EVENTS
from hgru_gym.models.trace import Trace
from tests import references
from tests.envs.sameness import assert_same
from tests.envs.test_rewards import priced
from tests.signals.small_worlds import model_of, random_sessions, small_trace, timed_log
from tests.support import log_of, random_model

SIM = "HGRU4REC-Sim-v1"
EVERYONE = torch.ones(1, dtype=torch.bool)


def started(trace, settings, episodes, split="train"):
    """An env for each of `episodes`, whose seed is that number too."""
    env, chosen = TensorEnv(EpisodePool.of(trace, split, settings), len(episodes)), episodes
    env.seed(chosen, chosen >= 0)
    env.reset(chosen >= 0, chosen)
    return env


def action_at(step, size):
    return (step + 2.0 * torch.arange(size)).sin() / 2


def plain_episode(trace, sessions, settings, seed):
    """Each step's state, misses, slates shown so far, slate, item, click and events."""
    log, network, steps = trace.log, trace.model.network, []
    earlier = list(map(log.session_items, range(*log.past(sessions[0]))))
    state, user, _ = references.trace(network, [*earlier, [0]])[-1]
    skips = False
    for place, session in enumerate(sessions):
        if skips:
            skips = False
            continue
        first, *wanted = log.session_items(session).tolist()
        state, taken, misses, shown = references.step(network, first, state, user), [first], 0, []
        observed = 0  # an item that was overlooked and then found resets this count too
        if steps:
            steps[-1]["events"] += 1
        while wanted:
            key = torch.tensor([[seed], [0], [place * MAX_EVENTS + len(taken)]])
            churn, *looks, leave = uniforms(*key, settings.slate_size + 2)[0].tolist()
            step = {"state": state, "misses": observed, "shown": list(shown)}
            if settings.strategy == "noise":
                state = (state + action_at(len(steps), 8)).clamp(-1, 1)
            ranking = np.argsort(-np.array(references.scores(network, state)))
            if settings.strategy == "slate":
                step["candidates"] = ranking[:32]
                ranking = ranking[
                    np.argsort(np.arange(32) / 32 - action_at(len(steps), 32).numpy())
                ]
            slate = ranking[: settings.slate_size].tolist()
            attention = settings.attention or [1 / math.log2(2 + p) for p in range(len(slate))]
            seen = [x for x, look, p in zip(slate, looks, attention, strict=True) if look < p]
            clicks = [item for item in seen if item in wanted]
            misses = 0 if clicks else misses + 1
            item = (clicks or wanted)[0] if leave >= settings.impatience * misses else -1
            steps.append(step | {"slate": slate, "item": item, "clicked": bool(clicks)})
            steps[-1]["events"] = int(item >= 0)
            shown.append(slate)
            observed = 0 if item in slate else observed + 1
            if item < 0:
                skips = churn < settings.churn
                break
            wanted.remove(item)
            taken.append(item)
            state = references.step(network, item, state, user)
        if min(taken) < trace.model.n_items:
            state, user = references.next_start(network, state, user)
        else:
            state = torch.tanh(network.session_init(user))
    return steps


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "slate"},
        {"strategy": "slate", "slate_size": 3, "attention": [0.9, 0.1, 0.6], "impatience": 0},
        {"strategy": "noise", "carry": True},
        {"strategy": "noise", "carry": True, "episode": "user", "churn": 0.5},
    ],
    ids=str,
)
def test_the_simulator_equals_a_plain_loop_over_one_user(options):
    settings = simulator_settings(**{"reward": "events", "impatience": 0.1} | options)
    trace, endings = small_trace(2, 44, 40, overlap=False), set()
    episodes = EpisodePool.of(trace, "train", settings).episodes
    for number in range(len(episodes)):
        env = started(trace, settings, torch.tensor([number]))
        plain = plain_episode(trace, episodes.take([number]), settings, number)
        for count, wanted in enumerate(plain):
            seen = observe(env.sessions)[0]
            torch.testing.assert_close(seen[16:24], wanted["state"], atol=1e-4, rtol=0)
            assert seen[-1] == pytest.approx(math.log1p(wanted["misses"]))
            for item, found in zip(wanted.get("candidates", ()), seen[-33:-1], strict=False):
                places = [slate.index(item) for slate in wanted["shown"] if item in slate]
                assert found == pytest.approx(math.log1p(sum(1 / np.log2(2 + np.array(places)))))
            step, reward = env.step(action_at(count, env.dynamics.action_size)[None])
            found = [values[0].tolist() for values in step.info().values()]
            assert found == [wanted["slate"], wanted["item"], wanted["clicked"]]
            assert (reward, step.terminated) == (wanted["events"], count == len(plain) - 1)
            endings.add((wanted["clicked"], wanted["item"] < 0))
    assert len(endings) == (3 if settings.impatience else 2)


@pytest.mark.parametrize("strategy", ["memory", "boost", "slate"])
def test_its_inputs_are_those_of_a_log_that_held_the_simulated_session(strategy):
    sessions, model = random_sessions(1, 50, True), model_of(40)
    trace = Trace(model, timed_log(sessions, 50, True))
    env = started(trace, simulator_settings(strategy, impatience=0), torch.arange(3), "test")
    for count in range(4):
        env.step(action_at(count, env.dynamics.action_size).expand(3, -1))
    batch, reordered = env.sessions, 0
    for row, (number, length) in enumerate(zip(batch.sessions, batch.length, strict=True)):
        user, split, times, logged = sessions[number]
        items = batch.items[row, :length].numpy()
        reordered += (items != logged[:length]).any()
        other = [
            *sessions[:number],
            (user, split, times[:1].repeat(length), items),
            *sessions[number + 1 :],
        ]
        replay = Replay(
            Trace(model, timed_log(other, 50, True)),
            batch.sessions[[row]],
            EnvSettings(strategy, signals=strategy == "boost"),
        )
        wanted = replay.at(torch.tensor([0]), length[None])
        for name, found in batch.inputs.items():
            tolerance = 1 if name == "signals" else 0.01
            torch.testing.assert_close(found[row], wanted[name][0], atol=tolerance, rtol=0)
    assert reordered


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("seed", "forward"), [(0, True), (1, True), (2, False)])
def test_no_observation_depends_on_the_items_that_the_user_still_wants(strategy, seed, forward):
    rng, model = np.random.default_rng(seed), model_of(40, seed)
    log = priced(timed_log(random_sessions(seed, 50, forward), 50, forward))
    extra = {"boost": {"value_signal": True}, "item": {"signals": True}}.get(strategy, {})
    settings = simulator_settings(strategy, impatience=0, attention=[0] * 5, **extra)
    split = ["test", "agent", "agent"][seed]
    sessions = EpisodePool.of(Trace(model, log), split, settings).episodes.sessions
    number = log.session_lengths[sessions].argmax()
    taken = rng.integers(1, log.session_lengths[sessions[number]] - 1)
    wanted = log.events(sessions[[number]])[taken:]
    items, values = log.items.copy(), log.event_values.copy()
    items[wanted] = (items[wanted] + rng.integers(1, 40, len(wanted))) % 40
    values[wanted] = 1000
    observations = []
    for one in (log, replace(log, items=items, event_values=values)):
        env = started(Trace(model, one), settings, torch.tensor([number]), split)
        observations.append([])
        for count in range(taken + 1):  # a user who looks at nothing takes the items in order
            observations[-1].append(observe(env.sessions))
            env.step(action_at(count, env.dynamics.action_size)[None].round())
    ours, theirs = map(torch.cat, observations)
    assert ours[:-1].equal(theirs[:-1]) and not ours[-1].equal(theirs[-1])


@pytest.mark.parametrize("strategy", ["noise", "gate", "memory", "slate"])
def test_replay_is_the_fast_path_for_the_logged_user(strategy):
    trace, carry = small_trace(0), strategy != "slate"
    settings = simulator_settings(
        strategy, user=LoggedUser, carry=carry, reward="mrr", slate_size=20
    )
    sessions = EpisodePool.of(trace, "train", settings).episodes.sessions
    env = started(trace, settings, torch.arange(len(sessions)))

    def policy(batch):
        return action_at(batch.length[:, None], batch.source.action_size)

    rewards = torch.stack([env.step(policy(env.sessions))[1] for _ in range(17)], 1)
    replay = Replay(trace, sessions, EnvSettings(strategy, "mrr", carry=carry, signals=False))
    logged = np.arange(17) < trace.log.session_lengths[sessions, None] - 1
    assert rewards[logged].equal(rollout([replay], policy, rewarded=True).rewards[:, 0])
    assert rewards[logged].any()


def test_a_session_ends_at_the_limit_and_a_large_split_is_thinned(monkeypatch):
    log = log_of([[np.arange(300) % 3]] * 9, 3)
    trace, settings = (
        Trace(random_model(log), log),
        simulator_settings(impatience=0, reward="events"),
    )
    monkeypatch.setattr(tensor_env, "MAX_SIMULATED_SESSIONS", 3)
    env = started(trace, settings, torch.arange(3), "test")
    assert env.sessions.sessions.tolist() == [0, 3, 6]
    ended = [bool(env.step(torch.zeros(3, 32))[0].terminated.any()) for _ in range(MAX_EVENTS)]
    assert ended.index(True) == MAX_EVENTS - 2


@pytest.mark.parametrize(
    "options",
    [{}, {"strategy": "item"}, {"strategy": "boost"}, {"strategy": "gate", "episode": "user"}],
)
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_the_native_env_equals_sync_vector_env_and_its_own_pickle(mode, options, boost_run):
    options = options | {"run": boost_run.path, "impatience": 0.2}
    native = gym.make_vec(SIM, 4, autoreset_mode=mode, **options)
    plain = gym.make_vec(SIM, 4, "sync", {"autoreset_mode": mode}, **options)
    assert_same(native.reset(seed=1), plain.reset(seed=1))
    native.action_space.seed(0)
    ends = 0
    for number in range(16):
        native = pickle.loads(pickle.dumps(native)) if number == 7 else native
        assert_same(ours := native.step(action := native.action_space.sample()), plain.step(action))
        ends += ours[2].sum()
        if mode is AutoresetMode.DISABLED and ours[2].any():
            assert_same(*(env.reset(options={"reset_mask": ours[2]}) for env in (native, plain)))
    assert ends > 2


def test_infos_slices_and_rendering():
    env = gym.make(SIM, strategy="item", render_mode="ansi", impatience=1).unwrapped
    _, info = env.reset(seed=0)
    assert list(env.observation_slices)[-3:] == ["features", "shown", "misses"]
    assert set(info) == {"user", "session", "position", "candidates", "slate", "target", "clicked"}
    assert (info["position"], info["target"]) == (2, -1)
    names = [env.item_ids[item] for item in info["candidates"]]
    assert env.render().endswith(f"neutral: {', '.join(names[:5])}\n")
    _, reward, ended, _, info = env.step(31)
    assert [env.item_ids[item] for item in info["slate"]] == [names[31], *names[:4]]
    assert (reward, ended, info["target"] < 0) == (info["clicked"], *[not info["clicked"]] * 2)
    assert ("gave up" in env.render()) == ended
    env.reset()
    with pytest.raises(InputError, match="from 0 to 31"):
        env.step(32)


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_the_withdrawn_version_points_to_the_new_one():
    with pytest.raises(gym.error.DeprecatedEnv, match="Sim-v1"):
        gym.make("HGRU4REC-Sim-v0")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pull": 5}, "Unknown option 'pull'.*impatience"),
        ({"interval": 2}, "Unknown option"),
        ({"impatience": -0.1}, "impatience must be"),
        ({"churn": 2}, "churn must be"),
        ({"attention": [1, 0.5]}, "each of the slate's 5"),
        ({"attention": 0.5}, "list of probabilities"),
        ({"slate_size": 33}, "slate_size must be"),
        ({"strategy": "boost", "signals": False}, "does not take signals"),
        ({"user": "absent.User"}, "cannot be imported"),
        ({"user": int}, "subclass of hgru_gym.User"),
        ({"top_k": 3}, "Unknown option 'top_k'"),
    ],
)
def test_bad_options_say_what_to_do(options, message):
    with pytest.raises(InputError, match=message):
        gym.make(SIM, **options)


@pytest.mark.parametrize(
    ("respond", "message"),
    [
        (lambda slate: slate[:, 0], "must return a Feedback"),
        (lambda slate: Feedback(slate, slate > 0, slate > 0), r"shape \(1,\)"),
        (lambda slate: Feedback(slate[:, 0] + 10**6, ~EVERYONE, EVERYONE), "that the log lacks"),
        (lambda slate: Feedback(slate[:, 0] * 0 - 1, EVERYONE, EVERYONE), "was not shown"),
        (
            lambda slate: Feedback(slate[:, 0], EVERYONE, EVERYONE, slate),
            "first value from `start`",
        ),
    ],
)
def test_a_faulty_user_is_named(respond, message):
    kind = type("Faulty", (User,), {"respond": lambda self, sessions, slate, draws: respond(slate)})
    env = gym.make(SIM, user=kind)
    env.reset(seed=0)
    with pytest.raises(InputError, match=f"Faulty.respond.*{message}"):
        env.step(env.unwrapped.neutral_action)


@pytest.mark.parametrize("episode", ["session", "user"])
def test_evaluate_policy_totals_the_episodes_that_the_env_plays(episode):
    def policy(observations):
        return -observations[:, -33:-1]  # avoid what has been shown

    options = {"split": "test", "reward": "events", "impatience": 0.1, "episode": episode}
    scores = hgru_gym.evaluate_policy(policy, SIM, episodes=200, seed=3, **options)["policies"]
    envs = gym.make_vec(SIM, 200, **options)
    (seen, _), running, totals = envs.reset(seed=3), np.ones(200, bool), np.zeros(2)
    while running.any():
        seen, rewards, ended, _, info = envs.step(policy(seen))
        totals += rewards[running].sum(), info["clicked"][running].sum()
        running &= ~ended
    means = [scores["policy"][name]["mean"] for name in ("events", "clicks")]
    assert means == pytest.approx(totals / 200 + [1, 0])
    assert scores["neutral"]["clicks"]["gain"] == 0 != scores["policy"]["clicks"]["gain"]
