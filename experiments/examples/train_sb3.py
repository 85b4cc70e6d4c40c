"""Stable-Baselines3's PPO on the batched env, compared with the neutral policy on `valid`."""

from stable_baselines3 import PPO

import hgru_gym

envs = hgru_gym.sb3.make_vec_env("HGRU4REC-Boost-v0", 512, seed=0, observation="features")
model = PPO(
    "MlpPolicy",
    envs,
    gamma=0,  # an action changes only the next ranking
    n_steps=8,
    batch_size=512,
    n_epochs=2,
    learning_rate=1e-3,
    policy_kwargs={"log_std_init": -2},  # more noise would drown the model's ranking
    seed=0,
).learn(250_000)

result = hgru_gym.evaluate_policy(model, envs, split="valid")
print(result["paired"]["all"]["mrr@5"])
assert result["verdict"] == "helped"
