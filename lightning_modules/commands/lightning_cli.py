"""`hgru fit | validate | test`: the Lightning CLI, for either module."""

import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import fsspec
from jsonargparse import Namespace
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment

from hgru_gym._support.devices import resolve_device
from hgru_gym._support.files import is_remote, local_path
from hgru_gym._support.threads import sharing_cores
from hgru_gym.errors import InputError, require
from hgru_gym.runs.claim import locked, start_inventory
from lightning_modules.configs import fit_config, upgraded
from lightning_modules.fitting.cluster import NO_ROOT, honest_exits, slurm_environment
from lightning_modules.fitting.fitter import TRAINER_DEFAULTS, quiet_lightning
from lightning_modules.fitting.progress import StageLines
from lightning_modules.stages.agent_module import DDPGModule  # noqa: F401  (found by name in --model)
from lightning_modules.stages.callbacks import SafeCheckpointIO, StageLogger
from lightning_modules.stages.datamodule import RunDataModule
from lightning_modules.stages.model_module import HGRU4RECModule  # noqa: F401
from lightning_modules.stages.stage import StageModule

_FOLDER_KEYS = ("default_root_dir", "dirpath", "save_dir", "ckpt_path")


class _HoldRun(Callback):
    """Locks the run folder while a module that will be stored there trains."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        assert isinstance(pl_module, StageModule)
        if stage == "fit" and pl_module.store and trainer.is_global_zero:
            self._stack.enter_context(locked(pl_module.run.path))


class _KeepSigterm(Callback):
    """Lightning's handler broadcasts in the middle of a step, which can hang the other ranks."""

    def __init__(self) -> None:
        self._handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.world_size > 1 and callable(self._handler):
            signal.signal(signal.SIGTERM, self._handler)


class _CLI(LightningCLI):
    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self._flags = {word.partition("=")[0] for word in args}
        super().parse_arguments(parser, args)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("data.run", "model.init_args.run")

    def _parse_ckpt_path(self) -> None:
        """Lightning would let a checkpoint silently override the flags. Modules check instead."""

    def before_instantiate_classes(self) -> None:
        config = self.config[str(self.subcommand)]
        _resolve_urls(config)
        if (seed := config.seed_everything) is False:
            return
        # A module draws from its own seed alone, never from the global generators.
        own = config.model.init_args.seed
        own_is_flag = self._flags & {"--model.seed", "--model.init_args.seed"}
        require(
            own == seed or not (own_is_flag or (own and "--seed_everything" not in self._flags)),
            f"seed_everything is {seed} and model.seed is {own}: give only one of them.",
        )
        config.model.init_args.seed, config.seed_everything = seed, False

    def instantiate_trainer(self, **options: Any) -> Trainer:
        config = self._get(self.config_init, "trainer")
        if self.subcommand == "fit" and self.model.store:
            # This precedes the logger, so that its files are entered.
            start_inventory(self.model.run.path)
        root = config.default_root_dir or self.model.run.path / "logs"
        loggers = [StageLogger(root, name=self.model.name), *_listed(config.logger)]
        plugins, callbacks = _listed(config.plugins), _listed(config.callbacks)
        if not _holds(plugins, CheckpointIO):
            plugins.append(SafeCheckpointIO())
        if not _holds(plugins, ClusterEnvironment):
            plugins += _listed(
                slurm_environment(config.accelerator, config.devices, config.num_nodes)
            )
        bar = config.enable_progress_bar is not False and not _holds(callbacks, ProgressBar)
        if bar and not (sys.stdout.isatty() and sys.stderr.isatty()):
            options |= {"enable_progress_bar": False, "callbacks": [*callbacks, StageLines()]}
        return super().instantiate_trainer(
            default_root_dir=NO_ROOT, logger=loggers, plugins=plugins, **options
        )

    def _run_subcommand(self, subcommand: str) -> None:
        try:
            with honest_exits(self.trainer), sharing_cores():
                super()._run_subcommand(subcommand)
        except KeyboardInterrupt:
            folder = getattr(self.trainer.checkpoint_callback, "dirpath", None) or ""
            saved = get_filesystem(folder).glob(f"{folder}/*.ckpt") if folder else []
            if not saved:
                raise
            last = Path(max(saved, key=get_filesystem(folder).modified)).name
            raise KeyboardInterrupt(f" with --ckpt_path {folder}/{last}") from None


def _listed(value: Any) -> list[Any]:
    given = value if isinstance(value, list) else [value]
    return [one for one in given if one not in (None, True, False)]


def _holds(values: list[Any], kind: type) -> bool:
    return any(isinstance(value, kind) for value in values)


def _resolve_urls(config: Namespace) -> None:
    """Lightning takes `file://` for a relative path, and a missing driver gives a traceback."""
    for key, value in list(config.items()):
        for one in _listed(value):
            if isinstance(one, Namespace):
                _resolve_urls(one)
        if not (key.endswith(_FOLDER_KEYS) and isinstance(value, str | Path)):
            continue
        if str(value).startswith("file:"):
            config[key] = str(local_path(value))
        elif is_remote(value):
            try:
                fsspec.get_filesystem_class(str(value).partition(":")[0])
            except (ImportError, ValueError) as error:
                raise InputError(f"{key} cannot be used ({error}): give a local path.") from None


def main(command: str, arguments: Sequence[str]) -> None:
    quiet_lightning()
    warnings.filterwarnings("ignore", message="LightningCLI's args parameter")
    warnings.filterwarnings("ignore", message="The dirpath has changed")  # as on every resume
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
                    "callbacks": [_HoldRun(stack), _KeepSigterm()],
                },
                parser_kwargs={"prog": "hgru", "exit_on_error": False},
                args=[command, *upgraded(arguments, fit_config)],
            )
        except ValueError as error:
            # jsonargparse wraps whatever a constructor raises.
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, InputError):
                cause = cause.__cause__
            raise cause or error from None
