"""Stable-Baselines3's PPO weighs the signals for a simulated user's clicks."""

from stable_baselines3 import PPO

import hgru_gym

options = {"strategy": "boost", "reward": "clicks", "observation": "features"}
envs = hgru_gym.sb3.make_vec_env("HGRU4REC-Sim-v0", 256, **options)
settings = {"n_steps": 16, "batch_size": 1024, "n_epochs": 4, "gae_lambda": 0.5, "seed": 0}
model = PPO("MlpPolicy", envs, gamma=0.9, policy_kwargs={"log_std_init": -2.5}, **settings)
model.learn(200_000)

result = hgru_gym.evaluate_policy(model, "HGRU4REC-Sim-v0", **options)
for measure in ("clicks", "events"):
    print(measure, result["policies"]["policy"][measure])
