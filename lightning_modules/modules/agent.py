"""Trains an agent, in log replay or against a simulated user."""

import copy
import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.devices import full_precision
from hgru_gym._support.graphs import use_graphs
from hgru_gym._support.seeding import seeded_init
from hgru_gym.agents.controls import CONTROL_NAMES
from hgru_gym.agents.ddpg import DDPG
from hgru_gym.agents.learners import BranchingLearner, DDPGLearner, GroupLearner, Learner
from hgru_gym.agents.networks import make_actor
from hgru_gym.agents.normalizer import RewardNormalizer
from hgru_gym.agents.ranker_training import RankerLearner
from hgru_gym.agents.settings import AgentSettings
from hgru_gym.agents.stored import StoredAgent
from hgru_gym.envs.dynamics import Episodes
from hgru_gym.envs.observations import actor_inputs, sample_inputs
from hgru_gym.envs.replay import Replay
from hgru_gym.envs.rollouts import Policy, actor_policy, rollout
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.envs.strategies import Reranker
from hgru_gym.envs.tensor_env import EpisodePool, replays
from hgru_gym.errors import require
from hgru_gym.models.ranking import CUTOFF
from hgru_gym.models.trace import Trace
from hgru_gym.runs.methods import AGENT, ENVIRONMENT, Method
from hgru_gym.sessions import SessionBatch
from hgru_gym.simulation.comparison import VALID_EPISODES, acting, play_episodes, valid_seed
from lightning_modules.modules.base import Figures, StageModule
from lightning_modules.modules.distributed import average_before_step
from lightning_modules.modules.metrics import CHOICE_METRIC, REWARD_METRIC

TRAIN_KEYS = ("train/reward", "train/critic_loss", "train/actor_loss")
_SAMPLE_EPISODES = 256


class DDPGModule(StageModule):
    """Trains an agent on the run's `environment` model, from the `agent` sessions.

    With `settings.group` at 1 the learner is DDPG. With a larger group it is a policy gradient from
    groups of actions, which the ranker starts from cross-entropy.
    The env is log replay, unless `settings.env.user` names a user to simulate.

    A training step is a whole round: a collection from the batched env, and many updates.

    Args:
        run: The run folder.
        settings: The agent, its environment and its training.
        name: The stored agent's name.
        seed: Seeds the weights, the episodes, exploration and replay.
        store: Save the best and the last actor in the run folder when training ends.

    Examples:
        ```python
        from lightning import Trainer
        from hgru_gym.agents.settings import AgentSettings
        from lightning_modules.modules.agent import DDPGModule
        from lightning_modules.modules.datamodule import RunDataModule

        module = DDPGModule("runs/shop", AgentSettings(epochs=1, steps=2048), name="quick")
        trainer = Trainer(max_epochs=-1, logger=False, enable_checkpointing=False)
        trainer.fit(module, RunDataModule("runs/shop"))
        ```
    """

    folder, split = "agents", "agent"

    def __init__(
        self,
        run: str,
        settings: AgentSettings = AgentSettings(),
        name: str = "agent",
        seed: int = 0,
        store: bool = True,
    ) -> None:
        super().__init__(run, name, settings.epochs, seed, store)
        require(
            name not in CONTROL_NAMES and not Method.parse(f"+{name}").last,
            f"The name {name} is kept for a control or a last checkpoint: choose another.",
        )
        require(
            not (store and name == AGENT and settings.env.simulated),
            f"The name {AGENT} is kept for an agent that log replay can score: give one that is "
            "trained against a user another, as in --model.name long-term.",
        )
        if settings.idle:
            warnings.warn(
                f"With a group of {settings.group_size}, the agent ignores "
                f"{', '.join(settings.idle)}. A group of 1 is plain DDPG.",
                stacklevel=1,
            )
        self.settings = settings
        self.steps_per_epoch = settings.rounds // settings.epochs
        with seeded_init(seed):
            self.networks = DDPG(make_actor(settings, self.run.hidden_size), settings)
        self.best = copy.deepcopy(self.networks.actor).requires_grad_(False)
        self._stored: StoredAgent | None = None
        self._valid_replays: list[Replay] = []
        # MRR@20 is the measure of the rewards that count the same ranks by a falling weight.
        env = settings.env
        if env.simulated or env.reward not in ("mrr", "ndcg") or env.reward_cutoff != CUTOFF:
            self.choice = REWARD_METRIC

    @cached_property
    def trace(self) -> Trace:
        """The frozen model. It is no submodule, so no checkpoint or `.train()` reaches it."""
        return Trace(self.run.load_model(ENVIRONMENT, self.device), self.run.log)

    @cached_property
    def base(self) -> StoredAgent | None:
        """The frozen agent whose scores a residual agent adds to."""
        if self.settings.base is None:
            return None
        base = StoredAgent.load(self.run, self.settings.base, self.device)
        require(
            isinstance(base.strategy, Reranker) and not base.env.simulated,
            f"The base {self.settings.base} must rerank candidates, and be trained in replay.",
        )
        return base

    @cached_property
    def normalizer(self) -> RewardNormalizer:
        return RewardNormalizer.of(
            self.settings.env, self.run.log, self.trainer.strategy.root_device
        )

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return self.networks.make_optimizers()

    def on_train_start(self) -> None:
        trainer, env = self.trainer, self.settings.env
        if env.simulated:
            pool = EpisodePool.of(self.trace, "agent", env, self.agent().strategy)
        else:
            pool = EpisodePool.sample(self.trace, "agent", env)
        saved = self.restored_rank_state()
        if saved is not None:
            self.normalizer.require_same(saved.get("reward"), f"The checkpoint of {self.name}")
            if any(CHOICE_METRIC in row and self.choice not in row for row in self.history):
                self.choice = CHOICE_METRIC  # by which an earlier version began to choose
        else:
            self.networks.actor.fit_encoding(_sample_inputs(pool))
            if trainer.enable_validation:
                self._validate_neutral()
        graphs = use_graphs(self.settings.cuda_graphs, self.device, trainer.world_size)
        graphs &= self.trace.model.network.capturable and not env.has_own_reward
        self.networks.settings = replace(self.settings, cuda_graphs=graphs)
        if trainer.world_size > 1:
            for optimizer in trainer.optimizers:
                optimizer.register_step_pre_hook(average_before_step)
        place = self.global_rank, trainer.world_size
        self.learner = learner_class(self.settings)(
            self.networks, trainer.optimizers, pool, self.seed, *place, self.normalizer
        )
        self._sums = self.trace.model.zeros(len(TRAIN_KEYS))
        if saved is not None:
            self.learner.load_state_dict(saved["learner"])
            self._sums.copy_(saved["sums"])

    def training_step(self, batch: int, batch_idx: int) -> None:
        try:
            with full_precision():
                self._sums += self.learner.run_round()
        except FloatingPointError as error:
            raise self._diverged() from error
        # The learner steps raw optimisers, which Lightning does not count. One empty step
        # through its wrapper makes `global_step` the number of rounds, as checkpoints need.
        optimizer = self.optimizers()[0]  # type: ignore[index]
        optimizer.zero_grad()
        optimizer.step()

    def epoch_figures(self) -> Figures:
        sums = self.trainer.strategy.reduce(self._sums, reduce_op="mean")
        figures = dict(zip(TRAIN_KEYS, (sums / self.steps_per_epoch).tolist(), strict=True))
        self._sums.zero_()
        steps = self.learner.steps * self.trainer.world_size
        return {"env_steps": steps, "updates": self.learner.updates, **figures}

    def evaluate(self, sessions: np.ndarray) -> Figures:
        if self.fitting:
            return self._validate(sessions, actor_policy(self.networks.actor))
        agent = self._stored or self.agent()
        if self.settings.env.simulated:
            return self._simulate(agent, actor_policy(agent))
        played = rollout(self._replays(sessions, agent.env), actor_policy(agent))
        return self.rank_metrics(played.policy)

    def agent(self) -> StoredAgent:
        return StoredAgent(
            self.settings, self.best if self.best_epoch else None, self.networks.actor, self.base
        )

    def keep_best(self) -> None:
        self.best.load_state_dict(self.networks.actor.state_dict())

    def save_to_run(self) -> None:
        own = {"reward": self.normalizer.digest, "choice": self.choice}
        if self.base:
            own["base_digest"] = self.run.digest(f"agents/{self.settings.base}")
        self.agent().save(self.run, self.name, self.metadata() | own)

    def load_from_run(self) -> None:
        self._stored = StoredAgent.load(self.run, self.name, self.device)

    def rank_state(self) -> dict[str, Any]:
        return {
            "learner": self.learner.state_dict(),
            "sums": self._sums,
            "reward": self.normalizer.digest,
        }

    def _replays(self, sessions: np.ndarray, env: EnvSettings) -> Iterator[Replay]:
        """Return replays of this rank's share of a split. An episode goes whole to one rank."""
        log = self.run.log
        if env.spans_sessions and len(sessions):
            split = np.flatnonzero(log.session_splits == log.session_splits[sessions[0]])
            sessions = Episodes(log, split, env).starting_in(sessions)
        return replays(self.trace, sessions, env)

    def _validate(self, sessions: np.ndarray, policy: Policy | None) -> Figures:
        """Return a policy's metrics on `valid`, with its mean reward. None is the zero action."""
        if self.settings.env.simulated:
            return self._simulate(self.agent(), policy)
        if not self._valid_replays:
            self._valid_replays = list(self._replays(sessions, self.settings.env))
        played = rollout(self._valid_replays, policy, rewarded=True)
        figures = self.rank_metrics(played.policy)
        reward = self.total(played.rewards[:, 0].double().sum().float())
        return figures | {REWARD_METRIC: reward / figures["valid/targets"]}

    def _simulate(self, agent: StoredAgent, policy: Policy | None) -> Figures:
        """Return the mean totals of the simulated episodes, which are the same in every epoch."""
        split, env, world_size = self.scored_split, self.settings.env, self.trainer.world_size
        pool = EpisodePool.of(self.trace, split, env, agent.strategy)
        episodes = math.ceil(VALID_EPISODES / world_size)
        seed = valid_seed(self.seed) + episodes * self.global_rank
        totals = play_episodes(pool, acting(policy), episodes, seed).measures
        totals["reward"] = totals[env.reward]
        return {
            f"{split}/{name}": self.total(self.trace.model.tensor(values).mean()) / world_size
            for name, values in totals.items()
        }

    def _validate_neutral(self) -> None:
        """Record the zero action as epoch 0, whose score a checkpoint has to beat."""
        (sessions,) = self.trainer.datamodule.val_dataloader()  # type: ignore[attr-defined]
        figures = self._validate(sessions, None)
        self.best_score = figures[self.choice]
        self.record({"epoch": 0, "env_steps": 0, "updates": 0, **figures})


def learner_class(settings: AgentSettings) -> type[Learner]:
    """Return the learner that the settings ask for."""
    if settings.trains_ranker:
        return RankerLearner
    if settings.group_size == 1:
        return DDPGLearner
    return BranchingLearner if settings.env.simulated else GroupLearner


def _sample_inputs(pool: EpisodePool) -> Tensor:
    """Return what the actor reads in a sample of the decisions that the zero action meets."""
    if not pool.settings.simulated:
        return sample_inputs(pool.replay.decisions())
    inputs = []

    def record(sessions: SessionBatch) -> Tensor:
        inputs.append(actor_inputs(sessions))
        return inputs[-1].new_zeros(len(sessions), pool.simulator.action_size)

    play_episodes(pool, acting(record), _SAMPLE_EPISODES, 0)
    return torch.cat(inputs)
