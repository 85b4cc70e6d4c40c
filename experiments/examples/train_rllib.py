"""RLlib's PPO in the simulator, from its env runner and its learner, with no Ray cluster."""

import os

# Ray reads these on import. Starting a cluster would open ports and query cloud metadata
# addresses, even with usage stats off, so a call that needs one fails instead.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME

import hgru_gym

ENV_ID = "HGRU4REC-Sim-v1"
OPTIONS = {"strategy": "residual", "observation": "features"}
STEPS, BATCH = 12_000, 2000

config = (
    PPOConfig()
    .environment(f"hgru_gym:{ENV_ID}", env_config=OPTIONS)
    .env_runners(
        num_env_runners=0, num_envs_per_env_runner=50, gym_env_vectorize_mode="vector_entry_point"
    )
    .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64]))
    .training(gamma=0.5, lr=1e-3)
    .debugging(seed=0)
)
runner = SingleAgentEnvRunner(config=config)
learner = config.build_learner(env=runner.env)
for steps in range(BATCH, STEPS + 1, BATCH):
    learner.update(
        episodes=runner.sample(num_timesteps=BATCH),
        timesteps={NUM_ENV_STEPS_SAMPLED_LIFETIME: steps},
        num_epochs=5,
        minibatch_size=250,
    )
    runner.module.set_state(learner.module["default_policy"].get_state(inference_only=True))


def mean_action(observations):
    outputs = runner.module.forward_inference({"obs": torch.from_numpy(observations)})
    gaussian = runner.module.get_inference_action_dist_cls()
    return gaussian.from_logits(outputs["action_dist_inputs"]).to_deterministic().sample()


result = hgru_gym.evaluate_policy(mean_action, ENV_ID, split="valid", **OPTIONS)
clicks = result["policies"]["policy"]["clicks"]
print(clicks)
assert clicks["low"] > 0
assert not ray.is_initialized()
