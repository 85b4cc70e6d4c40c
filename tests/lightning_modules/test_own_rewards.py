import shutil
import sys
from dataclasses import replace

import pytest

import hgru_gym
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.errors import InputError
from hgru_gym.runs import Run
from lightning_modules.cli import main
from lightning_modules.modules.agent import DDPGModule
from lightning_modules.modules.metrics import CHOICE_METRIC, REWARD_METRIC
from lightning_modules.tuning import tune
from tests.lightning_modules.test_update import new_log
from tests.support import BOOST, QUIET, write_tiny_inputs

SOURCE = "def popular(outcome):\n    return WORTH * (outcome.slate < 20).sum(1)\nWORTH = {}\n"


@pytest.fixture
def untrained(boost_run, tmp_path):
    """The run's models, with no agent."""
    run = Run(shutil.copytree(boost_run.path, tmp_path / "run"))
    for path in (run.file("agents/agent"), run.path / "config.json"):
        path.unlink()
    return run


def test_an_imported_reward_is_trained_for_reported_and_never_imported_again(
    untrained, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    command = ["run", *write_tiny_inputs(tmp_path, BOOST), "--out", "run"]
    command += ["--agent.env.reward", "shop.popular"]
    (tmp_path / "shop.py").write_text(SOURCE.format(1000))
    main(command)
    results, metadata = untrained.read_json("results.json"), untrained.metadata("agents/agent")
    figures = results["rewards"]["hgru4rec+agent"]
    assert figures["name"] == "shop.popular" and figures["low"] > 0
    assert "trained for the reward shop.popular" in capsys.readouterr().out
    assert "<code>shop.popular</code>" in (untrained.path / "report.html").read_text()
    best = max(metadata["history"], key=lambda row: row[REWARD_METRIC])
    assert metadata["best_epoch"] == best["epoch"] > 0 and metadata["choice"] == REWARD_METRIC

    del sys.modules["shop"]
    (tmp_path / "shop.py").write_text(SOURCE.format(999))
    main(["evaluate", "run"])
    run = hgru_gym.Run("run")
    assert run.recommender("cpu").recommend("user-1") and len(run.results())
    assert run.read_json("results.json")["rewards"] == results["rewards"]
    run.update(new_log(), "later", accelerator="cpu")
    assert "imports no reward function" in capsys.readouterr().out
    assert Run("later").digest("agents/agent") == run.digest("agents/agent")
    assert "shop" not in sys.modules
    assert main(command)
    assert "same name that returned other values" in capsys.readouterr().err
    del sys.modules["shop"]


@pytest.mark.parametrize("as_dataclass", [False, True])
def test_train_takes_a_function_and_keeps_the_best_by_it(untrained, as_dataclass):
    def misses(outcome):
        return ~outcome.hit

    agent = replace(BOOST.agent, env=EnvSettings(reward=misses))
    agent = agent if as_dataclass else vars(agent) | {"env": {"reward": misses}}
    options = {"data": BOOST.data, "model": BOOST.model, "accelerator": "cpu", "quiet": True}
    run = hgru_gym.train(untrained.path, untrained.path, agent=agent, **options)
    metadata = run.metadata("agents/agent")
    first, kept = metadata["history"][0], metadata["history"][metadata["best_epoch"]]
    assert kept[REWARD_METRIC] == pytest.approx(1 - kept["valid/recall@5"], abs=1e-6)
    assert kept[REWARD_METRIC] > first[REWARD_METRIC] and kept[CHOICE_METRIC] < first[CHOICE_METRIC]
    assert run.read_json("config.json")["agent"]["env"]["reward"].endswith(".misses")


def test_a_checkpoint_refuses_another_function_of_its_name(untrained):
    def module(worth):
        def reward(outcome):
            if worth == 1 and len(made.history) == 3:
                raise KeyboardInterrupt
            return worth * outcome.hit

        made = DDPGModule(str(untrained.path), replace(BOOST.agent, env=EnvSettings(reward=reward)))
        return made

    with pytest.raises((KeyboardInterrupt, SystemExit)):
        QUIET.fit(module(1))
    with pytest.raises(InputError, match=r"checkpoint of agent .* returned other values"):
        QUIET.fit(module(2))


def test_a_log_without_values_is_refused_before_any_training(boost_run, tmp_path):
    agent = {"env": {"reward": "value"}}
    with pytest.raises(InputError, match=r"no values.*value_column"):
        hgru_gym.train(boost_run.path, tmp_path / "new", data=BOOST.data, agent=agent, quiet=True)
    assert not (tmp_path / "new" / "models").exists()


def test_a_search_goes_by_the_reward_and_refuses_another_function(boost_run, tmp_path):
    def search(worth):
        env = EnvSettings(reward=lambda outcome: worth * outcome.hit)
        settings = replace(BOOST, agent=replace(BOOST.agent, env=env, epochs=2, steps=512))
        return tune(boost_run.path, tmp_path, settings, target="agent", trials=1, fitter=QUIET)

    result = search(1000)
    assert result.best.value > 100 and REWARD_METRIC in result.describe()
    with pytest.raises(InputError, match="reward_digest"):
        search(2000)
