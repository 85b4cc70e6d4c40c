"""A stage's progress: a bar on a terminal or in a notebook, and a few plain lines elsewhere."""

import sys
import time
from typing import Any

from lightning import Callback, LightningModule, Trainer
from tqdm import tqdm

from lightning_modules.stages.stage import StageModule

_SECONDS_BETWEEN_LINES = 60


class StageBar(Callback):
    """One bar for a whole stage, with the latest figures on `valid`."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, StageModule)
        self._bar = tqdm(
            desc=f"{pl_module.name:<19}",
            total=pl_module.epochs * pl_module.steps_per_epoch,
            initial=trainer.global_step,
            disable=not trainer.is_global_zero,
            mininterval=1,
            bar_format="{desc} {percentage:3.0f}%|{bar:20}| {elapsed}<{remaining}{postfix}",
        )

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._bar.update()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.set_postfix_str(f"epoch {trainer.current_epoch + 1}{_recall(trainer)}")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.total = self._bar.n  # stopping early is finishing
        self._bar.close()

    def on_exception(self, *_: Any, **__: Any) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()


class StageLines(Callback):
    """A line as a stage starts and as it ends, and between them at most one a minute."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._say(trainer, "training")
        self._started = self._said

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if time.monotonic() - self._said >= _SECONDS_BETWEEN_LINES:
            share = trainer.global_step / (pl_module.epochs * pl_module.steps_per_epoch)
            self._say(trainer, f"{share:.0%}, epoch {trainer.current_epoch + 1}{_recall(trainer)}")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        took = tqdm.format_interval(time.monotonic() - self._started)
        self._say(trainer, f"done in {took}, epoch {trainer.current_epoch}{_recall(trainer)}")

    def _say(self, trainer: Trainer, text: str) -> None:
        self._said = time.monotonic()
        if trainer.is_global_zero:
            print(f"{trainer.lightning_module.name}: {text}", file=sys.stderr)


def _recall(trainer: Trainer) -> str:
    recall = trainer.callback_metrics.get("valid/recall@5")
    return "" if recall is None else f", valid Recall@5 {recall:.3f}"
