"""Work that the earlier releases left unfinished is resumed."""

import shutil
from pathlib import Path

import optuna
import pytest
import torch

from hgru_gym.runs import Run
from lightning_modules.cli import main
from lightning_modules.tuning.storage import local_url

STORED = Path(__file__).parents[1] / "stored"
QUIET = ["--quiet", "--accelerator=cpu"]


@pytest.mark.parametrize(("version", "stage"), [(1, "models/hgru4rec"), (2, "agents/agent")])
def test_a_stored_checkpoint_is_resumed(version, stage, tmp_path):
    path = shutil.copytree(STORED / f"format_{version}_unfinished", tmp_path / "run")
    (checkpoint,) = path.glob("checkpoints/*.ckpt")
    before = torch.load(checkpoint)["stage"]["progress"][0]
    assert main(["run", str(path), f"--config={path}/config.json", f"--out={path}", *QUIET]) == 0
    history = Run(path).metadata(stage)["history"]
    assert history[: len(before)] == before and len(history) > len(before)
    new_log = path / "logs" / stage.split("/")[1] / "version_1" / "metrics.csv"
    assert len(new_log.read_text().splitlines()[1:]) == len(history) - len(before)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("target", ["model", "agent"])
def test_a_stored_search_is_resumed(version, target, tmp_path):
    def trials():
        return optuna.load_study(study_name=target, storage=local_url(out)).trials

    out = shutil.copytree(STORED / f"format_{version}_search", tmp_path / "search")
    run, before = STORED / f"format_{version}_unfinished", trials()
    flags = [f"--config={run}/config.json", f"--out={out}", f"--target={target}", "--trials=3"]
    assert main(["tune", str(run), *flags, *QUIET]) == 0
    *kept, new = trials()
    assert kept == before and new.value and new.params not in [trial.params for trial in before]
    assert len(list(out.glob("runs/*/run.json"))) == 2
