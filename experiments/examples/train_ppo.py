"""Stable-Baselines3's PPO against the simulated user.

Given a run folder, it trains for longer, and adds its result on `test` to that run's report.
"""

import sys

from stable_baselines3 import PPO

import hgru_gym

ENV_ID = "HGRU4REC-Sim-v1"

run = sys.argv[1] if len(sys.argv) > 1 else None
options = {"run": run, "strategy": "residual", "observation": "features"}
envs = hgru_gym.sb3.make_vec_env(ENV_ID, 256, seed=0, **options)
model = PPO("MlpPolicy", envs, n_steps=32, batch_size=512, seed=0)
model.learn(500_000 if run else 100_000)

options |= {"name": "ppo"} if run else {"split": "valid"}
gains = hgru_gym.evaluate_policy(model, ENV_ID, **options)["policies"]["policy"]
for measure, figures in gains.items():
    print(f"{measure}: {figures['gain']:+.1%} [{figures['low']:+.1%}, {figures['high']:+.1%}]")
assert gains["clicks"]["low"] > 0
