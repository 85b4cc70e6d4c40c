"""What a checkpoint holds besides weights, and when it may be resumed."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device

from hgru_gym.errors import require
from hgru_gym.runs import Run
from hgru_gym.runs.settings import require_same
from lightning_modules.stages.judging import JudgedModule


class ResumableModule(JudgedModule):
    run: Run
    seed: int
    split: str
    settings: Any
    rank_state: Callable[[], dict[str, Any]]  # what this rank alone needs to resume exactly
    restored: Sequence[dict[str, Any]] = ()  # every rank's, from a checkpoint

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Unpickled, a CUDA tensor would land on its sender's GPU, from every process.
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
        saved, log = checkpoint["stage"], self.run.manifest["log"]
        require(saved["log"] == log, "The checkpoint was made for another log: use its own run.")
        # The number of epochs may change, and format 1 held `cuda_graphs` for a model too.
        settings = {**saved["settings"], "epochs": self.settings.epochs}
        stored = {key: settings.pop(key, None) for key in ("seed", "sessions", "cuda_graphs")}
        require_same(
            {**stored, "settings": settings},
            {"seed": self.seed, "sessions": self.split, "settings": self.settings},
            "The checkpoint was made with other settings. It",
            "pass the config.yaml that was saved with it as --config",
        )
        self.history, self.best_score, self.best_epoch = saved["progress"]
        self.restored = saved["ranks"]

    def restored_rank_state(self) -> dict[str, Any] | None:
        if not self.restored:
            return None
        made_on = (len(self.restored), self.restored[0]["device"])
        require(
            made_on == (self.trainer.world_size, self.device.type),
            f"The checkpoint of {self.name} holds the random state of {made_on[0]} {made_on[1]} "
            "device(s): resume on the same, or delete it to train this stage from its start.",
        )
        return self.restored[self.global_rank]
