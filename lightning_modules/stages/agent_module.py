"""Trains the DDPG agent."""

import copy
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.graphs import use_graphs
from hgru_gym._support.seeding import seeded_init
from hgru_gym.agent.controls import CONTROL_NAMES
from hgru_gym.agent.ddpg import DDPG
from hgru_gym.agent.groups import GroupLearner
from hgru_gym.agent.learner import Learner
from hgru_gym.agent.networks import make_actor
from hgru_gym.agent.probe import Probe
from hgru_gym.agent.settings import AgentSettings
from hgru_gym.agent.stored import StoredAgent
from hgru_gym.envs.replay.dynamics import Replay
from hgru_gym.envs.replay.episodes import SessionPool, replays
from hgru_gym.envs.replay.rollout import actor_policy, neutral_earnings, rewarded_rollout, rollout
from hgru_gym.envs.replay.spans import Spans
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.errors import require
from hgru_gym.model.trace import Trace
from hgru_gym.ranking import CUTOFF
from hgru_gym.runs.methods import ENVIRONMENT, Method
from lightning_modules.stages.distributed import average_before_step
from lightning_modules.stages.judging import CHOICE_METRIC, REWARD_METRIC
from lightning_modules.stages.stage import StageModule

TRAIN_KEYS = ("train/reward", "train/critic_loss", "train/actor_loss")


class DDPGModule(StageModule):
    """Trains DDPG against the run's `environment` model, on the `agent` sessions.

    A training step is a whole round: a collection from the batched env, and many updates.

    Args:
        run: The run folder.
        settings: The agent, its environment and its training.
        name: The stored agent's name.
        seed: Seeds the weights, the episodes, exploration and replay.
        store: Save the best and the last actor in the run folder when training ends.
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
        self._earned = 0.0  # by this rank's share of `valid`
        # MRR@20 is the measure of the rewards that count the same ranks by a falling weight.
        if settings.env.reward not in ("mrr", "ndcg") or settings.env.reward_cutoff != CUTOFF:
            self.choice = REWARD_METRIC

    @cached_property
    def trace(self) -> Trace:
        """The frozen model. It is no submodule, so no checkpoint or `.train()` reaches it."""
        return Trace(self.run.load_model(ENVIRONMENT, self.device), self.run.log)

    @cached_property
    def probe(self) -> Probe:
        return Probe.of(self.settings.env, self.run.log, self.trainer.strategy.root_device)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return self.networks.make_optimizers()

    def on_train_start(self) -> None:
        trainer, pool = self.trainer, SessionPool.sample(self.trace, "agent", self.settings.env)
        saved = self.restored_rank_state()
        if saved is not None:
            self.probe.require_same(saved.get("reward"), f"The checkpoint of {self.name}")
            if any(CHOICE_METRIC in row and self.choice not in row for row in self.history):
                self.choice = CHOICE_METRIC  # by which an earlier version began to choose
        else:
            assert pool.replay is not None
            self.networks.actor.fit_encoding(pool.replay.actor_inputs(pool.replay.decisions()))
            self._judge_neutral()
        graphs = use_graphs(self.settings.cuda_graphs, self.device, trainer.world_size)
        graphs &= self.trace.model.network.capturable and not self.settings.env.has_own_reward
        self.networks.settings = replace(self.settings, cuda_graphs=graphs)
        for optimizer in trainer.optimizers * (trainer.world_size > 1):
            optimizer.register_step_pre_hook(average_before_step)
        place = self.global_rank, trainer.world_size
        kind: Any = GroupLearner if self.settings.group_size > 1 else Learner
        self.learner = kind(self.networks, trainer.optimizers, pool, self.seed, *place, self.probe)
        self._sums = torch.zeros(len(TRAIN_KEYS), device=self.device)
        if saved is not None:
            self.learner.load_state_dict(saved["learner"])
            self._sums.copy_(saved["sums"])

    def training_step(self, batch: int, batch_idx: int) -> None:
        try:
            with torch.autocast(self.device.type, enabled=False):
                self._sums += self.learner.run_round()
        except FloatingPointError as error:
            raise self._diverged() from error
        # The learner steps raw optimisers, which Lightning does not count. One empty step
        # through its wrapper makes `global_step` the number of rounds, as checkpoints need.
        optimizers = self.optimizers()
        assert isinstance(optimizers, list)
        optimizers[0].zero_grad()
        optimizers[0].step()

    def epoch_figures(self) -> dict[str, float]:
        sums = self.trainer.strategy.reduce(self._sums, reduce_op="mean")
        figures = dict(zip(TRAIN_KEYS, (sums / self.steps_per_epoch).tolist(), strict=True))
        self._sums.zero_()
        steps = self.learner.steps * self.trainer.world_size
        return {"env_steps": steps, "updates": self.learner.updates, **figures}

    def ranks(self, sessions: np.ndarray, trained: bool) -> Tensor:
        if trained:
            policy = actor_policy(self.networks.actor)
            ranks, earned = rewarded_rollout(self._replays_of_valid(sessions), policy)
            self._earned += float(earned[0].double().sum())
            return ranks.policy.to(self.device)
        agent = self._stored or self.agent()
        return rollout(self._replays(sessions, agent.settings.env), actor_policy(agent))[0].to(
            self.device
        )

    def collect_metrics(self, split: str) -> dict[str, float]:
        figures = super().collect_metrics(split)
        if self.fitting:
            earned = self.all_gather(torch.tensor(self._earned, device=self.device))
            figures[REWARD_METRIC] = float(earned.sum()) / figures[f"{split}/targets"]  # type: ignore[union-attr]
        self._earned = 0.0
        return figures

    def agent(self) -> StoredAgent:
        return StoredAgent(
            self.settings, self.best if self.best_epoch else None, self.networks.actor
        )

    def keep_best(self) -> None:
        self.best.load_state_dict(self.networks.actor.state_dict())

    def save_to_run(self) -> None:
        own = {"reward": self.probe.digest, "choice": self.choice}
        self.agent().save(self.run, self.name, self.facts() | own)

    def load_from_run(self) -> None:
        self._stored = StoredAgent.load(self.run, self.name, self.device)

    def rank_state(self) -> dict[str, Any]:
        return {
            "learner": self.learner.state_dict(),
            "sums": self._sums,
            "reward": self.probe.digest,
        }

    def _replays(self, sessions: np.ndarray, env: EnvSettings) -> Iterator[Replay]:
        """Of this rank's share of a split. An episode goes whole to one rank."""
        log = self.run.log
        if env.spans_sessions and len(sessions):
            split = np.flatnonzero(log.session_splits == log.session_splits[sessions[0]])
            sessions = Spans(log, split, env).led_by(sessions)
        return replays(self.trace, sessions, env)

    def _replays_of_valid(self, sessions: np.ndarray) -> list[Replay]:
        if not self._valid_replays:
            self._valid_replays = list(self._replays(sessions, self.settings.env))
        return self._valid_replays

    def _judge_neutral(self) -> None:
        """Enter the neutral policy as epoch 0: the score that a checkpoint has to beat."""
        if not self.trainer.enable_validation:
            return
        (sessions,) = self.trainer.datamodule.val_dataloader()  # type: ignore[attr-defined]
        self.metrics.update(torch.zeros(0, dtype=torch.long, device=self.device))
        for replay in self._replays_of_valid(sessions):
            self.metrics.update(replay.neutral_ranks[replay.scored_events])
            self._earned += float(neutral_earnings(replay).double().sum())
        figures = self.collect_metrics("valid")
        self.best_score = figures[self.choice]
        self.record({"epoch": 0, "env_steps": 0, "updates": 0, **figures})
