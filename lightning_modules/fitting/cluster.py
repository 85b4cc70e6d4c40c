"""Keeping Lightning from acting on its own under a job scheduler."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Trainer
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.utilities.exceptions import SIGTERMException

from hgru_gym.errors import InputError

# Under SLURM, Lightning loads any `hpc_ckpt_*.ckpt` in its root folder, whatever stage or job left
# it. Logs and checkpoints have folders of their own, so the root is one that can hold nothing.
NO_ROOT = os.devnull


def own_environment() -> ClusterEnvironment:
    """For a process that is the first of its job, or starts the others itself."""
    environment = LightningEnvironment()
    # As it is imported, Lightning takes SLURM_PROCID for the rank, and only rank 0 writes logs.
    environment.set_global_rank(0)
    return environment


def slurm_environment(accelerator: Any, devices: Any, num_nodes: int) -> ClusterEnvironment | None:
    """Within a SLURM job: SLURM's if its tasks are the processes that were asked for."""
    if (
        not any(name.startswith("SLURM_") for name in os.environ)
        or TorchElasticEnvironment.detect()
    ):
        return None
    own = own_environment()
    asked = Trainer(accelerator=accelerator, devices=devices, plugins=[own], barebones=True)
    one_task_each = 1 < asked.num_devices * num_nodes == int(os.environ.get("SLURM_NTASKS", 0))
    needs_node_rank = num_nodes > 1 and "NODE_RANK" not in os.environ
    if not (SLURMEnvironment.detect() and (one_task_each or needs_node_rank)):
        return own
    try:
        # A requeue would save in the middle of a step, from which no stage resumes exactly.
        slurm = SLURMEnvironment(auto_requeue=False)
        slurm.validate_settings(asked.num_devices, num_nodes)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"SLURM's tasks do not fit the --trainer flags: {error}") from error
    return slurm


@contextmanager
def honest_exits(trainer: Trainer) -> Iterator[None]:
    """Lightning turns SIGTERM into an exit that means success, and Ctrl-C into a plain exit."""
    try:
        yield
        if trainer.received_sigterm:
            raise SIGTERMException
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
