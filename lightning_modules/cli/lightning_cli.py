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
from lightning import Callback, Trainer
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment

from hgru_gym._support.files import is_remote, local_path
from hgru_gym.errors import InputError, require
from hgru_gym.runs.claim import locked, start_inventory
from lightning_modules.cli.parsing import with_upgraded_configs
from lightning_modules.fitter import (
    TRAINER_DEFAULTS,
    Fitter,
    SafeCheckpointIO,
    StageLogger,
    StageProgress,
)
from lightning_modules.isolation import (
    NO_ROOT,
    isolated_from_host,
    signal_exits,
    slurm_environment,
)

# These two are imported so that --model finds them by name.
from lightning_modules.modules.agent import DDPGModule  # noqa: F401
from lightning_modules.modules.base import StageModule
from lightning_modules.modules.datamodule import RunDataModule
from lightning_modules.modules.model import HGRU4RECModule  # noqa: F401

_PATH_KEYS = ("default_root_dir", "dirpath", "save_dir", "ckpt_path")


class _CommandCallback(Callback):
    """Locks the run folder during training, and keeps the command's SIGTERM handler."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._sigterm_handler = signal.getsignal(signal.SIGTERM)

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage == "fit" and pl_module.store and trainer.is_global_zero:
            self._stack.enter_context(locked(pl_module.run.path))

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        # Lightning's handler broadcasts in the middle of a step, which can hang the other ranks.
        if trainer.world_size > 1 and callable(self._sigterm_handler):
            signal.signal(signal.SIGTERM, self._sigterm_handler)


class _CLI(LightningCLI):
    """The Lightning CLI, with hgru's logs, checkpoints, seeding and exits."""

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self._flags = {word.partition("=")[0] for word in args}
        super().parse_arguments(parser, args)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("data.run", "model.init_args.run")

    def _parse_ckpt_path(self) -> None:
        """Do nothing. Lightning would let a checkpoint silently override the flags."""

    def before_instantiate_classes(self) -> None:
        config = self.config[str(self.subcommand)]
        _resolve_urls(config)
        if isinstance(config.trainer.accelerator, str):
            config.trainer.accelerator = Fitter(config.trainer.accelerator).device.type
        if (seed := config.seed_everything) is False:
            return
        # A module draws from its own seed alone, never from the global generators.
        own = config.model.init_args.seed
        own_is_flag = self._flags & {"--model.seed", "--model.init_args.seed"}
        require(
            own == seed or not (own_is_flag or (own and "--seed_everything" not in self._flags)),
            f"seed_everything is {seed} and model.seed is {own}: give only one of them.",
        )
        config.model.init_args.seed = seed
        config.seed_everything = False

    def instantiate_trainer(self, **options: Any) -> Trainer:
        config = self._get(self.config_init, "trainer")
        run_path = self.model.run.path
        if self.subcommand == "fit" and self.model.store:
            start_inventory(run_path)  # before the logger starts, so that its files are entered
        logger = StageLogger(config.default_root_dir or run_path / "logs", name=self.model.name)
        plugins = _as_list(config.plugins)
        if not _has_instance(plugins, CheckpointIO):
            plugins.append(SafeCheckpointIO())
        if not _has_instance(plugins, ClusterEnvironment):
            plugins += _as_list(
                slurm_environment(config.accelerator, config.devices, config.num_nodes)
            )
        callbacks = _as_list(config.callbacks)
        bar = config.enable_progress_bar is not False and not _has_instance(callbacks, ProgressBar)
        if bar and not (sys.stdout.isatty() and sys.stderr.isatty()):
            options["enable_progress_bar"] = False
            options["callbacks"] = [*callbacks, StageProgress(redraw=False)]
        return super().instantiate_trainer(
            default_root_dir=NO_ROOT,
            logger=[logger, *_as_list(config.logger)],
            plugins=plugins,
            **options,
        )

    def _run_subcommand(self, subcommand: str) -> None:
        try:
            with signal_exits(self.trainer):
                super()._run_subcommand(subcommand)
        except KeyboardInterrupt as error:
            if folder := getattr(self.trainer.checkpoint_callback, "dirpath", None):
                files = get_filesystem(folder)
                if saved := files.glob(f"{folder}/*.ckpt"):
                    last = Path(max(saved, key=files.modified)).name
                    error.args = (f" with --ckpt_path {folder}/{last}",)  # ends the last line
            raise


def _as_list(value: Any) -> list[Any]:
    """Return a Trainer argument, which may be one object, a list or a flag, as a list."""
    given = value if isinstance(value, list) else [value]
    return [one for one in given if one not in (None, True, False)]


def _has_instance(values: list[Any], kind: type) -> bool:
    return any(isinstance(value, kind) for value in values)


def _resolve_urls(config: Namespace) -> None:
    """Turn `file://` URLs, which Lightning misreads, into paths. Refuse a URL with no driver."""
    for key, value in list(config.items()):
        for nested in _as_list(value):
            if isinstance(nested, Namespace):
                _resolve_urls(nested)
        if not (key.endswith(_PATH_KEYS) and isinstance(value, str | Path)):
            continue
        if str(value).startswith("file:"):
            config[key] = str(local_path(value))
        elif is_remote(value):
            try:
                fsspec.get_filesystem_class(str(value).partition(":")[0])
            except (ImportError, ValueError) as error:
                raise InputError(f"{key} cannot be used ({error}): give a local path.") from None


@isolated_from_host()
def main(command: str, arguments: Sequence[str]) -> None:
    # The second warning would come with every resume.
    warnings.filterwarnings("ignore", "LightningCLI's args parameter|The dirpath has changed")
    # Lightning's own use of jsonargparse is deprecated, which a user cannot act on.
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="lightning")
    with ExitStack() as stack:
        try:
            _CLI(
                StageModule,
                RunDataModule,
                subclass_mode_model=True,
                seed_everything_default=False,
                auto_configure_optimizers=False,
                trainer_defaults=TRAINER_DEFAULTS | {"callbacks": [_CommandCallback(stack)]},
                parser_kwargs={"prog": "hgru", "exit_on_error": False},
                args=[command, *with_upgraded_configs(arguments)],
            )
        except ValueError as error:
            # jsonargparse wraps whatever a constructor raises.
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, InputError):
                cause = cause.__cause__
            raise cause or error from None
