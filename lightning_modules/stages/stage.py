"""What the model's and the agent's LightningModules share."""

import math
import re
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import move_data_to_device, rank_zero_warn
from torch import Tensor, nn

from hgru_gym.errors import DivergenceError, InputError, require
from hgru_gym.evaluation.metrics import rank_metrics
from hgru_gym.runs import Run
from hgru_gym.runs.settings import require_same

CHOICE_METRIC = "valid/mrr@20"
BEST_METRIC = "valid/best_mrr@20"


class StageModule(LightningModule):
    """Trains for some epochs, judges each on `valid`, and stores the best in the run folder."""

    folder: str
    split: str
    settings: Any
    steps_per_epoch: int

    def __init__(self, run: str, name: str, epochs: int, seed: int, store: bool) -> None:
        super().__init__()
        require(seed >= 0, f"The seed must be at least 0; it is {seed}.")
        self.automatic_optimization = False
        require(
            not store or re.fullmatch(r"\w[\w.-]*", name) is not None,
            f"The name {name!r} must be made of letters, digits, dots and dashes.",
        )
        self.run, self.name = Run(run), name
        self.epochs, self.seed, self.store = epochs, seed, store
        self.metrics = rank_metrics()
        self.history: list[dict[str, float]] = []
        self.best_score, self.best_epoch = -math.inf, 0
        self._row: dict[str, float] = {}
        self._rank_states: list[dict[str, Any]] = []
        self._restored = self._finished = False

    def ranks(self, sessions: np.ndarray, trained: bool) -> Tensor:
        """Ranks under the weights being `trained`, or else under the best so far."""
        raise NotImplementedError

    def keep_best(self) -> None:
        raise NotImplementedError

    def save_to_run(self) -> None:
        raise NotImplementedError

    def load_from_run(self) -> None:
        raise NotImplementedError

    def rank_state(self) -> dict[str, Any]:
        """What this rank alone needs to resume exactly."""
        raise NotImplementedError

    def epoch_figures(self) -> dict[str, float]:
        raise NotImplementedError

    @property
    def fitting(self) -> bool:
        return self.trainer.state.fn == TrainerFn.FITTING

    def setup(self, stage: str) -> None:
        require(
            self.trainer.precision in ("32-true", "bf16-mixed"),
            f"Precision {self.trainer.precision} is not supported: use 32-true or bf16-mixed.",
        )
        self.store = self.store and not self.trainer.fast_dev_run  # type: ignore[attr-defined]
        path = self.run.file(f"{self.folder}/{self.name}")
        require(
            not (self.fitting and self.store and path.exists()),
            f"{path} exists: delete it, choose another --model.name, or pass --model.store=false.",
        )

    def restored_rank_state(self) -> dict[str, Any] | None:
        if not self._rank_states:
            return None
        require(
            len(self._rank_states) == self.trainer.world_size,
            f"The checkpoint was made on {len(self._rank_states)} devices: resume on as many.",
        )
        state = self._rank_states[self.global_rank]
        require(
            state["device"] == self.device.type,
            f"The checkpoint of {self.name} holds the random state of a {state['device']} device: "
            "resume on one, or delete the checkpoint to train this stage from its start.",
        )
        return state

    def on_fit_start(self) -> None:
        config = {"stage": self.name, "seed": self.seed, "settings": asdict(self.settings)}
        for logger in self.loggers:
            logger.log_hyperparams(config)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not self.trainer.is_last_batch:
            return
        self._row = {"epoch": self.current_epoch + 1, **self.epoch_figures()}
        finite = all(map(math.isfinite, self._row.values()))
        finite = finite and all(weight.isfinite().all() for weight in self.parameters())
        if not self.trainer.strategy.reduce_boolean_decision(finite):
            raise self._diverged()

    def on_validation_start(self) -> None:
        if not self.fitting and not self._restored:
            self.load_from_run()

    def on_test_start(self) -> None:
        self.on_validation_start()

    def validation_step(self, sessions: np.ndarray, batch_idx: int) -> None:
        try:
            # Ranks are always taken in full precision.
            with torch.autocast(self.device.type, enabled=False):
                empty = torch.zeros(0, dtype=torch.long, device=self.device)
                self.metrics.update(self.ranks(sessions, self.fitting) if len(sessions) else empty)
        except FloatingPointError as error:
            raise self._diverged() from error

    def test_step(self, sessions: np.ndarray, batch_idx: int) -> None:
        self.validation_step(sessions, batch_idx)

    def on_validation_epoch_end(self) -> None:
        figures = self.collect_metrics("valid")
        if not self.fitting:
            self.log_dict(figures)
        elif not self.trainer.sanity_checking:
            # Callbacks can monitor these; the loggers get whole rows, at the epoch's end.
            self.log_dict(figures, logger=False)
            self._row |= figures
            if figures[CHOICE_METRIC] > self.best_score:
                self.best_score, self.best_epoch = figures[CHOICE_METRIC], self.current_epoch + 1
                self.keep_best()

    def on_test_epoch_end(self) -> None:
        self.log_dict(self.collect_metrics("test"))

    def on_train_epoch_end(self) -> None:
        if self.trainer.is_last_batch:
            self.record(self._row)
            if not self.judged_epochs():
                self.best_epoch = self.current_epoch + 1
                self.keep_best()
            elif self.best_epoch not in (0, *self.judged_epochs()):
                self.best_epoch = 0  # nothing that was judged has beaten the neutral policy
        self._finished = self.trainer.is_last_batch and self.finished()
        if self._finished:
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        if not (self.store and self.trainer.is_global_zero):
            return
        if any(row["epoch"] for row in self.history):
            self.save_to_run()
        else:
            rank_zero_warn(f"{self.name} was not stored, as it trained for less than an epoch.")

    def judged_epochs(self) -> list[float]:
        return [row["epoch"] for row in self.history if row["epoch"] and CHOICE_METRIC in row]

    def finished(self) -> bool:
        return self.current_epoch + 1 >= self.epochs

    def record(self, row: dict[str, float]) -> None:
        self.history.append(row)
        # A sweep reads a metric's last value, and a stage is worth its best epoch.
        best = {BEST_METRIC: self.best_score} if CHOICE_METRIC in row else {}
        for logger in self.loggers:
            logger.log_metrics(row | best, step=int(row["epoch"]))
            logger.save()

    def collect_metrics(self, split: str) -> dict[str, float]:
        figures = {f"{split}/{key}": value.item() for key, value in self.metrics.compute().items()}
        self.metrics.reset()
        return figures

    def facts(self) -> dict[str, Any]:
        trainer = self.trainer
        whole_epochs = trainer.num_training_batches == self.steps_per_epoch
        return {
            "seed": self.seed,
            "sessions": self.split,
            "best_epoch": self.best_epoch,
            "history": self.history,
            "cut_short": not (self._finished and whole_epochs),
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        states = [{**self.rank_state(), "device": self.trainer.strategy.root_device.type}]
        if self.trainer.world_size > 1:
            # Unpickled, a CUDA tensor would land on its sender's GPU, from every process.
            own, states = move_data_to_device(states[0], "cpu"), states * self.trainer.world_size
            torch.distributed.all_gather_object(states, own)
        checkpoint["stage"] = {
            "log": self.run.manifest["log"],
            "settings": {**asdict(self.settings), "seed": self.seed, "sessions": self.split},
            "progress": [self.history, self.best_score, self.best_epoch],
            "ranks": states,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint["stage"]
        require(
            saved["log"] == self.run.manifest["log"],
            "The checkpoint was made for another log: use its own run.",
        )
        # The number of epochs may change, and format 1 held `cuda_graphs` for a model too.
        settings = {**saved["settings"], "epochs": self.epochs}
        stored = {key: settings.pop(key, None) for key in ("seed", "sessions", "cuda_graphs")}
        require_same(
            {**stored, "settings": settings},
            {"seed": self.seed, "sessions": self.split, "settings": self.settings},
            "The checkpoint was made with other settings. It",
            "pass the config.yaml that was saved with it as --config",
        )
        self.history, self.best_score, self.best_epoch = saved["progress"]
        self._rank_states, self._restored = saved["ranks"], True

    def _diverged(self) -> InputError:
        return DivergenceError(
            f"Training of {self.name} diverged in epoch {self.current_epoch + 1}. Checkpoints of "
            "earlier epochs are kept. Lower the learning rate and start a new run."
        )


def copy_weights(source: nn.Module, destination: nn.Module) -> None:
    destination.load_state_dict(source.state_dict())
