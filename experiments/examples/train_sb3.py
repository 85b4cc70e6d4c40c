"""Stable-Baselines3's TD3 on the batched env, scored on the test split."""

import numpy as np
from stable_baselines3 import TD3
from stable_baselines3.common.noise import NormalActionNoise

import hgru_gym

options = {"env_id": "HGRU4REC-Memory-v0", "observation": "features"}
envs = hgru_gym.sb3.make_vec_env(num_envs=256, **options)
noise = NormalActionNoise(np.zeros(envs.action_space.shape), np.full(envs.action_space.shape, 0.25))
settings = {"batch_size": 512, "learning_starts": 10_000, "gradient_steps": 2, "policy_delay": 4}
settings |= {"action_noise": noise, "policy_kwargs": {"net_arch": [64, 64]}, "seed": 0}
# Without carry an action changes only the next ranking, so there is nothing to discount.
model = TD3("MlpPolicy", envs, gamma=0, **settings).learn(125_000)

result = hgru_gym.evaluate_policy(lambda x: model.predict(x, deterministic=True)[0], **options)
for name in ("recall@5", "mrr@5"):
    print(name, *(result[part]["all"][name] for part in ("neutral", "policy", "paired")))
assert result["verdict"] == "helped"
