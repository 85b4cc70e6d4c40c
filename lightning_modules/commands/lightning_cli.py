"""`hgru fit | validate | test`: the Lightning CLI, for either module."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from hgru_gym._support.devices import resolve_device
from hgru_gym.errors import InputError
from hgru_gym.runs.claim import locked
from lightning_modules.stages.agent_module import DDPGModule  # noqa: F401  (found by name in --model)
from lightning_modules.stages.callbacks import SafeCheckpointIO, StageLogger
from lightning_modules.stages.datamodule import RunDataModule
from lightning_modules.stages.fitter import TRAINER_DEFAULTS, quiet_lightning
from lightning_modules.stages.model_module import HGRU4RECModule  # noqa: F401
from lightning_modules.stages.stage import StageModule


class _HoldRun(Callback):
    """Locks the run folder while a module that will be stored there trains."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        assert isinstance(pl_module, StageModule)
        if stage == "fit" and pl_module.store and trainer.is_global_zero:
            self._stack.enter_context(locked(pl_module.run.path))


class _CLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("data.run", "model.init_args.run")

    def _parse_ckpt_path(self) -> None:
        """Lightning would let a checkpoint silently override the flags. Modules check instead."""

    def instantiate_trainer(self, **options: Any) -> Trainer:
        config = self._get(self.config_init, "trainer")
        root = config.default_root_dir or self.model.run.path / "logs"
        given = config.logger if isinstance(config.logger, list) else [config.logger]
        loggers = [
            StageLogger(root, name=self.model.name),
            *(one for one in given if one not in (None, True, False)),
        ]
        plugins = config.plugins or [SafeCheckpointIO()]
        return super().instantiate_trainer(
            default_root_dir=root, logger=loggers, plugins=plugins, **options
        )


def main(command: str, arguments: Sequence[str]) -> None:
    quiet_lightning()
    warnings.filterwarnings("ignore", message="LightningCLI's args parameter")
    # Lightning's own use of jsonargparse is deprecated, which is nothing a user can act on.
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="lightning")
    with ExitStack() as stack:
        try:
            _CLI(
                StageModule,
                RunDataModule,
                subclass_mode_model=True,
                seed_everything_default=False,
                auto_configure_optimizers=False,
                trainer_defaults={
                    **TRAINER_DEFAULTS,
                    "accelerator": resolve_device("auto").type,
                    "callbacks": [_HoldRun(stack)],
                },
                parser_kwargs={"prog": "hgru", "exit_on_error": False},
                args=[command, *arguments],
            )
        except ValueError as error:
            # jsonargparse wraps whatever a constructor raises.
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, InputError):
                cause = cause.__cause__
            raise cause or error from None
