"""The library is a guest in its host program: it survives the host's state, and restores it."""

import logging
import os
import random
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import tomllib
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from lightning import Callback
from lightning.pytorch.utilities import rank_zero_only
from packaging.requirements import Requirement

import hgru_gym
from hgru_gym._support import devices
from hgru_gym._support.graphs import graphed
from hgru_gym.data.settings import DataSettings
from lightning_modules.cli import main
from lightning_modules.modules.model import HGRU4RECModule
from lightning_modules.tuning import tune
from tests.support import BOOST, QUIET, TINY, tiny_log

ROOT = Path(__file__).parents[1]


def run_python(program, *arguments, **variables):
    """Run `program` in a new interpreter, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_of_a_server_can_use_torch():
    program = """
        import os, signal, torch
        from hgru_gym import Recommender

        torch.set_num_threads(2)
        torch.ones(1 << 20).exp().sum()
        if not os.fork():
            signal.alarm(10)
            torch.ones(1 << 20).exp().sum()
            os._exit(0)
        print(os.wait()[1], torch.get_num_threads())
    """
    assert run_python(program).split() == ["0", "2"]


def test_full_precision_suspends_autocast_in_the_calling_thread_only():
    @devices.full_precision()
    def product():
        return (torch.ones(2, 2) @ torch.ones(2, 2)).dtype

    def under_autocast(enabled):
        with torch.autocast("cpu", enabled=enabled):
            return product(), torch.is_autocast_enabled("cpu")

    choices = [True, False] * 50
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(under_autocast, choices)) == [(torch.float32, on) for on in choices]


def host_state():
    loggers = ("", "lightning", "lightning.pytorch", "lightning.fabric", "optuna")
    return {
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "levels": [logging.getLogger(name).level for name in loggers],
        "filters": list(warnings.filters),
        "rank": rank_zero_only.rank,
        "variables": dict(os.environ),
        "dtype": torch.get_default_dtype(),
        "modes": (torch.is_autocast_enabled("cpu"), torch.is_grad_enabled()),
        "threads": torch.get_num_threads(),
        "random": (torch.get_rng_state().tolist(), random.getstate()),
    }


@pytest.fixture
def odd_host(monkeypatch, caplog):
    """A host program whose every setting differs from what training needs."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric", "optuna"):
        caplog.set_level(logging.INFO, name)
    monkeypatch.setattr(rank_zero_only, "rank", 3)
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    torch.set_default_dtype(torch.float64)
    with torch.autocast("cpu"), torch.no_grad():
        yield
    torch.set_default_dtype(torch.float32)


def train(out):
    settings = {name: getattr(BOOST, name) for name in ("data", "model", "agent")}
    return hgru_gym.train(tiny_log(), out, **settings, accelerator="cpu", quiet=True)


def test_train_gives_the_same_run_in_any_host_and_restores_it(boost_run, odd_host, tmp_path):
    before = host_state()
    run = train(tmp_path)
    assert host_state() == before
    assert run.read_json("results.json") == boost_run.read_json("results.json")


@pytest.mark.parametrize("job", ["update", "tune", "fit", "evaluate"])
def test_the_other_jobs_work_in_any_host_and_restore_it(boost_run, odd_host, tmp_path, job):
    run, out = shutil.copytree(boost_run.path, tmp_path / "run"), tmp_path / "out"
    fit = ["--model=HGRU4RECModule", "--model.name=a", "--model.settings.epochs=1"]
    before = host_state()
    if job == "update":
        updated = hgru_gym.Run(run).update(out=out, accelerator="cpu", quiet=True)
        assert updated.load_model("hgru4rec", "cpu").network.output_bias.dtype == torch.float32
    elif job == "tune":
        assert tune(run, out, replace(BOOST, data=DataSettings()), trials=1, fitter=QUIET).trials
    else:
        assert main([job, *fit, f"--data.run={run}"] if job == "fit" else [job, str(run)]) == 0
    assert host_state() == before


def test_stages_that_overlap_in_two_threads_restore_the_host(tiny_run):
    class Waiting(Callback):
        def __init__(self):
            self.started, self.may_end = threading.Event(), threading.Event()

        def on_train_start(self, *_):
            self.started.set()
            assert self.may_end.wait(60)

    before, fits = host_state(), []
    with ThreadPoolExecutor(2) as pool:
        for waiting in (Waiting(), Waiting()):
            module = HGRU4RECModule(str(tiny_run.path), replace(TINY.model, epochs=1), store=False)
            fits.append((waiting, pool.submit(QUIET.fit, module, callbacks=[waiting])))
            assert waiting.started.wait(60)
        for waiting, fit in fits:
            waiting.may_end.set()
            fit.result()
    assert host_state() == before


@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_train_start"])
def test_ctrl_c_at_any_point_leaves_the_hosts_handler(tmp_path, monkeypatch, request, hook):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    earlier = signal.signal(signal.SIGINT, interrupt)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    monkeypatch.setattr(HGRU4RECModule, hook, interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path)
    assert signal.getsignal(signal.SIGINT) is interrupt


def test_mps_is_refused_for_its_lack_of_float64(tiny_run, tmp_path, capsys):
    fit = ["fit", "--model=HGRU4RECModule", f"--data.run={tiny_run.path}", "--model.store=false"]
    for arguments in (
        ["run", "--out", str(tmp_path), "--accelerator=mps"],
        [*fit, "--trainer.accelerator=mps"],
    ):
        assert main(arguments) == 1
        assert "float64" in capsys.readouterr().err
    with pytest.raises(hgru_gym.InputError, match="float64"):
        hgru_gym.Recommender.load(tiny_run.path, "mps")


@pytest.mark.parametrize(
    ("version", "registers"),
    [("2.9.1", True), ("2.13.0", True), ("2.14.0a0+git1", False), ("2.14.0", False)],
)
def test_a_graph_registers_its_generator_only_before_torch_2_14(monkeypatch, version, registers):
    graph = Mock()
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "Stream", Mock())
    graphed(print, torch.Generator(), enabled=True)
    assert graph.register_generator_state.called == registers


def test_the_declared_bounds_leave_out_versions_that_are_known_to_fail():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], *project["optional-dependencies"]["tune"]]
    declared = {one.name: one for one in map(Requirement, lines)}
    assert "2.1.1" not in declared["numpy"].specifier  # promotes types differently in new threads
    assert "2.0.44" not in declared["sqlalchemy"].specifier  # does not escape a database's path
    assert "timezone" in declared["polars"].extras  # Windows has no time zone database


def test_only_the_command_itself_sets_how_threads_wait(monkeypatch):
    program = """
        import contextlib, os, sys
        from lightning_modules.cli import main

        for argv in (["--help"], None):
            with contextlib.suppress(SystemExit), contextlib.redirect_stdout(sys.stderr):
                main(argv)
            print(os.environ.get("OMP_WAIT_POLICY"), "torch" in sys.modules)
    """
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    assert run_python(program).splitlines() == ["None False", "PASSIVE False"]
    assert run_python(program, OMP_WAIT_POLICY="ACTIVE").splitlines() == ["ACTIVE False"] * 2
