"""The base of the model's and the agent's LightningModules."""

import math
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import move_data_to_device, rank_zero_warn

from hgru_gym._support.devices import full_precision
from hgru_gym.errors import DivergenceError, require
from hgru_gym.runs import Run
from hgru_gym.runs.settings import require_same
from hgru_gym.runs.upgrade import upgrade_checkpoint_settings
from lightning_modules.modules.metrics import CHOICE_METRIC, REWARD_METRIC, RankMetrics

Figures = dict[str, float]  # metrics, by the keys that loggers get
# A sweep reads a metric's last value, so the best so far is logged too.
_BEST_SO_FAR = {CHOICE_METRIC: "valid/best_mrr@20", REWARD_METRIC: "valid/best_reward"}


class StageModule(LightningModule):
    """Trains for some epochs, validates after each, and stores the best in the run folder.

    A subclass sets the attributes below, and implements the six methods that follow `__init__`.
    """

    folder: str  # where the run stores it: `models` or `agents`
    split: str  # the sessions that it trains on
    settings: Any
    steps_per_epoch: int
    choice = CHOICE_METRIC  # the metric that chooses the best epoch
    replaces = False  # whether it may replace what the run stores under its name
    restored: Sequence[dict[str, Any]] = ()  # each process's `rank_state`, from a checkpoint

    def __init__(self, run: str | Run, name: str, epochs: int, seed: int, store: bool) -> None:
        super().__init__()
        require(seed >= 0, f"The seed must be at least 0; it is {seed}.")
        require(
            not store or re.fullmatch(r"\w[\w.-]*", name) is not None,
            f"The name {name!r} must be made of letters, digits, dots and dashes.",
        )
        # Stages that are given one `Run` share its log.
        self.run = run if isinstance(run, Run) else Run(run)
        self.name = name
        self.epochs = epochs
        self.seed = seed
        self.store = store
        self.automatic_optimization = False
        self.metrics = RankMetrics()
        self.history: list[Figures] = []
        self.best_score = -math.inf
        self.best_epoch = 0
        self._epoch_row: Figures = {}
        self._finished = False

    def evaluate(self, sessions: np.ndarray) -> Figures:
        """Return the metrics of the weights being trained or, outside `fit`, of the best ones.

        Every rank calls it once for a split, with its own share of the `sessions`.
        """
        raise NotImplementedError

    def epoch_figures(self) -> Figures:
        """Return the training metrics of the epoch that just ended."""
        raise NotImplementedError

    def keep_best(self) -> None:
        """Remember the current weights as the best so far."""
        raise NotImplementedError

    def save_to_run(self) -> None:
        """Store the best weights in the run folder."""
        raise NotImplementedError

    def load_from_run(self) -> None:
        """Load the stored weights as the best ones."""
        raise NotImplementedError

    def rank_state(self) -> dict[str, Any]:
        """Return what this process alone needs to resume exactly, such as its random state."""
        raise NotImplementedError

    @property
    def fitting(self) -> bool:
        """Whether the Trainer is in `fit`, and not in `validate` or `test`."""
        return self.trainer.state.fn == TrainerFn.FITTING

    @property
    def scored_split(self) -> str:
        """The split that `evaluate` is given."""
        return "test" if self.trainer.testing else "valid"

    def finished(self) -> bool:
        """Return whether the current epoch is the last."""
        return self.current_epoch + 1 >= self.epochs

    def metadata(self) -> dict[str, Any]:
        """Return the metadata that is stored with the weights."""
        is_whole = self._finished and self.trainer.num_training_batches == self.steps_per_epoch
        return {
            "seed": self.seed,
            "sessions": self.split,
            "best_epoch": self.best_epoch,
            "history": self.history,
            "cut_short": not is_whole,
        }

    # Training

    def setup(self, stage: str) -> None:
        require(
            self.trainer.precision in ("32-true", "bf16-mixed"),
            f"Precision {self.trainer.precision} is not supported: use 32-true or bf16-mixed.",
        )
        self.store = self.store and not self.trainer.fast_dev_run  # type: ignore[attr-defined]
        path = self.run.file(f"{self.folder}/{self.name}")
        require(
            self.replaces or not (self.fitting and self.store and path.exists()),
            f"{path} exists: delete it, choose another --model.name, or pass --model.store=false.",
        )

    def on_fit_start(self) -> None:
        config = {"stage": self.name, "seed": self.seed, "settings": asdict(self.settings)}
        for logger in self.loggers:
            logger.log_hyperparams(config)

    def on_train_batch_end(self, outputs: object, batch: object, batch_idx: int) -> None:
        if self.trainer.is_last_batch:
            self._epoch_row = {"epoch": self.current_epoch + 1, **self.epoch_figures()}
            sums = (float(weight.detach().sum()) for weight in self.parameters())
            finite = all(map(math.isfinite, [*self._epoch_row.values(), *sums]))
            if not self.trainer.strategy.reduce_boolean_decision(finite):
                raise self._diverged()

    def on_train_epoch_end(self) -> None:
        self._finished = False
        if not self.trainer.is_last_batch:  # a Trainer flag ended the epoch early
            return
        self.record(self._epoch_row)
        validated = [row["epoch"] for row in self.history if row["epoch"] and self.choice in row]
        if not validated:
            self.best_epoch = self.current_epoch + 1
            self.keep_best()
        elif self.best_epoch not in validated:
            self.best_epoch = 0  # no validated epoch has beaten the neutral policy
        self._finished = self.finished()
        self.trainer.should_stop |= self._finished

    def on_train_end(self) -> None:
        if not (self.store and self.trainer.is_global_zero):
            return
        if any(row["epoch"] for row in self.history):
            self.save_to_run()
        else:
            rank_zero_warn(f"{self.name} was not stored, as it trained for less than an epoch.")

    def record(self, row: Figures) -> None:
        """Append an epoch's metrics to the history, and send them to the loggers."""
        self.history.append(row)
        best = {key: self.highest(metric) for metric, key in _BEST_SO_FAR.items() if metric in row}
        for logger in self.loggers:
            logger.log_metrics(row | best, step=int(row["epoch"]))
            logger.save()

    def highest(self, metric: str) -> float:
        """Return a metric's highest value over the epochs so far."""
        return max(row[metric] for row in (*self.history, self._epoch_row) if metric in row)

    def _diverged(self) -> DivergenceError:
        return DivergenceError(
            f"Training of {self.name} diverged in epoch {self.current_epoch + 1}. Checkpoints of "
            "earlier epochs are kept. Lower the learning rate and start a new run."
        )

    # Validation and test

    def on_validation_start(self) -> None:
        if not self.fitting and not self.restored:
            self.load_from_run()

    on_test_start = on_validation_start

    @full_precision()
    def validation_step(self, sessions: np.ndarray, batch_idx: int) -> None:
        try:
            figures = self.evaluate(sessions)
        except FloatingPointError as error:
            raise self._diverged() from error
        # Callbacks can monitor these. In training, the loggers get whole rows from `record`.
        self.log_dict(figures, logger=not self.fitting, batch_size=1)
        if self.fitting and not self.trainer.sanity_checking:
            self._epoch_row |= figures
            if figures[self.choice] > self.best_score:
                self.best_score = figures[self.choice]
                self.best_epoch = self.current_epoch + 1
                self.keep_best()

    test_step = validation_step

    def total(self, value: torch.Tensor) -> float:
        """Return the sum of a number over all processes."""
        return float(self.trainer.strategy.reduce(value.to(self.device), reduce_op="sum"))

    def rank_metrics(self, ranks: torch.Tensor) -> Figures:
        """Return the metrics of the targets' `ranks` in all processes together."""
        self.metrics.reset()
        self.metrics.update(ranks.to(self.device))
        return {f"{self.scored_split}/{key}": x.item() for key, x in self.metrics.compute().items()}

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Unpickled, a CUDA tensor would land on its sender's GPU, in every process.
        own = move_data_to_device(self.rank_state(), "cpu")
        own["device"] = self.trainer.strategy.root_device.type
        states = [own] * self.trainer.world_size
        if len(states) > 1:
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
        settings = upgrade_checkpoint_settings(saved["settings"])
        settings["epochs"] = self.settings.epochs  # which may change
        require_same(
            {
                "seed": settings.pop("seed"),
                "sessions": settings.pop("sessions"),
                "settings": settings,
            },
            {"seed": self.seed, "sessions": self.split, "settings": self.settings},
            "The checkpoint was made with other settings. It",
            "pass the config.yaml that was saved with it as --config",
        )
        self.history, self.best_score, self.best_epoch = saved["progress"]
        self.restored = saved["ranks"]

    def restored_rank_state(self) -> dict[str, Any] | None:
        """Return this process's `rank_state` from the checkpoint, or None without a checkpoint."""
        if not self.restored:
            return None
        count = len(self.restored)
        device = self.restored[0]["device"]
        require(
            count == self.trainer.world_size and device == self.device.type,
            f"The checkpoint of {self.name} holds the random state of {count} {device} "
            "device(s): resume on the same, or delete it to train this stage from its start.",
        )
        return self.restored[self.global_rank]
