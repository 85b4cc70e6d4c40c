"""Stable-Baselines3's PPO scores the candidates so that a simulated user stays longer."""

from stable_baselines3 import PPO

import hgru_gym

options = {"strategy": "slate", "reward": "events", "pull": 50, "observation": "features"}
envs = hgru_gym.sb3.make_vec_env("HGRU4REC-Sim-v0", 256, **options)
settings = {"n_steps": 32, "batch_size": 2048, "n_epochs": 4, "learning_rate": 2e-3, "seed": 0}
settings |= {"gamma": 0.9, "gae_lambda": 0.3, "policy_kwargs": {"log_std_init": -0.5}}
model = PPO("MlpPolicy", envs, **settings).learn(1_000_000)

result = hgru_gym.evaluate_policy(model, "HGRU4REC-Sim-v0", **options)
for measure in ("clicks", "events"):
    print(measure, result["policies"]["policy"][measure])
assert result["policies"]["policy"]["events"]["low"] > 0
