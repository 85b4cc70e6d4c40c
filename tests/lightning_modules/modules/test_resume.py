import json
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from lightning import Callback

from hgru_gym.agents.settings import AgentSettings
from hgru_gym.envs.settings import simulator_settings
from lightning_modules.cli import main
from lightning_modules.modules.agent import DDPGModule
from lightning_modules.modules.model import HGRU4RECModule
from lightning_modules.presets import thesis_agent
from tests.backbones import TRANSFORMER
from tests.support import BOOST, QUIET, TINY, write_tiny_inputs

SIMULATED = AgentSettings(
    simulator_settings("residual", impatience=0.3),
    epochs=3,
    steps=300,
    rows=50,
    updates=2,
    gamma=0.9,
)
# Runs `hgru` once for each text and count, and kills it just before the nth write of a file whose
# name holds that text. Each run is forked from one process, which imports only the libraries.
KILLED_AT_WRITES = """
import gc, json, os, pathlib, signal, sys
import lightning, numba, torch._dynamo

gc.freeze()
replace = pathlib.Path.replace

def replace_or_die(self, target):
    global left
    left -= text in target.name
    if not left:
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(self, target)

for text, left in json.loads(sys.argv[1]).items():
    if not os.fork():
        from lightning_modules.cli import main

        pathlib.Path.replace = replace_or_die
        sys.exit(main(sys.argv[2:]))
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL, text
"""


class CtrlC(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.current_epoch == 2:
            raise KeyboardInterrupt


def test_a_run_killed_in_every_stage_ends_with_the_same_results(tiny_run, tmp_path):
    arguments = ["run", *write_tiny_inputs(tmp_path), "--out", str(tmp_path / "run")]
    writes = {
        "ids.json": 1,
        "environment.ckpt": 2,
        "hgru4rec.safetensors": 1,
        "agent.ckpt": 2,
        "hgru4rec+agent": 1,
    }
    script = [sys.executable, "-c", KILLED_AT_WRITES, json.dumps(writes)]
    subprocess.run([*script, *arguments], check=True)
    assert main(arguments) == 0
    run = tmp_path / "run"
    assert (run / "results.json").read_bytes() == (tiny_run.path / "results.json").read_bytes()
    assert not [*run.rglob("*.partial"), *run.rglob("*.ckpt")]


@pytest.mark.parametrize(
    ("module_class", "settings"),
    [
        (HGRU4RECModule, TINY.model),
        (HGRU4RECModule, TRANSFORMER),
        (DDPGModule, replace(thesis_agent("gate"), epochs=3, steps=600, rows=50, updates=3)),
        (DDPGModule, replace(thesis_agent("noise"), epochs=3, schedule="thesis", buffer_passes=2)),
        (DDPGModule, replace(BOOST.agent, epochs=3)),
        (
            DDPGModule,
            replace(BOOST.agent, epochs=21, steps=5376),
        ),  # stopped while only the constant learns
        (DDPGModule, replace(SIMULATED, group=4)),
        (DDPGModule, replace(SIMULATED, group=1, critic_warmup=2)),
    ],
)
def test_a_module_resumes_exactly_after_ctrl_c(run_copy, module_class, settings):
    whole, broken, resumed = (
        module_class(str(run_copy.path), settings, name=name) for name in "abb"
    )
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    QUIET.fit(whole)
    with pytest.raises(KeyboardInterrupt):
        QUIET.fit(broken, callbacks=[CtrlC()])
    assert signal.getsignal(signal.SIGINT) is not signal.SIG_IGN
    QUIET.fit(resumed)
    assert resumed.history == whole.history
    assert run_copy.digest(f"{whole.folder}/a") == run_copy.digest(f"{whole.folder}/b")


def test_a_model_resumes_exactly_from_the_optimiser_state_of_format_1(run_copy):
    settings = replace(TINY.model, learning_rate=0.08, layer_share=1.0)
    whole, broken, resumed = (
        HGRU4RECModule(str(run_copy.path), settings, name=name) for name in "abb"
    )
    QUIET.fit(whole)
    with pytest.raises(KeyboardInterrupt):
        QUIET.fit(broken, callbacks=[CtrlC()])
    (path,) = run_copy.path.rglob("*.ckpt")
    checkpoint = torch.load(path)
    (saved,) = checkpoint["optimizer_states"]
    saved["state"] = {key: {"squares": state["sum"]} for key, state in saved["state"].items()}
    rates = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay}
    saved["param_groups"] = [{**rates, "params": list(saved["state"])}]
    torch.save(checkpoint, path)
    QUIET.fit(resumed)
    assert resumed.history == whole.history
    assert run_copy.digest("models/a") == run_copy.digest("models/b")
