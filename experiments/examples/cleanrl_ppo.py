"""PPO (Schulman et al., 2017) in one file, in CleanRL's style, on an env that gives tensors.

python experiments/examples/cleanrl_ppo.py --run runs/shop --device cuda
"""

from dataclasses import dataclass

import gymnasium as gym
import torch
from jsonargparse import auto_cli
from torch import Tensor, nn
from torch.distributions import Normal

import hgru_gym

ENV_ID = "HGRU4REC-Boost-v0"


@dataclass
class Args:
    """Train PPO on the `agent` split, and compare it with the neutral policy on `valid`.

    Args:
        run: A run folder. By default it is `HGRU_GYM_RUN`, or else the bundled demo.
        device: Where the env, the rollout and the networks are.
        seed: Seeds the episodes and the networks.
        total_timesteps: The number of env steps to train for.
        num_envs: The number of envs that step as one batch.
        num_steps: The number of steps in each env's rollout.
        gamma: The discount. In this env an action changes only the next ranking, so it is 0.
        gae_lambda: The lambda of generalized advantage estimation.
        learning_rate: Adam's learning rate, which is annealed to zero.
        update_epochs: The number of passes over each rollout.
        num_minibatches: The number of gradient steps in each pass.
        clip_coef: How far the probability ratio may move from 1.
        vf_coef: The weight of the value loss.
        max_grad_norm: The gradient's norm is clipped to this.
    """

    run: str | None = None
    device: str = "cpu"
    seed: int = 0
    total_timesteps: int = 500_000
    num_envs: int = 1024
    num_steps: int = 8
    gamma: float = 0.0
    gae_lambda: float = 0.95
    learning_rate: float = 1e-3
    update_epochs: int = 2
    num_minibatches: int = 8
    clip_coef: float = 0.2
    vf_coef: float = 0.5
    max_grad_norm: float = 0.5


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    """Return a small network whose outputs start at zero, which is the neutral action."""
    head = nn.Linear(64, outputs)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), head)


class Agent(nn.Module):
    """A Gaussian policy and a value function."""

    def __init__(self, envs: gym.vector.VectorEnv) -> None:
        super().__init__()
        obs_size, action_size = envs.observation_space.shape[1], envs.action_space.shape[1]
        self.critic = mlp(obs_size, 1)
        self.actor_mean = mlp(obs_size, action_size)
        # With the usual standard deviation of 1, the noise would drown the model's ranking.
        self.actor_logstd = nn.Parameter(torch.full((action_size,), -2.0))

    def policy(self, obs: Tensor) -> Normal:
        # Validating the arguments would wait for a GPU.
        return Normal(self.actor_mean(obs), self.actor_logstd.exp(), validate_args=False)

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(obs).squeeze(-1)


@torch.no_grad()
def collect(
    envs: gym.vector.VectorEnv, agent: Agent, next_obs: Tensor, args: Args
) -> tuple[dict[str, Tensor], Tensor]:
    """Return a rollout, flattened to [num_steps * num_envs, ...], and the next observations."""
    steps = []
    for _ in range(args.num_steps):
        obs, policy = next_obs, agent.policy(next_obs)
        action = policy.sample()
        next_obs, reward, terminated, _, _ = envs.step(action)  # no episode is truncated
        steps.append((obs, action, policy.log_prob(action).sum(1), reward, terminated))
    obs, actions, logprobs, rewards, dones = map(torch.stack, zip(*steps, strict=True))

    values = agent.value(torch.cat([obs, next_obs[None]]))
    discounts = args.gamma * ~dones
    advantages = rewards + discounts * values[1:] - values[:-1]
    for t in reversed(range(args.num_steps - 1)):
        advantages[t] += args.gae_lambda * discounts[t] * advantages[t + 1]

    batch = {"obs": obs, "actions": actions, "logprobs": logprobs, "rewards": rewards}
    batch |= {"advantages": advantages, "returns": advantages + values[:-1]}
    return {name: tensor.flatten(0, 1) for name, tensor in batch.items()}, next_obs


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, batch: dict[str, Tensor], args: Args
) -> None:
    """Take a few passes of gradient steps on the clipped surrogate objective."""
    for _ in range(args.update_epochs):
        order = torch.randperm(len(batch["obs"]), device=batch["obs"].device)
        for indices in order.chunk(args.num_minibatches):
            obs, advantages = batch["obs"][indices], batch["advantages"][indices]
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            logprobs = agent.policy(obs).log_prob(batch["actions"][indices]).sum(1)
            ratio = (logprobs - batch["logprobs"][indices]).exp()
            clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
            policy_loss = -torch.min(ratio * advantages, clipped * advantages).mean()
            value_loss = nn.functional.mse_loss(agent.value(obs), batch["returns"][indices])

            optimizer.zero_grad()
            (policy_loss + args.vf_coef * value_loss).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
            optimizer.step()


def train(envs: gym.vector.VectorEnv, args: Args) -> Agent:
    """Return an agent that was trained on envs with `array="torch"` and same-step autoreset."""
    torch.manual_seed(args.seed)
    next_obs, _ = envs.reset(seed=args.seed)
    agent = Agent(envs).to(next_obs.device)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5)
    batch_size = envs.num_envs * args.num_steps
    num_iterations = max(1, args.total_timesteps // batch_size)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, num_iterations)
    for iteration in range(1, num_iterations + 1):
        batch, next_obs = collect(envs, agent, next_obs, args)
        update(agent, optimizer, batch, args)
        schedule.step()
        if iteration % 10 == 0:
            print(f"global_step={iteration * batch_size}, reward={batch['rewards'].mean():.4f}")
    return agent


if __name__ == "__main__":
    args = auto_cli(Args)
    options = {"run": args.run, "device": args.device, "array": "torch", "observation": "features"}
    envs = gym.make_vec(ENV_ID, args.num_envs, autoreset_mode="SameStep", **options)
    agent = train(envs, args)

    result = hgru_gym.evaluate_policy(agent.actor_mean, ENV_ID, split="valid", **options)
    for metric in ("recall@5", "mrr@5"):
        neutral, own, lead = (result[key]["all"][metric] for key in ("neutral", "policy", "paired"))
        print(
            f"{metric}: {neutral:.3f} -> {own:.3f}, gain {lead['low']:+.3f} to {lead['high']:+.3f}"
        )
    assert result["verdict"] == "helped", "PPO did not clearly beat the neutral policy."
