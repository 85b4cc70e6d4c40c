"""Trains HGRU4REC."""

import copy
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.graphs import require_one_gpu
from hgru_gym._support.seeding import derive_seed
from hgru_gym.errors import require
from hgru_gym.model.backbone import Backbone
from hgru_gym.model.frozen import FrozenModel
from hgru_gym.model.hgru4rec.batches import Batches
from hgru_gym.model.hgru4rec.network import HGRU4REC
from hgru_gym.model.hgru4rec.training import Backward, decay_and_step, make_adagrad
from hgru_gym.model.rule_tables import RuleTables
from hgru_gym.model.settings import ModelSettings
from hgru_gym.model.trace import Trace
from hgru_gym.runs.methods import ENVIRONMENT, FINAL
from lightning_modules.stages.distributed import sum_dense, sum_rows
from lightning_modules.stages.judging import CHOICE_METRIC
from lightning_modules.stages.stage import StageModule

# A model that is stale on `valid` creeps up by less than this for as long as it trains.
_LEAST_GAIN = 3e-4


class HGRU4RECModule(StageModule):
    """Trains HGRU4REC user-parallel, with sampled negatives and row-sparse updates.

    Args:
        run: The run folder.
        settings: The model and its training.
        sessions: `environment` stops early on `valid`. `train` fits all training sessions for
            exactly `settings.epochs`, and is never scored on `valid`.
        name: The stored model's name. Null is `environment`, or `hgru4rec` for `train`.
        seed: Seeds the weights, the order of users, the negatives and dropout.
        store: Save the best weights in the run folder when training ends.
        cuda_graphs: On one GPU, replay the step as a CUDA graph.
    """

    folder = "models"

    def __init__(
        self,
        run: str,
        settings: ModelSettings = ModelSettings(),
        sessions: Literal["environment", "train"] = "environment",
        name: str | None = None,
        seed: int = 0,
        store: bool = True,
        cuda_graphs: bool = False,
    ) -> None:
        name = name or (FINAL if sessions == "train" else ENVIRONMENT)
        super().__init__(run, name, settings.epochs, seed, store)
        require(
            {ENVIRONMENT: "environment", FINAL: "train"}.get(name, sessions) == sessions,
            f"The name {name} is kept for the model of other sessions: choose another name.",
        )
        self.settings, self.split, self.cuda_graphs = settings, sessions, cuda_graphs
        self.learnt, self.sessions = self.run.log.learnt(sessions)
        self.network = HGRU4REC(self.learnt.n_items, settings, seed)
        self.averaged = copy.deepcopy(self.network).requires_grad_(False)
        self.best: Backbone = copy.deepcopy(self.averaged)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.split == "train":
            require(stage != "validate", "This model trains on `valid` too: score it on `test`.")
            self.trainer.limit_val_batches = 0
        if self.fitting:
            log, sessions, trainer = self.learnt, self.training_sessions(), self.trainer
            self.targets = len(log.targets(sessions))
            require(
                self.targets > 0 and len(sessions) >= trainer.world_size,
                f"The {self.split} split has too few sessions to train on: bring a larger log.",
            )
            self.batches = Batches(
                log, sessions, self.settings, self.seed, self.global_rank, trainer.world_size
            )
            self.steps_per_epoch = self.batches.steps

    def training_sessions(self) -> np.ndarray:
        return self.sessions

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return make_adagrad(self.network)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        for saved in checkpoint.get("optimizer_states", ()):
            # Format 1's checkpoints have Adagrad's sums under another name, and nothing else.
            saved["param_groups"] = make_adagrad(self.network).state_dict()["param_groups"]
            for state in (state for state in saved["state"].values() if "squares" in state):
                state.update(sum=state.pop("squares"), step=torch.zeros(()))

    def on_train_start(self) -> None:
        shape = (self.batches.lanes, 2, self.settings.hidden_size)
        self._lanes = torch.zeros(shape, device=self.device)
        self._loss = torch.zeros((), device=self.device)
        self._generator = torch.Generator(self.device)
        self._generator.manual_seed(derive_seed(self.seed, self.global_rank))
        if saved := self.restored_rank_state():
            self._lanes.copy_(saved["lanes"])
            self._loss.copy_(saved["loss"])
            self._generator.set_state(saved["generator"].cpu())
        if self.cuda_graphs:
            require_one_gpu(self.device, self.trainer.world_size)
        self._backward = Backward(self.network, self._lanes, self._generator, self.cuda_graphs)

    def training_step(self, batch: int, batch_idx: int) -> None:
        network, optimizer = self.network, self.optimizers()
        assert not isinstance(optimizer, list)
        if step := self.batches.get(self.current_epoch, batch_idx, self.device, self.cuda_graphs):
            self._loss += self._backward(step)
        else:
            self._backward.zero()
        if self.trainer.world_size > 1:
            grads = [weight.grad for weight in network.parameters() if weight.grad is not None]
            sum_dense([grad for grad in grads if not grad.is_sparse])
            network.items.grad = sum_rows(grads[0])
        decay_and_step(network, optimizer.step)
        network.zero_grad()
        if self.trainer.is_last_batch:
            share = 1 - self.settings.averaging if self.current_epoch else 1.0
            for mean, weight in zip(self.averaged.parameters(), network.parameters(), strict=True):
                mean.lerp_(weight.detach(), share)

    def epoch_figures(self) -> dict[str, float]:
        loss = float(self.trainer.strategy.reduce(self._loss, reduce_op="sum")) / self.targets
        self._loss.zero_()
        return {"train/loss": loss}

    def finished(self) -> bool:
        patience = self.settings.patience
        scores = [row[CHOICE_METRIC] for row in self.history if CHOICE_METRIC in row]
        if patience is None or len(scores) <= patience:
            return super().finished()
        return super().finished() or max(scores[-patience:]) < max(scores[:-patience]) + _LEAST_GAIN

    def ranks(self, sessions: np.ndarray, trained: bool) -> Tensor:
        model = FrozenModel(self.averaged if trained else self.best)
        return Trace(model, self.run.log).ranks(sessions)

    def keep_best(self) -> None:
        self.best.load_state_dict(self.averaged.state_dict())

    def save_to_run(self) -> None:
        rules = RuleTables.of(self.learnt, self.sessions)
        self.run.save_model(self.name, FrozenModel(self.best, rules), self.facts())

    def load_from_run(self) -> None:
        on_valid = self.trainer.validating
        self.best = self.run.load_model(self.name, self.device).network
        require(
            not (on_valid and self.run.facts(f"models/{self.name}")["sessions"] == "train"),
            f"{self.name} was trained on `valid` too: score it on `test`.",
        )

    def rank_state(self) -> dict[str, Any]:
        return {"lanes": self._lanes, "loss": self._loss, "generator": self._generator.get_state()}
