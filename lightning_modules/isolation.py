"""Keeping Lightning from changing the host program, and from acting alone under a scheduler."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from hgru_gym._support.devices import torch_defaults
from hgru_gym.errors import InputError

# Under SLURM, Lightning loads any `hpc_ckpt_*.ckpt` in its root folder, whatever stage or job left
# it. Logs and checkpoints have folders of their own, so the root is one that can hold nothing.
NO_ROOT = os.devnull
# Lightning and torch set these as they train.
_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "CUDA_DEVICE_ORDER", "TORCHINDUCTOR_CACHE_DIR")

_lock = threading.Lock()
_open_blocks = 0
_host_state = ExitStack()


@contextmanager
def isolated_from_host() -> Iterator[None]:
    """Train with torch's defaults and a quiet Lightning, and then restore the host's settings.

    These settings belong to the whole process. Of blocks that are nested, or that overlap in
    several threads, the first saves them and the last restores them.
    """
    global _open_blocks
    try:
        with _lock:
            _open_blocks += 1
            if _open_blocks == 1:
                _host_state.enter_context(_training_settings())
        with torch_defaults():
            yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                _host_state.close()


@contextmanager
def _training_settings() -> Iterator[None]:
    with warnings.catch_warnings(), restored_variables(*_VARIABLES), ExitStack() as restore:
        for logger in map(
            logging.getLogger, ("lightning", "lightning.pytorch", "lightning.fabric")
        ):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        restore.callback(setattr, rank_zero_only, "rank", rank_zero_only.rank)  # type: ignore[attr-defined]
        # With this set, each Trainer would reseed the host's global generators.
        os.environ.pop("PL_GLOBAL_SEED", None)
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", message=".*LeafSpec.*")
        yield


@contextmanager
def restored_variables(*names: str) -> Iterator[None]:
    """Undo whatever the block does to these environment variables."""
    before = {name: os.environ[name] for name in names if name in os.environ}
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def signal_exits(trainer: Trainer) -> Iterator[None]:
    """Let Ctrl-C raise `KeyboardInterrupt` and SIGTERM exit with 143, which Lightning hides."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
        if trainer.received_sigterm:
            raise SIGTERMException
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        raise
    finally:
        # After a Ctrl-C during setup, Lightning leaves SIGINT ignored.
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)


def local_environment() -> ClusterEnvironment:
    """Return the cluster environment of a process that works alone, or starts the others."""
    environment = LightningEnvironment()
    # As it is imported, Lightning takes SLURM_PROCID for the rank, and only rank 0 writes logs.
    environment.set_global_rank(0)
    return environment


def slurm_environment(accelerator: Any, devices: Any, num_nodes: int) -> ClusterEnvironment | None:
    """Return SLURM's environment if its tasks are the processes that were asked for.

    Any other SLURM job gets the local environment. Outside SLURM, None lets Lightning choose.
    """
    in_job = any(name.startswith("SLURM_") for name in os.environ)
    if not in_job or TorchElasticEnvironment.detect():
        return None
    local = local_environment()
    per_node = Trainer(
        accelerator=accelerator, devices=devices, plugins=[local], barebones=True
    ).num_devices
    one_task_each = 1 < per_node * num_nodes == int(os.environ.get("SLURM_NTASKS", 0))
    needs_node_rank = num_nodes > 1 and "NODE_RANK" not in os.environ
    if not (SLURMEnvironment.detect() and (one_task_each or needs_node_rank)):
        return local
    try:
        # A requeue would save in the middle of a step, from which no stage resumes exactly.
        slurm = SLURMEnvironment(auto_requeue=False)
        slurm.validate_settings(per_node, num_nodes)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"SLURM's tasks do not fit the --trainer flags: {error}") from error
    return slurm
