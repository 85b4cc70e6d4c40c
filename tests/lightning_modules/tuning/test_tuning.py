import json
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest
import yaml
from optuna.distributions import CategoricalDistribution
from optuna.trial import TrialState

from hgru_gym.data.demo import demo_log
from hgru_gym.errors import InputError
from hgru_gym.runs import Run
from lightning_modules.cli import main
from lightning_modules.modules.metrics import CHOICE_METRIC
from lightning_modules.presets import PRESETS
from lightning_modules.tuning import ranges as tuning_ranges
from lightning_modules.tuning import tune
from lightning_modules.tuning.ranges import enqueue_base, ranges_of, suggest
from lightning_modules.tuning.storage import local_url
from tests.support import BOOST, QUIET, TINY, write_tiny_inputs

QUICK = replace(TINY, agent=replace(TINY.agent, epochs=2, steps=2400, updates=4, critic_warmup=4))
# The real command, which stops for good at the end of its first trial's first epoch.
STALLING_WORKER = """
import sys, time, optuna
from lightning_modules.cli import main
optuna.Trial.should_prune = lambda trial: (print(trial.number, flush=True), time.sleep(300))
main(sys.argv[1:])
"""


def trials_in(folder, name="model"):
    return optuna.load_study(study_name=name, storage=local_url(folder)).trials


def tune_model(run, out, settings=QUICK, **options):
    return tune(run.path, out, settings, fixed=["hidden_size"], fitter=QUIET, **options)


def test_two_workers_share_a_study_and_a_killed_one_loses_only_its_trial(tmp_path):
    out, inputs = tmp_path / "tuning", write_tiny_inputs(tmp_path, QUICK)
    arguments = ["tune", *inputs, "--out", str(out), "--target", "agent", "--trials", "999"]
    options = {
        "stdout": subprocess.PIPE,
        "text": True,
        "env": {**os.environ, "OMP_NUM_THREADS": "1"},
    }
    with (
        subprocess.Popen([sys.executable, "-c", STALLING_WORKER, *arguments], **options) as doomed,
        subprocess.Popen(
            [sys.executable, "-m", "lightning_modules.cli", *arguments],
            **options,
        ) as survivor,
    ):
        try:
            lost = int(doomed.stdout.readline())
            doomed.kill()
            doomed.wait()
            at_the_kill, deadline = trials_in(out, "agent"), time.monotonic() + 120
            while len(trials_in(out, "agent")) < len(at_the_kill) + 2:
                assert survivor.poll() is None and time.monotonic() < deadline
                time.sleep(0.3)
        finally:
            doomed.kill()
            survivor.kill()

    # Both are dead now. Their trials still look alive, and must not hold up the count.
    before = trials_in(out, "agent")
    finished = [trial for trial in before if trial.state.is_finished()]
    assert finished and before[lost].state == TrialState.RUNNING
    assert main([*arguments, "--trials", str(len(finished) + 1)]) == 0
    with closing(sqlite3.connect(out / "optuna.db")) as database, database:
        database.execute("UPDATE trial_heartbeats SET heartbeat = '2000-01-01 00:00:00'")
    assert main([*arguments, "--trials", "1"]) == 0

    after = trials_in(out, "agent")
    assert len(after) == len(before) + 1 and after[-1].state != TrialState.FAIL
    assert after[lost].state == TrialState.FAIL
    assert [after[trial.number] for trial in finished] == finished
    assert all(trial.state != TrialState.FAIL for trial in finished)
    drawn = [json.dumps(trial.params) for trial in after if trial.params]
    assert len(set(drawn)) == len(drawn)
    assert len(list(out.glob("runs/*/logs/environment/*"))) == 1

    best = max((one for one in after if one.state == TrialState.COMPLETE), key=lambda t: t.value)
    config = ["--config", str(out / "best-agent.json")]
    assert main(["run", inputs[0], *config, "--out", str(tmp_path / "run"), *inputs[3:]]) == 0
    metadata = Run(tmp_path / "run").metadata("agents/agent")
    assert best.params.items() <= metadata["settings"].items()
    assert max(row[CHOICE_METRIC] for row in metadata["history"]) == pytest.approx(best.value, 0.02)


def test_the_first_trial_is_the_base_and_other_logs_and_settings_are_refused(tiny_run, tmp_path):
    out = tmp_path / "100% {of} trials?"
    result = tune_model(tiny_run, out, trials=1)
    history = tiny_run.metadata("models/environment")["history"]
    assert result.best.value == pytest.approx(max(row[CHOICE_METRIC] for row in history))
    base = replace(QUICK, data=QUICK.data.resolved())
    assert json.loads(result.config.read_text()) == json.loads(json.dumps(asdict(base)))
    assert not list(out.glob("runs/*/models"))

    with pytest.raises(InputError, match=r"model\.epochs=3, not 2.*--study"):
        tune_model(tiny_run, out, replace(QUICK, model=replace(QUICK.model, epochs=2)))
    with pytest.raises(InputError, match=r"has ranges\."):
        tune(tiny_run.path, out, QUICK, ranges="thesis", fitter=QUIET)
    with pytest.raises(InputError, match="another log"):
        tune(demo_log(users=50, items=120, topics=6, seed=2), out, QUICK, fitter=QUIET)
    with pytest.raises(InputError, match="holds other files"):
        tune_model(tiny_run, tiny_run.path)
    assert len(trials_in(out)) == 1


def test_the_base_is_tried_again_after_its_trial_failed():
    space = ranges_of("default", "model", PRESETS["memory"])
    base = PRESETS["memory"].model
    study, drawn = optuna.create_study(), []
    for ending in ({"state": TrialState.FAIL}, {"values": 1}, {"values": 1}):
        enqueue_base(study, space, base)
        trial = study.ask()
        drawn.append(replace(base, **suggest(trial, space, trial.number)))
        study.tell(trial, **ending)
    assert drawn[0] == drawn[1] == base != drawn[2]


def test_the_model_of_a_run_folder_is_reused(tiny_run, tmp_path):
    tune(tiny_run.path, tmp_path, QUICK, target="agent", trials=1, fitter=QUIET)
    (run,) = (Run(file.parent) for file in tmp_path.glob("runs/*/run.json"))
    assert run.digest("models/environment") == tiny_run.digest("models/environment")
    assert not (run.path / "logs").exists() and not run.names("agents")


@pytest.mark.parametrize(("other_rate", "diverges"), [(1e38, True), (0.0, False)])
def test_a_bad_trial_ends_early_and_the_study_goes_on(
    tiny_run, tmp_path, monkeypatch, other_rate, diverges
):
    good_rates = [0.08] if diverges else [0.08, 0.07, 0.09, 0.1]
    rates = [*good_rates, other_rate, 0.06]
    space = {"learning_rate": CategoricalDistribution(rates)}
    monkeypatch.setitem(tuning_ranges.RANGES["default"], "model", space)

    def enqueue_rates(study, *_):
        for rate in rates:
            study.enqueue_trial({"learning_rate": rate})

    monkeypatch.setattr(f"{tune.__module__}.enqueue_base", enqueue_rates)
    result = tune(tiny_run.path, tmp_path, QUICK, trials=len(good_rates) + 2, fitter=QUIET)
    bad, _ = trials_in(tmp_path)[-2:]
    assert bad.state == TrialState.PRUNED and bad.params["learning_rate"] == other_rate
    assert bad.user_attrs.get("diverged", False) == diverges
    assert len(bad.intermediate_values) < QUICK.model.epochs
    assert result.trials == len(good_rates) + 2 and result.best.number != bad.number


@pytest.mark.parametrize("target", ["model", "agent"])
@pytest.mark.parametrize("name", ["default", "thesis"])
@pytest.mark.filterwarnings("ignore:BruteForceSampler is experimental")
def test_two_workers_draw_distinct_valid_settings(name, target):
    settings, storage = PRESETS["thesis-gate"], optuna.storages.InMemoryStorage()
    space, base = ranges_of(name, target, settings), getattr(settings, target)
    shared = {"storage": storage, "study_name": "shared", "load_if_exists": True}
    workers = [optuna.create_study(**shared) for _ in "ab"]
    drawn = set()
    for _ in range(12):
        trials = [worker.ask() for worker in workers]
        drawn |= {replace(base, **suggest(trial, space, trial.number)) for trial in trials}
        for worker, trial in zip(workers, trials, strict=True):
            worker.tell(trial, sum(trial.params.values()))
    assert len(drawn) == 24


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--trials", "0"], "at least 1"),
        (["--fixed", "rate"], "learning_rate"),
        (["--study", "a/b"], "names a file"),
        (["--storage", "ann:hunter2@database"], "not a database URL"),
        (["--storage", "nosuchdialect://ann:hunter2@/trials"], "not a database URL"),
        (["--storage", "sqlite://"], "names no file"),
        (["--storage", "sqlite:///{folder}/missing/trials.db?password=hunter2"], "storage failed"),
    ],
)
@pytest.mark.filterwarnings("ignore:Query string argument")
def test_bad_input_gets_one_line_without_the_password(tiny_run, tmp_path, capsys, flags, message):
    flags = [flag.format(folder=tmp_path) for flag in flags]
    assert main(["tune", str(tiny_run.path), "--out", str(tmp_path), *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and "hunter2" not in line
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.glob("*.*"))


def test_a_missing_extra_gets_one_line(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert main(["tune", "--out", str(tmp_path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "hgru-gym[tune]" in line


def test_the_agents_search_and_the_sweep_hold_only_settings_that_act():
    def searched(preset, **changes):
        settings = replace(PRESETS[preset], agent=replace(PRESETS[preset].agent, **changes))
        return set(ranges_of("default", "agent", settings))

    both = {"batch_size", "action_penalty"}
    plain = both | {"actor_rate", "critic_rate", "noise", "reward_scale"}
    assert searched("boost") == searched("memory", group=8) == both | {"group_rate", "group_noise"}
    assert searched("boost", group=1) == searched("memory") == plain
    assert searched("thesis-noise") == plain | {"gamma", "tau"}
    sweep = yaml.safe_load((Path(__file__).parents[3] / "experiments" / "sweep.yaml").read_text())
    assert {key.removeprefix("model.settings.") for key in sweep["parameters"]} == searched("boost")


def test_a_search_with_groups_starts_from_the_base_settings(boost_run, tmp_path):
    settings = replace(BOOST, agent=replace(BOOST.agent, epochs=2, steps=1024))
    tune(boost_run.path, tmp_path, settings, target="agent", trials=2, fitter=QUIET)
    first, second = trials_in(tmp_path, "agent")
    assert first.params["group_rate"] == BOOST.agent.group_rate != second.params["group_rate"]
    assert first.value != second.value


@pytest.mark.parametrize(
    ("flags", "ranges"),
    [
        ([], "default"),
        (["--preset", "memory"], "default"),
        (["--preset", "thesis-gate"], "thesis"),
        (["--preset", "thesis-gate", "--ranges", "default"], "default"),
    ],
)
def test_the_ranges_follow_the_preset(flags, ranges, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        "lightning_modules.tuning.tune",
        lambda *_, ranges, **__: SimpleNamespace(describe=lambda: ranges),
    )
    assert main(["tune", "--out", str(tmp_path), *flags]) == 0
    assert capsys.readouterr().out.split() == [ranges]
