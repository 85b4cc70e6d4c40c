"""Tianshou's DDPG on many copies of the thesis's env, which share one copy of the model."""

import gymnasium as gym
import numpy as np
import torch
from tianshou.algorithm.modelfree.ddpg import DDPG, ContinuousDeterministicPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.exploration import GaussianNoise
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorDeterministic, ContinuousCritic

ENV_ID = "hgru_gym:HGRU4REC-v0"
STEPS = 2000

torch.manual_seed(0)
np.random.seed(0)  # noqa: NPY002 (Tianshou's noise uses the global generator)
envs = DummyVectorEnv([lambda: gym.make(ENV_ID)] * 20)
envs.seed(0)
observation_space, action_space = envs.observation_space[0], envs.action_space[0]

layers = {"state_shape": observation_space.shape, "hidden_sizes": [64, 64]}
actor = ContinuousActorDeterministic(preprocess_net=Net(**layers), action_shape=action_space.shape)
critic = ContinuousCritic(
    preprocess_net=Net(**layers, action_shape=action_space.shape, concat=True)
)
policy = ContinuousDeterministicPolicy(
    actor=actor,
    exploration_noise=GaussianNoise(sigma=0.25),
    action_space=action_space,
    action_scaling=False,
)
algorithm = DDPG(
    policy=policy,
    policy_optim=AdamOptimizerFactory(lr=3e-4),
    critic=critic,
    critic_optim=AdamOptimizerFactory(lr=2e-3),
    gamma=0,  # so that the critic's values can be checked against the rewards
)
buffer = VectorReplayBuffer(STEPS, len(envs))
algorithm.run_training(
    OffPolicyTrainerParams(
        training_collector=Collector(algorithm, envs, buffer, exploration_noise=True),
        max_epochs=1,
        epoch_num_steps=STEPS,
        collection_step_num_env_steps=1000,
        update_step_num_gradient_steps_per_sample=0.1,
        batch_size=256,
        show_progress=False,
    )
)

# Too few steps to beat the neutral policy, but enough for the critic to fit the rewards.
stored = buffer[:]
values = critic(stored.obs, stored.act).numpy(force=True).ravel()
explained = 1 - np.mean((values - stored.rew) ** 2) / stored.rew.var()
print(f"The critic explains {explained:.0%} of the variance of {len(stored)} stored rewards.")
assert explained > 0  # better than the best constant
assert stored.terminated.any() and not stored.truncated.any()
