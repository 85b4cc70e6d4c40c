import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hgru_gym.agents.settings import AgentSettings
from hgru_gym.envs.settings import simulator_settings
from hgru_gym.runs import Run
from lightning_modules.modules.model import HGRU4RECModule
from tests.backbones import TRANSFORMER
from tests.support import BOOST, QUIET, TINY

ROOT = Path(__file__).parents[3]
# Lightning starts the second process by running this script again. Both then fit every case, as
# starting them takes longer than the fits do.
SCRIPT = """
import gc, json, sys, torch
from lightning_modules.cli import main
from lightning_modules.modules.base import StageModule

gc.freeze()
store = StageModule.on_train_end

def store_and_dump(self):
    store(self)
    torch.save((self.state_dict(), self.history), f"{self.name}-{self.global_rank}.pt")

StageModule.on_train_end = store_and_dump
for arguments in json.load(open("commands.json")):
    assert main(arguments) == 0
"""
SIMULATED = AgentSettings(
    simulator_settings("residual", impatience=0.5),
    group=4,
    gamma=0.9,
    epochs=2,
    steps=200,
    rows=50,
    updates=1,
)
# Each case's run, module and settings.
CASES = {
    "lanes": ("tiny", "HGRU4RECModule", replace(TINY.model, lanes=8)),
    "pieces": ("tiny", "HGRU4RECModule", TRANSFORMER),
    "warm": ("tiny", "HGRU4RECModule", replace(TINY.model, lanes=8, epochs=1)),
    "ddpg": ("tiny", "DDPGModule", replace(TINY.agent, rows=200, steps=6000, batch_size=64)),
    "groups": ("boost", "DDPGModule", replace(BOOST.agent, rows=128, steps=3840, batch_size=64)),
    "simulated": ("tiny", "DDPGModule", SIMULATED),
}


@pytest.fixture(scope="module")
def folder(tiny_run, boost_run, tmp_path_factory):
    """The runs in which two processes have fitted every case, and what each ended with."""
    folder, commands = tmp_path_factory.mktemp("ddp"), []
    shutil.copytree(tiny_run.path, folder / "tiny")
    shutil.copytree(boost_run.path, folder / "boost")
    QUIET.fit(HGRU4RECModule(str(folder / "tiny"), TRANSFORMER, name="alone"))
    for name, (run, module, settings) in CASES.items():
        flags = {
            "model": module,
            "model.name": name,
            "model.settings": json.dumps(asdict(settings)),
            "data.run": folder / run,
            "trainer.accelerator": "cpu",
            "trainer.devices": 2,
            "trainer.strategy": "ddp",
            **({"model.start": "environment"} if name == "warm" else {}),
        }
        commands.append(["fit", *(f"--{key}={value}" for key, value in flags.items())])
    (folder / "commands.json").write_text(json.dumps(commands))
    (folder / "train.py").write_text(SCRIPT)
    variables = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    subprocess.run(
        [sys.executable, "train.py"],
        cwd=folder,
        env=os.environ | variables,
        check=True,
        timeout=300,
    )
    return folder


def shared_history(folder, case):
    """The history, once both ranks are seen to end with the same weights."""
    (first, history), (second, _) = (torch.load(folder / f"{case}-{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    return history


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("lanes", "models/environment"),
        ("pieces", "models/alone"),
        ("ddpg", "agents/agent"),
        ("groups", "agents/agent"),
    ],
)
def test_two_processes_end_with_the_same_weights_and_one_processs_accuracy(folder, case, name):
    run, history = Run(folder / CASES[case][0]), shared_history(folder, case)
    alone = run.metadata(name)["history"][-1]
    assert history[-1]["valid/targets"] == alone["valid/targets"]
    assert history[-1].get("env_steps") == alone.get("env_steps")
    assert history[-1]["valid/mrr@20"] == pytest.approx(alone["valid/mrr@20"], abs=0.04)
    assert history[-1]["valid/mrr@20"] > history[0]["valid/mrr@20"]
    assert run.has(f"{name.split('/')[0]}/{case}")


def test_two_processes_train_against_a_user_in_step(folder):
    history = shared_history(folder, "simulated")
    assert history[-1]["env_steps"] == 400 and history[-1]["valid/reward"] > 0


def test_two_processes_go_on_from_a_stored_model_in_step(folder, tiny_run):
    (row,) = shared_history(folder, "warm")
    assert row["train/loss"] < tiny_run.metadata("models/environment")["history"][1]["train/loss"]


def test_ranks_exchange_their_states_as_cpu_tensors(tiny_run, monkeypatch):
    class OnGpu:
        def to(self, device, **_):
            return torch.ones(1, device=device)

    module, sent = HGRU4RECModule(str(tiny_run.path), TINY.model), []
    strategy = SimpleNamespace(root_device=torch.device("cuda"))
    module._trainer = SimpleNamespace(world_size=2, strategy=strategy)
    monkeypatch.setattr(module, "rank_state", lambda: {"buffer": {"rows": OnGpu()}})
    monkeypatch.setattr(torch.distributed, "all_gather_object", lambda _, own: sent.append(own))
    module.on_save_checkpoint({})
    assert sent == [{"buffer": {"rows": torch.ones(1)}, "device": "cuda"}]
