"""TorchRL's PPO loss and collector on the batched env, with tensors going in and coming out."""

import gymnasium as gym
import torch
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss

import hgru_gym

ENV_ID = "HGRU4REC-Boost-v0"
STEPS, BATCH, MINIBATCH = 64 * 4096, 4096, 512

torch.manual_seed(0)
options = {"observation": "features", "array": "torch"}
# TorchRL refuses the default mode, NextStep. In this one it resets the envs that have ended.
envs = gym.make_vec(ENV_ID, 1024, autoreset_mode="Disabled", **options)
env = GymWrapper(envs, convert_actions_to_numpy=False)
env.set_seed(0)
features, actions = env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]

# The policy starts near the neutral action, zero. More noise would drown the model's ranking.
network = MLP(features, actions, num_cells=[64, 64])
for parameter in network[-1].parameters():
    torch.nn.init.zeros_(parameter)
gaussian = torch.nn.Sequential(network, AddStateIndependentNormalScale(actions, init_value=-2.0))
actor = ProbabilisticActor(
    TensorDictModule(gaussian, ["observation"], ["loc", "scale"]),
    in_keys=["loc", "scale"],
    distribution_class=IndependentNormal,
    return_log_prob=True,
)
critic = ValueOperator(MLP(features, 1, num_cells=[64, 64]))
loss = ClipPPOLoss(actor, critic, entropy_bonus=False, normalize_advantage=True)
optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)

collector = Collector(
    env, actor, frames_per_batch=BATCH, total_frames=STEPS, auto_register_policy_transforms=False
)
for rollout in collector:
    batch = rollout.reshape(-1)
    with torch.no_grad():
        # An action changes only the next ranking, so a step's return is its reward.
        batch["value_target"] = batch["next", "reward"]
        batch["advantage"] = batch["value_target"] - critic(batch)["state_value"]
    for _ in range(2):
        for indices in torch.randperm(BATCH).split(MINIBATCH):
            losses = loss(batch[indices])
            optimizer.zero_grad()
            (losses["loss_objective"] + losses["loss_critic"]).backward()
            optimizer.step()

result = hgru_gym.evaluate_policy(network, ENV_ID, split="valid", **options)
print(result["paired"]["all"]["mrr@5"])
assert result["verdict"] == "helped"
