"""The LightningModule that trains HGRU4REC or another backbone."""

import copy
import warnings
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.devices import full_precision
from hgru_gym._support.graphs import use_graphs
from hgru_gym._support.imports import allow_imports
from hgru_gym.errors import require
from hgru_gym.models.backbone import Backbone, backbone_class
from hgru_gym.models.checker import check_backbone
from hgru_gym.models.frozen import FrozenModel
from hgru_gym.models.hgru4rec import HGRU4REC
from hgru_gym.models.hgru4rec_training import LaneTraining
from hgru_gym.models.rules import RuleTables
from hgru_gym.models.settings import ModelSettings
from hgru_gym.models.trace import Trace
from hgru_gym.models.training import PieceTraining, Training
from hgru_gym.models.weights import load_weights, transfer_weights
from hgru_gym.runs.methods import ENVIRONMENT, FINAL
from lightning_modules.modules.base import Figures, StageModule
from lightning_modules.modules.distributed import sum_gradients
from lightning_modules.modules.metrics import CHOICE_METRIC

# A model that has converged keeps gaining on `valid`, but by less than this.
_MIN_GAIN = 3e-4


def training_class(settings: ModelSettings) -> type[Training]:
    """Return the class that makes the batches and takes the steps of the backbone in `settings`."""
    return LaneTraining if issubclass(backbone_class(settings), HGRU4REC) else PieceTraining


class HGRU4RECModule(StageModule):
    """Trains HGRU4REC, or the backbone that the settings name, with sampled negatives.

    Args:
        run: The run folder.
        settings: The model and its training.
        sessions: `environment` stops early on `valid`. `train` fits all training sessions for
            exactly `settings.epochs`, and is never scored on `valid`.
        name: The stored model's name. Null is `environment`, or `hgru4rec` for `train`.
        seed: Seeds the weights, the order of users, the negatives and dropout.
        store: Save the best weights in the run folder when training ends.
        cuda_graphs: On one GPU, replay HGRU4REC's step as a CUDA graph. Null is on there.
        start: The name of one of the run's models, to warm-start from its weights.

    Examples:
        ```python
        from lightning import Trainer
        from hgru_gym.models.settings import ModelSettings
        from lightning_modules.modules.datamodule import RunDataModule
        from lightning_modules.modules.model import HGRU4RECModule

        module = HGRU4RECModule("runs/shop", ModelSettings(hidden_size=16, epochs=1), name="small")
        trainer = Trainer(max_epochs=-1, logger=False, enable_checkpointing=False)
        trainer.fit(module, RunDataModule("runs/shop"))  # it stops after the settings' epochs
        ```
    """

    folder = "models"
    warm_start_epochs = 2.0  # a warm start moves the weights as slowly as after this many epochs

    def __init__(
        self,
        run: str,
        settings: ModelSettings = ModelSettings(),
        sessions: Literal["environment", "train"] = "environment",
        name: str | None = None,
        seed: int = 0,
        store: bool = True,
        cuda_graphs: bool | None = None,
        start: str | None = None,
    ) -> None:
        name = name or (FINAL if sessions == "train" else ENVIRONMENT)
        super().__init__(run, name, settings.epochs if settings.trains else 1, seed, store)
        require(
            {ENVIRONMENT: "environment", FINAL: "train"}.get(name, sessions) == sessions,
            f"The name {name} is kept for the model of other sessions: choose another name.",
        )
        self.settings = settings
        self.split = sessions
        self.cuda_graphs = cuda_graphs
        self.start = start
        self.origin = self.run  # the run that holds `start`
        self.training_log, self.sessions = self.run.log.learnt(sessions)
        allow_imports(settings.class_path)
        self.network = backbone_class(settings).build(self.training_log.n_items, settings, seed)
        # Checkpoints store the moving average and the best epoch's weights under these names.
        self.averaged = copy.deepcopy(self.network).requires_grad_(False)
        self.best: Backbone = copy.deepcopy(self.averaged)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.split == "train":
            require(stage != "validate", "This model trains on `valid` too: score it on `test`.")
            self.trainer.limit_val_batches = 0
        if self.fitting:
            log = self.training_log
            sessions = self.training_sessions()
            world_size = self.trainer.world_size
            self.targets = len(log.targets(sessions))
            require(
                self.targets > 0 and len(sessions) >= world_size,
                f"The {self.split} split has too few sessions to train on: bring a larger log.",
            )
            self.scheme = training_class(self.settings)(
                self.network, log, sessions, self.seed, self.global_rank, world_size
            )
            # Pretrained weights get one idle step, so that they are validated and stored.
            self.steps_per_epoch = self.scheme.steps if self.settings.trains else 1

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.on_gpu and self.trainer.precision != "32-true":
            warnings.warn("On a GPU models train in float32, which is faster here.", stacklevel=1)
        settings, network, n_items = self.settings, self.network, self.training_log.n_items
        ignored = [
            name
            for name in self.scheme.ignored_settings
            if getattr(settings, name) != getattr(ModelSettings, name)
        ]
        if ignored:
            warnings.warn(
                f"{settings.class_path} ignores {', '.join(ignored)}: give it init_args.",
                stacklevel=1,
            )
        check_backbone(network)
        require(
            len(network.output_bias) == n_items,
            f"The backbone was built for {n_items} items and scores "
            f"{len(network.output_bias)}: leave padding out of its outputs.",
        )
        twin = network.build(n_items, settings, self.seed + 1).to(self.device)
        # An item table that is the same under another seed was loaded by the constructor.
        table = twin.output_embeddings
        loaded = table.equal(network.output_embeddings) and bool((table != table[0]).any())
        self.pretrained = loaded or settings.weights is not None
        if self.start is not None:
            metadata = self.origin.metadata(f"models/{self.start}")
            self.pretrained |= metadata.get("pretrained", False)
            require(
                metadata["sessions"] in ("environment", self.split),
                f"{self.start} was trained on `valid` too: give --model.sessions train.",
            )
        transfer_weights(network, twin)  # fails now if the state_dict leaves something out
        if settings.weights is not None and self.start is None and not self.restored:
            load_weights(network, settings.weights, self.training_log)

    def training_sessions(self) -> np.ndarray:
        """Return the sessions of `training_log` that an epoch passes over."""
        return self.sessions

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.network.make_optimizer()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        for saved in checkpoint.get("optimizer_states", ()):
            # Format 1's checkpoints have Adagrad's sums under another name, and nothing else.
            for state in (state for state in saved["state"].values() if "squares" in state):
                state.update(sum=state.pop("squares"), step=torch.zeros(()))
                saved["param_groups"] = self.configure_optimizers().state_dict()["param_groups"]

    def on_train_start(self) -> None:
        self._loss = torch.zeros((), dtype=torch.float32, device=self.device)
        if saved := self.restored_rank_state():
            self._loss.copy_(saved["loss"])
        self.scheme.start(use_graphs(self.cuda_graphs, self.device, self.trainer.world_size), saved)
        if self.restored or not (self.start or self.settings.fine_tune):
            return
        n_known = self.training_log.n_items
        if self.start:
            earlier = self.origin.load_model(self.start, self.device)
            transfer_weights(earlier.network, self.network)
            n_known = earlier.n_items
        backward = partial(self._backward, self.epochs)  # in an order that no epoch uses
        self.scheme.prepare_warm_start(
            self.trainer.optimizers[0], n_known, self.sessions, self.warm_start_epochs, backward
        )

    def _backward(self, epoch: int, step: int) -> Tensor:
        loss = self.scheme.backward(epoch, step)
        if self.trainer.world_size > 1:
            sum_gradients(self.network)
        return loss

    def training_step(self, batch: int, batch_idx: int) -> None:
        if self.settings.trains:
            with full_precision() if self.on_gpu else nullcontext():
                self._loss += self._backward(self.current_epoch, batch_idx)
            self.scheme.update(self.optimizers())
        if self.trainer.is_last_batch:
            self._update_average()

    def _update_average(self) -> None:
        """Move `averaged` towards this epoch's weights, and copy the buffers."""
        share = 1 - self.settings.averaging if self.current_epoch else 1.0
        for mean, weight in zip(self.averaged.parameters(), self.network.parameters(), strict=True):
            mean.lerp_(weight.detach(), share)
        for kept, buffer in zip(self.averaged.buffers(), self.network.buffers(), strict=True):
            kept.copy_(buffer)

    def epoch_figures(self) -> Figures:
        loss = self.total(self._loss) / self.targets
        self._loss.zero_()
        return {"train/loss": loss} if self.settings.trains else {}

    def finished(self) -> bool:
        patience = self.settings.patience
        scores = [row[CHOICE_METRIC] for row in self.history if CHOICE_METRIC in row]
        return super().finished() or (
            patience is not None
            and len(scores) > patience
            and max(scores[-patience:]) < max(scores[:-patience]) + _MIN_GAIN
        )

    def evaluate(self, sessions: np.ndarray) -> Figures:
        model = FrozenModel(self.averaged if self.fitting else self.best)
        return self.rank_metrics(Trace(model, self.run.log).ranks(sessions))

    def keep_best(self) -> None:
        self.best.load_state_dict(self.averaged.state_dict())

    def save_to_run(self) -> None:
        check_backbone(self.best)  # training may have opened a leak that a zero weight had hidden
        model = FrozenModel(self.best, RuleTables.of(self.training_log, self.sessions))
        self.run.save_model(self.name, model, self.metadata() | {"pretrained": self.pretrained})

    def load_from_run(self) -> None:
        self.best = self.run.load_model(self.name, self.device).network
        saw_valid = self.run.metadata(f"models/{self.name}")["sessions"] == "train"
        require(
            not (self.trainer.validating and saw_valid),
            f"{self.name} was trained on `valid` too: score it on `test`.",
        )

    def rank_state(self) -> dict[str, Any]:
        return {"loss": self._loss, **self.scheme.state()}
