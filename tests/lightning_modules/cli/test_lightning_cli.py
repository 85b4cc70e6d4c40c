import json
import os
import signal
from dataclasses import asdict

import fsspec
import pytest
import yaml
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_only

from hgru_gym import InputError
from hgru_gym._support.files import INVENTORY
from hgru_gym.runs import Run
from hgru_gym.runs.prepared import Prepared
from lightning_modules.cli import main
from lightning_modules.cli.parsing import with_upgraded_configs
from lightning_modules.isolation import slurm_environment
from lightning_modules.modules.model import HGRU4RECModule
from tests.support import QUIET, TINY, write_tiny_inputs

MODEL = ["--model=HGRU4RECModule", f"--model.settings={json.dumps(asdict(TINY.model))}"]


@pytest.fixture
def hgru(run_copy, monkeypatch, tmp_path):
    """Runs a Lightning command on a copy of the run, from an empty folder."""
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(rank_zero_only, "rank", 0)
    shared = [f"--data.run={run_copy.path}", "--trainer.accelerator=cpu"]
    return lambda *words: main([*map(str, words), *shared])


@pytest.fixture
def sigterm_in_epoch_3(monkeypatch):
    unsent = [signal.SIGTERM]

    def send(module):
        if module.current_epoch == 2 and unsent:
            os.kill(os.getpid(), unsent.pop())

    monkeypatch.setattr(HGRU4RECModule, "on_train_epoch_start", send)


def is_the_tiny_model(run, name):
    return run.digest(f"models/{name}") == run.digest("models/environment")


def test_seed_everything_is_the_modules_seed(hgru, run_copy, capsys):
    assert hgru("fit", *MODEL, "--model.name=a", "--seed_everything=1") == 0
    assert hgru("fit", *MODEL, "--model.name=b", "--model.seed=1") == 0
    assert run_copy.digest("models/a") == run_copy.digest("models/b")
    assert not is_the_tiny_model(run_copy, "a")
    saved = run_copy.path / "logs/a/version_0/config.yaml"
    assert hgru("fit", "-c", saved, "--model.name=c", "--seed_everything=0") == 0
    assert is_the_tiny_model(run_copy, "c")
    assert hgru("fit", *MODEL, "--model.seed=2", "--seed_everything=1") == 1
    output = capsys.readouterr()
    assert "only one" in output.err
    assert "\r" not in output.out + output.err


def test_what_fit_adds_to_a_run_of_format_1_is_the_runs_own(hgru, run_copy):
    (run_copy.path / INVENTORY).unlink()
    assert hgru("fit", *MODEL, "--model.name=a") == 0
    assert main(["prepare", str(run_copy.path), "--out", str(run_copy.path), "--overwrite"]) == 0
    assert not (run_copy.path / "logs").exists()


def test_slurm_changes_nothing_for_one_process(hgru, run_copy, tmp_path):
    os.environ.update(SLURM_JOB_ID="7", SLURM_NTASKS="4", SLURM_PROCID="1")
    for root in (run_copy.path / "logs", tmp_path / "empty"):
        (root / "hpc_ckpt_1.ckpt").write_text("another stage's")
    for name, fit in [
        ("a", lambda: QUIET.fit(HGRU4RECModule(str(run_copy.path), TINY.model, name="a"))),
        ("b", lambda: hgru("fit", *MODEL, "--model.name=b")),
    ]:
        rank_zero_only.rank = 1  # as importing Lightning under SLURM_PROCID=1 leaves it
        fit()
        assert is_the_tiny_model(run_copy, name)
        assert (run_copy.path / f"logs/{name}/version_0/metrics.csv").exists()
    assert hgru("test", *MODEL) == 0


def test_slurm_leads_where_its_tasks_are_the_processes_asked_for(hgru):
    os.environ.update(SLURM_NTASKS="4", SLURM_NTASKS_PER_NODE="2", SLURM_NNODES="2")
    assert isinstance(slurm_environment("cpu", 2, 2), SLURMEnvironment)
    assert not isinstance(slurm_environment("cpu", 2, 1), SLURMEnvironment)
    with pytest.raises(InputError, match="devices=2"):
        slurm_environment("cpu", 3, 2)


def test_fit_ends_on_sigterm_with_the_way_to_go_on(hgru, run_copy, sigterm_in_epoch_3, capsys):
    fit = ["fit", *MODEL, "--model.name=a"]
    assert hgru(*fit, "--trainer.enable_progress_bar=false") == 143
    (line,) = capsys.readouterr().err.splitlines()
    assert "terminated" in line and not run_copy.has("models/a")
    assert hgru(*fit, *line.removesuffix(".").split()[-2:]) == 0
    assert is_the_tiny_model(run_copy, "a")


def test_a_run_ends_on_sigterm_and_goes_on(tiny_run, tmp_path, sigterm_in_epoch_3, capsys):
    before, inputs = signal.getsignal(signal.SIGTERM), write_tiny_inputs(tmp_path)
    arguments = ["run", *inputs, "--out", str(tmp_path / "run")]
    assert main(arguments) == 143
    assert capsys.readouterr().err == "hgru run: terminated. To resume, repeat the command.\n"
    assert main([word for word in arguments if word != "--quiet"]) == 0
    assert Run(tmp_path / "run").read_json("results.json") == tiny_run.read_json("results.json")
    assert signal.getsignal(signal.SIGTERM) == before
    progress = capsys.readouterr().err
    assert "\r" not in progress and "\nagent: 100% after" in progress


def test_sigterm_outside_training_gets_one_line_too(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Prepared, "of", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    assert main(["prepare", "--out", str(tmp_path)]) == 143
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_sigterm_is_no_success_from_python(run_copy, sigterm_in_epoch_3):
    with pytest.raises(SystemExit, match="143"):
        QUIET.fit(HGRU4RECModule(str(run_copy.path), TINY.model, name="a"))


@pytest.mark.parametrize("protocol", ["memory", "file"])
@pytest.mark.parametrize("flag", ["default_root_dir", "dirpath"])
def test_checkpoints_go_to_the_url_that_is_given(hgru, tmp_path, protocol, flag):
    url = f"{protocol}://{tmp_path}/remote"
    flags = [f"--trainer.default_root_dir={url}"]
    if flag == "dirpath":
        flags = ["--trainer.callbacks+=ModelCheckpoint", f"--trainer.callbacks.dirpath={url}"]
    assert hgru("fit", *MODEL, "--model.store=false", *flags) == 0
    (checkpoint,) = fsspec.filesystem(protocol).glob(f"{url}/**/*.ckpt")
    assert hgru("test", *MODEL, f"--ckpt_path={protocol}://{checkpoint}") == 0
    assert not list((tmp_path / "empty").iterdir())


@pytest.mark.parametrize(
    ("class_path", "settings"),
    [("model_module.HGRU4RECModule", TINY.model), ("agent_module.DDPGModule", TINY.agent)],
)
def test_a_config_of_format_1_works_with_its_checkpoint(
    hgru, run_copy, tmp_path, class_path, settings
):
    flags = [f"--model={class_path.split('.')[1]}", "--model.name=a"]
    assert hgru("fit", *flags, f"--model.settings={json.dumps(asdict(settings))}") == 0
    (checkpoint,) = run_copy.path.rglob("*.ckpt")
    config = yaml.safe_load((checkpoint.parents[1] / "config.yaml").read_text())
    config["model"]["class_path"] = f"lightning_modules.{class_path}"
    (tmp_path / "old.yaml").write_text(yaml.safe_dump({**config, "seed_everything": 5}))
    assert hgru("test", f"--config={tmp_path}/old.yaml", "--ckpt_path", checkpoint) == 0


def test_a_saved_config_finds_its_module_wherever_that_was(hgru, tmp_path):
    model = {"class_path": "lightning_modules.elsewhere.DDPGModule"}
    (tmp_path / "old.yaml").write_text(yaml.safe_dump({"model": model}))
    assert hgru("test", f"--config={tmp_path}/old.yaml") == 0


def test_only_a_runs_own_config_is_completed(run_copy):
    for name in ("config.json", "mine.json"):
        (run_copy.path / name).write_text('{"seed": 3}')
    mine = ["--config", str(run_copy.path / "mine.json")]
    assert with_upgraded_configs(mine) == mine
    _, text = with_upgraded_configs([f"--config={run_copy.path}/config.json"])
    assert json.loads(text)["seed"] == 3 and "epochs" in json.loads(text)["model"]
