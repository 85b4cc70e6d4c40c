"""TorchRL's DDPG loss and collector on the native vector env."""

import gymnasium as gym
import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymWrapper
from torchrl.modules import MLP, Actor, AdditiveGaussianModule, ValueOperator
from torchrl.objectives import DDPGLoss, SoftUpdate

import hgru_gym

ENV_ID = "HGRU4REC-Memory-v0"
STEPS = 30_000

torch.manual_seed(0)
# TorchRL refuses the default mode, NEXT_STEP. In this one it reads infos, and takes no text.
options = {"observation": "features", "autoreset_mode": "SameStep", "user_ids": False}
env = GymWrapper(gym.make_vec(ENV_ID, 250, **options))
env.set_seed(0)
features, actions = env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]

layers = {"num_cells": [64, 64], "activation_class": torch.nn.ReLU}
network = MLP(features, actions, **layers).append(torch.nn.Tanh())
actor = Actor(network)
critic = ValueOperator(MLP(features + actions, 1, **layers), in_keys=["observation", "action"])
loss = DDPGLoss(actor, critic)
loss.make_value_estimator(gamma=0.0)
targets = SoftUpdate(loss, tau=0.005)
optimizer = torch.optim.Adam(
    [{"params": actor.parameters(), "lr": 3e-4}, {"params": critic.parameters(), "lr": 2e-3}]
)

noise = AdditiveGaussianModule(env.action_spec_unbatched, sigma_init=0.25)
explorer = TensorDictSequential(actor, noise)
buffer = ReplayBuffer(storage=LazyTensorStorage(STEPS), batch_size=256)
for batch in Collector(env, explorer, frames_per_batch=1000, total_frames=STEPS):
    buffer.extend(batch.reshape(-1))
    for _ in range(10):
        losses = loss(buffer.sample())
        optimizer.zero_grad()
        (losses["loss_actor"] + losses["loss_value"]).backward()
        optimizer.step()
        targets.step()

result = hgru_gym.evaluate_policy(
    lambda x: network(torch.from_numpy(x)), ENV_ID, split="valid", observation="features"
)
print(result["paired"]["all"]["mrr@5"])
assert result["verdict"] == "helped"
