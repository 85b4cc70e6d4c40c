"""Judging each epoch on `valid`, and keeping the history of what was seen."""

import math
from collections.abc import Callable

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.trainer.states import TrainerFn

from hgru_gym.errors import DivergenceError
from lightning_modules.stages.metrics import RankMetrics

CHOICE_METRIC = "valid/mrr@20"
BEST_METRIC = "valid/best_mrr@20"
REWARD_METRIC = "valid/reward"


class JudgedModule(LightningModule):
    # Of some sessions, under the weights being trained (True), or else under the best so far.
    ranks: Callable[[np.ndarray, bool], torch.Tensor]
    keep_best: Callable[[], None]
    epoch_figures: Callable[[], dict[str, float]]
    choice = CHOICE_METRIC  # the figure that chooses the epoch

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.metrics = name, RankMetrics()
        self.history: list[dict[str, float]] = []
        self.best_score, self.best_epoch = -math.inf, 0
        self._row: dict[str, float] = {}

    @property
    def fitting(self) -> bool:
        return self.trainer.state.fn == TrainerFn.FITTING

    def on_train_batch_end(self, outputs: object, batch: object, batch_idx: int) -> None:
        if self.trainer.is_last_batch:
            self._row = {"epoch": self.current_epoch + 1, **self.epoch_figures()}
            finite = all(map(math.isfinite, self._row.values()))
            finite = finite and all(weight.isfinite().all() for weight in self.parameters())
            if not self.trainer.strategy.reduce_boolean_decision(finite):
                raise self._diverged()

    def validation_step(self, sessions: np.ndarray, batch_idx: int) -> None:
        try:
            # Ranks are always taken in full precision.
            with torch.autocast(self.device.type, enabled=False):
                empty = torch.zeros(0, dtype=torch.long, device=self.device)
                self.metrics.update(self.ranks(sessions, self.fitting) if len(sessions) else empty)
        except FloatingPointError as error:
            raise self._diverged() from error

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        figures = self.collect_metrics("valid")
        # In training, callbacks can monitor these; the loggers get whole rows, at the epoch's end.
        self.log_dict(figures, logger=not self.fitting)
        if self.fitting and not self.trainer.sanity_checking:
            self._row |= figures
            if figures[self.choice] > self.best_score:
                self.best_score, self.best_epoch = figures[self.choice], self.current_epoch + 1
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

    def judged_epochs(self) -> list[float]:
        return [row["epoch"] for row in self.history if row["epoch"] and CHOICE_METRIC in row]

    def highest(self, metric: str) -> float:
        """Of the epochs that were judged so far."""
        return max(row[metric] for row in (*self.history, self._row) if metric in row)

    def record(self, row: dict[str, float]) -> None:
        self.history.append(row)
        # A sweep reads a metric's last value, and a stage is worth its best epoch.
        best = {BEST_METRIC: self.highest(CHOICE_METRIC)} if CHOICE_METRIC in row else {}
        best |= {"valid/best_reward": self.highest(REWARD_METRIC)} if REWARD_METRIC in row else {}
        for logger in self.loggers:
            logger.log_metrics(row | best, step=int(row["epoch"]))
            logger.save()

    def collect_metrics(self, split: str) -> dict[str, float]:
        figures = {f"{split}/{key}": value.item() for key, value in self.metrics.compute().items()}
        self.metrics.reset()
        return figures

    def _diverged(self) -> DivergenceError:
        return DivergenceError(
            f"Training of {self.name} diverged in epoch {self.current_epoch + 1}. Checkpoints of "
            "earlier epochs are kept. Lower the learning rate and start a new run."
        )
