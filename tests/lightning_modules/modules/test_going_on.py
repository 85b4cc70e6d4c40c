"""The final model warm-starts from the first, and trains while the agent does."""

import shutil
import threading
from dataclasses import replace

import pytest
import torch

from hgru_gym._support.devices import using_threads
from hgru_gym.errors import InputError
from hgru_gym.models import hgru4rec_training as training
from hgru_gym.runs import Run
from lightning_modules.modules.agent import DDPGModule
from lightning_modules.modules.model import HGRU4RECModule
from lightning_modules.pipeline import Stages, run_pipeline
from lightning_modules.tracking import Tracker
from tests.support import BOOST, QUIET, TINY, tiny_log

BRIEF = replace(BOOST, agent=replace(BOOST.agent, epochs=2, steps=1024))


def test_the_final_model_goes_on_for_half_the_epochs_unless_told_to_start_again(
    boost_run, tmp_path
):
    again = replace(BOOST, model=replace(BOOST.model, warm_start=False))
    copy = Run(shutil.copytree(boost_run.path, tmp_path / "copy"))
    Stages(copy, again, QUIET, Tracker()).final_model("environment", "cold", again.model)
    first = copy.metadata("models/environment")
    warm, cold = (copy.metadata(f"models/{name}")["history"] for name in ("hgru4rec", "cold"))
    assert (first["best_epoch"], len(warm), len(cold)) == (3, 2, 3)
    assert warm[0]["train/loss"] < cold[1]["train/loss"]


def test_a_model_that_is_judged_on_valid_cannot_go_on_from_one_that_learnt_it(tiny_run):
    with pytest.raises(InputError, match="trained on `valid` too"):
        QUIET.fit(HGRU4RECModule(str(tiny_run.path), TINY.model, store=False, start="hgru4rec"))


def test_adagrads_sums_from_part_of_a_pass_are_near_those_of_a_whole_one(tiny_run, monkeypatch):
    log, sessions = tiny_run.log.learnt("train")
    network = tiny_run.load_model("environment", "cpu").network.requires_grad_()
    found = []
    for share in (1, 0.4):
        scheme, optimizer = (
            training.LaneTraining(network, log, sessions, 0, 0, 1),
            network.make_optimizer(),
        )
        monkeypatch.setattr(training, "_WARM_START_STEPS", int(share * scheme.steps))
        scheme.start(False, None)
        scheme.prepare_warm_start(
            optimizer, log.n_items - 1, sessions, 2, lambda step, s=scheme: s.backward(0, step)
        )
        items, *layers = (optimizer.state[weight]["sum"] for weight in network.parameters())
        assert items[-1].max() < 1e-9  # a new item
        found.append(torch.cat([items[:-1].sum(1), torch.stack([x.sum() for x in layers])]))
    assert (found[1] / found[0]).log2().abs().mean() < 0.5


@pytest.fixture
def two_threads():
    with using_threads(2):
        yield


def test_ctrl_c_stops_both_stages_and_they_go_on_to_the_same_results(
    two_threads, tmp_path, monkeypatch
):
    whole = run_pipeline(tiny_log(), tmp_path / "whole", BRIEF, fitter=QUIET)
    step, reached, threads = (
        HGRU4RECModule.training_step,
        threading.Event(),
        threading.active_count(),
    )

    def wait_in_the_second_epoch(module, *arguments):
        if module.split == "train" and module.current_epoch == 1:
            reached.set()
            assert module.trainer.callbacks[0].cancelled.wait(60)
        step(module, *arguments)

    def interrupt(*_):
        assert reached.wait(60)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(HGRU4RECModule, "training_step", wait_in_the_second_epoch)
        patch.setattr(DDPGModule, "training_step", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_pipeline(tiny_log(), tmp_path / "broken", BRIEF, fitter=QUIET)
    assert (threading.active_count(), torch.get_num_threads()) == (threads, 2)
    assert [file.stem for file in tmp_path.glob("broken/checkpoints/*")] == ["models-hgru4rec"]
    assert run_pipeline(tiny_log(), tmp_path / "broken", BRIEF, fitter=QUIET) == whole


@pytest.mark.parametrize("hook", ["on_fit_start", "save_to_run"])
def test_an_error_in_the_stage_beside_ends_the_run(two_threads, tmp_path, monkeypatch, hook):
    original = getattr(HGRU4RECModule, hook)

    def failing(module):
        if threading.current_thread() is not threading.main_thread():
            raise OSError("The disk is full")
        original(module)

    monkeypatch.setattr(HGRU4RECModule, hook, failing)
    with pytest.raises(OSError, match="disk is full"):
        run_pipeline(tiny_log(), tmp_path, BRIEF, fitter=QUIET)
    assert not (tmp_path / "results.json").exists()
