"""The agent's hyperparameters."""

from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from gymnasium.spaces import Box

from hgru_gym.envs.rewards import ACCURACY
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.errors import require, require_choice, require_range

ExplorationName = Literal["gaussian", "ornstein-uhlenbeck"]
Schedule = Literal["steady", "thesis"]
Ablation = Literal["gate_sess", "gate_init", "log_step"]
_RANKER_ONLY = ("supervised_share", "supervised_rate")
_NOT_RANKER = ("group_noise", "action_penalty")
_SUPERVISED_SHARE = 0.3
_GROUPS_ONLY = ("group_noise", "group_rate")
_DDPG_ONLY = ("buffer_size", "tau", "actor_rate", "critic_warmup", "policy_delay")
_NOT_BANDIT = ("updates", "critic_width", "critic_rate", "exploration", "noise")


@dataclass(frozen=True)
class AgentSettings:
    """The agent's hyperparameters.

    Args:
        env: The environment that it acts in. Under `slate` the actor is the ranker, which scores
            each candidate. If a setting asks for DDPG, the strategy is `boost` instead, unless
            `env.signals` is given: a critic cannot learn that many scores.
        base: With the `residual` strategy in the simulator, the run's agent whose scores it adds
            to. Null is the model's.
        group: 1 is DDPG, as in the thesis. An even number is a policy gradient from that many
            actions on each decision, with no Q-function. Null is 32 for the strategies that rerank
            candidates, and 1 for the others or if a setting asks for a Q-function.
        group_noise: The standard deviation of a group's actions.
        group_rate: Adam's rate for the actor, with groups.
        supervised_share: The share of the epochs in which the ranker learns by cross-entropy,
            before it learns from rewards. Null is 1 for `hit`, `mrr` and `ndcg`, and 0.3 otherwise.
        supervised_rate: Adam's rate in those epochs.
        schedule: `steady` alternates one step of every row with a few updates. `thesis` collects
            one pass over the data, makes passes over the buffer, and empties it.
        epochs: How many times training is validated.
        steps: Environment steps in all, on each device, under the steady schedule. The ranker
            makes steps / batch_size updates, on smaller batches if the log is small.
        rows: The number of envs that are stepped at once.
        updates: Updates after each step of the rows.
        buffer_passes: Passes over the buffer in an epoch, under the thesis's schedule.
        buffer_size: Transitions kept, under the steady schedule.
        batch_size: Transitions in an update.
        gamma: The discount. In replay without carry an action has no later effect, and 0 is right.
        tau: The rate at which target networks follow.
        actor_width: Width of the actor's hidden layers.
        critic_width: Width of the critic's hidden layers.
        actor_rate: Adam's rate for the actor.
        critic_rate: Adam's rate for the critic.
        anneal: Lower both rates linearly to zero over training.
        exploration: The kind of zero-mean noise added to actions.
        noise: Its standard deviation.
        reward_scale: Rewards are multiplied by this. All but `hit`, `mrr` and `ndcg` are first
            divided by their usual size.
        action_penalty: Weight of the squared action in the actor's loss.
        critic_warmup: Critic updates before the actor's first.
        policy_delay: Critic updates per actor update (TD3 uses 2).
        twin_critics: Learn two critics and bootstrap from the lower (TD3).
        target_noise: Noise on the target action (TD3 uses 0.2).
        ablate: A part of the thesis's actor to switch off (its Table 5).
        cuda_graphs: On one GPU, replay the update and the env step as CUDA graphs. In a whole run
            it holds for the models' training too. Null is on wherever it can be.
    """

    env: EnvSettings = field(default_factory=lambda: EnvSettings("slate"))
    group: int | None = None
    group_noise: float = 0.1
    group_rate: float = 2e-3
    schedule: Schedule = "steady"
    epochs: int = 10
    steps: int = 800_000
    rows: int = 2048
    updates: int = 16
    buffer_passes: int = 30
    buffer_size: int = 400_000
    batch_size: int = 512
    gamma: float = 0.0
    tau: float = 0.01
    actor_width: int = 64
    critic_width: int = 128
    actor_rate: float = 1e-4
    critic_rate: float = 2e-3
    anneal: bool = True
    exploration: ExplorationName = "gaussian"
    noise: float = 0.25
    reward_scale: float = 3.0
    action_penalty: float = 0.002
    critic_warmup: int = 300
    policy_delay: int = 2
    twin_critics: bool = False
    target_noise: float = 0.0
    ablate: Ablation | None = None
    cuda_graphs: bool | None = field(default=None, metadata={"speed_only": True})
    base: str | None = None
    supervised_share: float | None = None
    supervised_rate: float = 0.01

    def __post_init__(self) -> None:
        env = self.env
        is_default = env.signals is None and not env.simulated
        if is_default and env.action_strategy.scores_each_candidate and self.group_size == 1:
            env = replace(env, strategy="boost")
        object.__setattr__(self, "env", env.for_agent())
        require(
            isinstance(self.env.action_strategy.action_space(1), Box),
            f"The agent needs continuous actions, and {self.env.strategy} has discrete ones: use "
            "slate, or train a policy with another library.",
        )
        require_choice("schedule", self.schedule, get_args(Schedule))
        require_choice("exploration", self.exploration, get_args(ExplorationName))
        parts = () if self.env.action_strategy.features else get_args(Ablation)
        require_choice(f"ablation for {self.env.strategy}", self.ablate, (None, *parts))
        require_range(self, "epochs steps rows updates buffer_passes batch_size policy_delay", 1)
        require_range(self, "actor_width critic_width", 1)
        require_range(self, "buffer_size", self.rows)
        require_range(self, "gamma tau", 0, 1)
        require_range(self, "actor_rate critic_rate noise reward_scale action_penalty", 0)
        require_range(self, "critic_warmup target_noise", 0)
        require_range(self, "group_noise", 1e-6)
        require_range(self, "group_rate supervised_rate", 0)
        if self.supervised_share is not None:
            require_range(self, "supervised_share", 0, 1)
        require(
            self.group in (None, 1) or (self.group_size > 1 and not self.group_size % 2),
            f"group must be 1 or an even number; it is {self.group}.",
        )
        require(
            self.group_size == 1 or not self._needs_critic,
            "A group has no critic of actions: leave out twin_critics, target_noise, carry, the "
            "thesis's schedule and, in replay, gamma, or set group to 1.",
        )
        require(
            not (self.env.simulated and self.schedule == "thesis"),
            "The thesis's schedule makes passes over the log: leave it out in the simulator.",
        )
        require(
            self.base is None or (self.env.simulated and self.env.action_strategy.takes_base),
            "Only the residual strategy in the simulator adds to a base agent: leave `base` out.",
        )
        require(
            not (self.cuda_graphs and self.env.has_own_reward),
            f"A CUDA graph cannot check the reward {self.env.reward}: turn cuda_graphs off.",
        )

    @property
    def group_size(self) -> int:
        """`group`, or its default."""
        if self.group is not None:
            return self.group
        return 1 if self._needs_critic else self.env.action_strategy.group

    @property
    def trains_ranker(self) -> bool:
        """Whether the ranker's own learner trains it, which needs replay and groups."""
        is_ranker = self.env.action_strategy.scores_each_candidate
        return is_ranker and not self.env.simulated and self.group_size > 1

    @property
    def supervised_epochs(self) -> int:
        """The epochs of `supervised_share`. A share under 1 leaves at least one for rewards."""
        share = self.supervised_share
        if share is None:
            share = 1 if self.env.reward in ACCURACY else _SUPERVISED_SHARE
        return int(share * self.epochs + 1e-9)

    @property
    def unread(self) -> tuple[str, ...]:
        """The settings that only another learner reads."""
        if self.trains_ranker:
            unrewarded = self.supervised_epochs == self.epochs
            return _DDPG_ONLY + _NOT_BANDIT + _NOT_RANKER + ("group_rate",) * unrewarded
        if self.group_size == 1:
            return _RANKER_ONLY + _GROUPS_ONLY
        return _RANKER_ONLY + _DDPG_ONLY + (("batch_size",) if self.env.simulated else _NOT_BANDIT)

    @property
    def idle(self) -> list[str]:
        """The `unread` settings that differ from their defaults."""
        return [name for name in self.unread if getattr(self, name) != getattr(AgentSettings, name)]

    @property
    def _needs_critic(self) -> bool:
        td3 = self.twin_critics or self.target_noise
        cannot_branch = self.env.spans_sessions if self.env.simulated else self.gamma
        return bool(cannot_branch or td3 or self.env.carry or self.schedule == "thesis")

    @property
    def rounds(self) -> int:
        """The number of collections in all, which is a whole number in each epoch."""
        if self.schedule == "thesis":
            return self.epochs
        return -(-self.steps // (self.rows * self.epochs)) * self.epochs
