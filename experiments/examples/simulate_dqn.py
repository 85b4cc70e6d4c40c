"""Stable-Baselines3's DQN chooses the one item to show to a simulated user."""

from stable_baselines3 import DQN

import hgru_gym

options = {"strategy": "item", "slate_size": 1, "reward": "clicks", "observation": "features"}
envs = hgru_gym.sb3.make_vec_env("HGRU4REC-Sim-v0", 256, **options)
settings = {"learning_rate": 1e-3, "batch_size": 512, "buffer_size": 300_000, "train_freq": 1}
model = DQN("MlpPolicy", envs, gamma=0, gradient_steps=2, seed=0, **settings).learn(300_000)

result = hgru_gym.evaluate_policy(model, "HGRU4REC-Sim-v0", **options)
for measure in ("clicks", "events"):
    print(measure, result["policies"]["policy"][measure])
