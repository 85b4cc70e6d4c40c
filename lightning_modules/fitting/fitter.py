"""Fitting one stage with Lightning's Trainer."""

import logging
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from hgru_gym._support.devices import resolve_device
from hgru_gym._support.memory import keep_freed_memory
from hgru_gym.errors import InputError
from lightning_modules.fitting.cluster import NO_ROOT, honest_exits, own_environment
from lightning_modules.fitting.progress import StageBar, StageLines
from lightning_modules.stages.callbacks import ResumePoint, SafeCheckpointIO, StageLogger
from lightning_modules.stages.datamodule import RunDataModule
from lightning_modules.stages.stage import StageModule

# A stage ends itself, after its settings' epochs.
TRAINER_DEFAULTS = {"max_epochs": -1, "num_sanity_val_steps": 0, "inference_mode": False}


def quiet_lightning() -> None:
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")


@dataclass(frozen=True)
class Fitter:
    """Where stages train, and how much they say. `accelerator` is Lightning's."""

    accelerator: str = "auto"
    progress: bool = True

    @property
    def device(self) -> torch.device:
        return self._trainer(logger=False, enable_checkpointing=False).strategy.root_device

    def say(self, text: str) -> None:
        if self.progress:
            print(text, file=sys.stderr)

    def fit(
        self,
        module: StageModule,
        loggers: Sequence[Logger] = (),
        callbacks: Sequence[Callback] = (),
    ) -> None:
        """Train `module`. One that stores its result also keeps CSV logs, and can be resumed."""
        run, loggers, callbacks = module.run, list(loggers), list(callbacks)
        checkpoint = run.path / "checkpoints" / f"{module.folder}-{module.name}.ckpt"
        if module.store:
            loggers.append(StageLogger(run.path / "logs", name=module.name))
            callbacks.append(ResumePoint(checkpoint))
        if self.progress:
            redraws = sys.stderr.isatty() or "ipykernel" in sys.modules
            callbacks.append(StageBar() if redraws else StageLines())
        trainer = self._trainer(
            logger=loggers or False, callbacks=callbacks, enable_checkpointing=module.store
        )
        resumes = module.store and checkpoint.exists()
        data = RunDataModule(str(run.path))
        data.run = run  # whose log is loaded already
        keep_freed_memory()
        with honest_exits(trainer):
            trainer.fit(module, datamodule=data, ckpt_path=checkpoint if resumes else None)

    def _trainer(self, **options: object) -> Trainer:
        quiet_lightning()
        try:
            return Trainer(
                accelerator=resolve_device("auto").type
                if self.accelerator == "auto"
                else self.accelerator,
                devices=1,
                enable_progress_bar=False,
                enable_model_summary=False,
                plugins=[SafeCheckpointIO(), own_environment()],
                default_root_dir=NO_ROOT,
                **{**TRAINER_DEFAULTS, **options},  # type: ignore[arg-type]
            )
        except (ValueError, MisconfigurationException) as error:
            raise InputError(f"--accelerator {self.accelerator} cannot be used: {error}") from error
