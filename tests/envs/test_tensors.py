"""`array="torch"`."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hgru_gym
from hgru_gym.envs import tensor_env
from hgru_gym.envs.arrays import checked_actions
from hgru_gym.signals.table import FEATURES, SIGNALS, Candidates
from tests.envs.sameness import assert_same

IDS = THESIS, MEMORY, BOOST, SIM = [name for name in gym.registry if name.startswith("HGRU4REC")]
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def assert_equal(tensors, arrays):
    if not isinstance(tensors, dict):
        assert isinstance(tensors, torch.Tensor)
        np.testing.assert_array_equal(tensors.numpy(force=True), arrays)
        return
    tensors, arrays = dict(tensors), dict(arrays)
    if "final_obs" in tensors and not tensors["_final_obs"].any():  # NumPy then has no such keys
        tensors = {key: value for key, value in tensors.items() if "final_" not in key}
    elif "final_obs" in tensors:
        ended = arrays["_final_obs"]
        assert_equal(tensors.pop("final_obs")[ended], np.stack(arrays.pop("final_obs")[ended]))
    assert tensors.keys() == arrays.keys()
    for key in arrays:
        assert_equal(tensors[key], arrays[key])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("name", IDS)
def test_tensors_hold_what_arrays_do(name, mode, device, boost_run):
    options = {"run": boost_run.path, "autoreset_mode": mode, "max_episode_steps": 7}
    options |= {"device": device, "user_ids": False}
    ours, plain = (gym.make_vec(name, 6, array=array, **options) for array in ("torch", "numpy"))
    assert ours.metadata["torch"] and not plain.metadata["torch"]
    plain.action_space.seed(0)
    pairs, ends = [(ours.reset(seed=1), plain.reset(seed=1))], 0
    for _ in range(20):
        actions = plain.action_space.sample() * 0.2
        pairs.append((ours.step(torch.tensor(actions, device=device)), plain.step(actions)))
        ended = pairs[-1][0][2] | pairs[-1][0][3]
        ends += int(ended.sum())
        if mode is AutoresetMode.DISABLED and ended.any():
            pairs.append([envs.reset(options={"reset_mask": ended}) for envs in (ours, plain)])
    for pair in pairs:  # at the end, so that a later step must not have changed a result
        for tensors, arrays in zip(*pair, strict=True):
            assert_equal(tensors, arrays)
    assert ends > 6
    assert {leaf.device for leaf in tree_leaves(pairs[1][0])} == {ours.device}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", IDS)
def test_a_single_env_gives_tensors_too(name):
    ours, plain = gym.make(name, array="torch"), gym.make(name)
    info, expected = ours.reset(seed=2)[1], plain.reset(seed=2)[1]
    assert ours.unwrapped.user_ids[info["user"]] == expected["user"]
    ours.reset(seed=2, options={"session": info["session"]})
    ours = pickle.loads(pickle.dumps(ours.unwrapped))
    action = (ours.neutral_action + 0.2).requires_grad_()
    *results, _ = ours.step(action)
    for result, array in zip(results, plain.step(action.detach().numpy()), strict=False):
        assert_equal(result, array)


class NoHostTensors(TorchDispatchMode):
    """Fails on a copy from the host, which waits for a GPU as a copy to the host does."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        assert not any(x.is_cpu and x.ndim for x in tensors), function
        return function(*arguments, **options or {})


def blank_candidates(sessions, signals, extended):
    """Stands for the signals, which a replay counts on the host before its first step."""
    zeros, rows = sessions.source.model.zeros, len(sessions)
    levels = zeros(rows, len(SIGNALS), 96).byte()
    return Candidates(zeros(rows, 96).int(), zeros(rows, 96), levels, zeros(rows, len(FEATURES)))


@pytest.mark.parametrize(
    ("name", "strategy"),
    [(THESIS, "noise"), (THESIS, "gate"), (MEMORY, "memory"), (BOOST, "boost")]
    + [(SIM, strategy) for strategy in ("slate", "item", "residual", "noise", "gate")],
)
def test_a_step_never_waits_for_the_device(name, strategy, boost_run, monkeypatch):
    # Meta tensors hold no values, so reading one on the host raises.
    monkeypatch.setattr("hgru_gym.envs.memory.reads.timelines", lambda sessions: ())
    if name == BOOST:
        monkeypatch.setattr(
            "hgru_gym.envs.strategies.rerankers.generate_candidates", blank_candidates
        )
    options = {"run": boost_run.path, "strategy": strategy, "max_episode_steps": 5}
    options |= {"device": "meta", "array": "torch"}
    # Envs that are open together share their tables, which are slow to build from meta tensors.
    for envs in [gym.make_vec(name, 4, autoreset_mode=mode, **options) for mode in AutoresetMode]:
        envs.reset(seed=0)
        actions = envs.neutral_action
        envs.step(actions)  # which may fill caches
        with NoHostTensors():
            results = envs.step(actions)
            restarted = envs.reset(options={"reset_mask": results[2] | results[3]})
        assert all(leaf.is_meta for leaf in tree_leaves((results, restarted)))
        assert results[0].shape == envs.observation_space.shape


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_action_that_is_not_finite_is_refused_or_earns_nan(bad, monkeypatch):
    envs, twin = (gym.make_vec(THESIS, 2, array="torch") for _ in "ab")
    envs.reset(seed=0), twin.reset(seed=0)
    actions = envs.neutral_action.clone()
    actions[1, 3] = bad
    with pytest.raises(hgru_gym.InputError, match="finite"):
        envs.step(actions)

    def as_on_a_gpu(space, actions, rows):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "is_cpu", False)
            return checked_actions(space, actions, rows)

    monkeypatch.setattr("hgru_gym.envs.vector.checked_actions", as_on_a_gpu)
    observations, rewards, *_ = envs.step(actions)
    assert rewards.isnan().tolist() == [False, True]
    assert observations.equal(twin.step(twin.neutral_action)[0])


def test_a_policy_on_tensors_is_scored_on_tensors():
    scores = [
        hgru_gym.evaluate_policy(policy, THESIS, "valid", array=array)["policy"]
        for array, policy in (
            ("torch", lambda seen: seen[:, :100].neg() / 4),
            ("numpy", lambda seen: -seen[:, :100] / 4),
        )
    ]
    assert scores[0] == scores[1]


@pytest.mark.parametrize("name", [THESIS, SIM])
def test_a_large_split_is_prepared_bit_by_bit_and_plays_the_same(name, monkeypatch):
    whole = gym.make_vec(name, 3)
    monkeypatch.setattr(tensor_env, "_EAGER_EVENTS", 0)
    monkeypatch.setattr("hgru_gym.envs.options._pools", {})
    lazy, sizes = gym.make_vec(name, 3), []
    assert_same(lazy.reset(seed=0), whole.reset(seed=0))
    while not sizes or sizes[-1] < len(whole._env.dynamics.sessions):
        sizes.append(len(lazy._env.dynamics.sessions))
        assert_same(lazy.step(lazy.neutral_action), whole.step(whole.neutral_action))
        assert_same(lazy.reset(), whole.reset())
    assert sizes[0] <= 3 < len(set(sizes))
