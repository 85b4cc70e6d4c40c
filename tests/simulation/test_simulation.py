"""`hgru simulate`, on made-up logs whose truth is known."""

import shutil
from dataclasses import replace

import gymnasium as gym
import numpy as np
import polars as pl
import pytest

from hgru_gym._support.files import INVENTORY
from hgru_gym.envs.simulator.dynamics import Simulation
from hgru_gym.envs.simulator.settings import SimSettings
from hgru_gym.envs.simulator.world import World, habits_of
from hgru_gym.model.trace import Trace
from hgru_gym.runs import Run
from hgru_gym.runs.ownership import own_files
from hgru_gym.simulation import trial
from hgru_gym.simulation.calibration import calibrate
from hgru_gym.simulation.comparing import compare_policies, neutral_policy, planner_policy, play
from hgru_gym.simulation.settings import SimulationSettings
from hgru_gym.simulation.training import choose_liking, train_planner
from lightning_modules.cli import main
from lightning_modules.pipeline import run_pipeline
from lightning_modules.simulate import run_simulation
from tests.support import BOOST, QUIET

TRAP = "trap"
SMALL = ["--steps=4096", "--episodes=300", "--other_pulls=[1]", "--quiet", "--accelerator=cpu"]


def shop(trap_ends, users=300, seed=0):
    """Users drift along a ring of items, and often take one more. It may end the session."""
    rng, rows = np.random.default_rng(seed), []
    for session in range(users * 6):
        place, user = rng.integers(60), rng.integers(users)
        for step in range(200):
            place = (place + rng.integers(1, 21)) % 60
            trapped = step > 0 and rng.random() < 0.12
            rows.append(
                (f"u{user}", TRAP if trapped else f"i{place}", 10**9 + session * 10**4 + step)
            )
            if step and ((trapped and trap_ends) or rng.random() < (0.03 if trap_ends else 0.14)):
                break
    return pl.DataFrame(rows, schema=["user", "item", "time"], orient="row")


def agents_on(log, folder, reward):
    settings = replace(BOOST, model=replace(BOOST.model, hidden_size=24))
    run_pipeline(
        log,
        folder,
        replace(settings, agent=replace(BOOST.agent, epochs=1, steps=256)),
        fitter=QUIET,
    )
    run, env = Run(folder), SimSettings(reward=reward)
    own, user = (
        Trace(run.load_model(name, "cpu"), run.log) for name in ("environment", "hgru4rec")
    )
    habits = habits_of(run, "hgru4rec", user)
    train, test = (
        World.of(own, user, habits, run.log.sessions(x), False) for x in ("agent", "test")
    )
    myopic, agent = (train_planner(train, env, gamma, 80_000, 0) for gamma in (0.0, 0.97))
    choose_liking(agent, train, env, 1000, 10**6)
    policies = {"myopic": planner_policy(myopic), "agent": planner_policy(agent)}
    policies["neutral"] = neutral_policy
    return test, env, policies


@pytest.mark.parametrize("reward", ["events", "clicks"])
def test_looking_ahead_avoids_a_trap(tmp_path, reward):
    world, env, policies = agents_on(shop(trap_ends=True), tmp_path, reward)
    trap = world.log.item_ids.index(TRAP)
    shown = {
        name: (play(Simulation.started(world, env, 500, 0), policy)[1].slate == trap).any(1)
        for name, policy in policies.items()
    }
    assert shown["myopic"].float().mean() > 0.9
    assert shown["agent"].float().mean() < 0.1
    results = compare_policies(world, env, policies, 2000, 0)
    assert results["lead"][reward]["low"] > 0.5
    assert results["policies"]["myopic"]["events"]["gain"] < 0.1


def test_where_sessions_end_at_random_neither_gains(tmp_path):
    world, env, policies = agents_on(shop(trap_ends=False), tmp_path, "events")
    results = compare_policies(world, env, policies, 2000, 0)
    for name in ("myopic", "agent"):
        gain = results["policies"][name]["events"]
        assert gain["low"] <= 0 <= gain["high"] and abs(gain["gain"]) < 0.01
    assert results["lead"]["clicks"]["gain"] > -0.03  # nor does it give up clicks for noise
    figures = calibrate(world, 2000, 0)
    assert figures["session_length"]["simulated"] == pytest.approx(1 + 1 / 0.14, rel=0.1)
    assert figures["repeats"]["simulated"] == pytest.approx(figures["repeats"]["log"], abs=0.05)


@pytest.fixture(scope="module")
def simulated(boost_run, tmp_path_factory):
    path = shutil.copytree(boost_run.path, tmp_path_factory.mktemp("simulated") / "run")
    assert main(["simulate", str(path), *SMALL]) == 0
    return Run(path)


def test_the_command_writes_its_figures_and_says_that_they_are_simulated(simulated, boost_run):
    results = simulated.read_json("simulation.json")
    for scenario in (results, results["second_user"], results["other_pulls"]["1"]):
        assert list(scenario["policies"]) == ["neutral", "myopic", "agent"]
        neutral, agent = (scenario["policies"][name]["clicks"] for name in ("neutral", "agent"))
        assert agent["gain"] == pytest.approx(agent["mean"] / neutral["mean"] - 1)
        assert agent["low"] <= agent["gain"] <= agent["high"] and neutral["gain"] == 0
    assert results["other_pulls"]["1"]["policies"]["agent"]["events"]["gain"] == 0
    assert results["second_user"]["policies"] != results["policies"]
    log = simulated.log
    length = results["calibration"]["session_length"]
    assert length["log"] == pytest.approx(log.session_lengths[log.session_lengths > 1].mean())
    assert length["simulated"] == pytest.approx(length["log"], rel=0.15)
    assert "Every gain in this section is simulated" in (simulated.path / "report.html").read_text()
    assert main(["evaluate", str(simulated.path)]) == 0
    assert (
        simulated.read_json("results.json")["test"] == boost_run.read_json("results.json")["test"]
    )
    assert gym.make("HGRU4REC-Sim-v0", run=simulated.path, user="second-user").reset()[0].any()


@pytest.mark.parametrize("stage", ["habits_of", "train_planner", "compare_policies"])
def test_a_killed_simulation_goes_on_to_the_same_result(
    simulated, boost_run, tmp_path, monkeypatch, stage
):
    path, real = shutil.copytree(boost_run.path, tmp_path / "run"), getattr(trial, stage)

    def killed(*arguments, **options):
        real(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(trial, stage, killed)
        assert main(["simulate", str(path), *SMALL]) == 130
    assert not (path / "simulation.json").exists()
    assert main(["simulate", str(path), *SMALL]) == 0
    assert Run(path).read_json("simulation.json") == simulated.read_json("simulation.json")


def test_a_copy_with_no_inventory_knows_what_a_simulation_wrote(simulated, tmp_path):
    path = shutil.copytree(simulated.path, tmp_path / "run", ignore=lambda *_: [INVENTORY])
    written = {name for name in own_files(simulated.path) if (path / name).exists()}
    assert {"simulation.json", "users/hgru4rec.safetensors"} <= written <= own_files(path)
    (path / "simulation.json").write_text("{}")
    assert "simulation.json" not in own_files(path)


def test_a_function_as_the_reward_is_stored_by_its_name(simulated, tmp_path):
    run = Run(shutil.copytree(simulated.path, tmp_path / "run"))
    small = {"other_pulls": (), "steps": 1, "episodes": 50}
    run_simulation(run, SimulationSettings(reward=lambda x: 2 * x.hit, **small), fitter=QUIET)
    results = run.read_json("simulation.json")
    name, neutral = results["settings"]["reward"], results["policies"]["neutral"]
    assert name.endswith("<lambda>") and neutral[name]["mean"] == 2 * neutral["clicks"]["mean"] > 0


def test_a_folder_of_seeds_is_told_from_a_run(tmp_path, capsys):
    (tmp_path / "study.json").write_text("{}")
    assert main(["simulate", str(tmp_path)]) == 1
    assert "give one of its seed-N folders" in capsys.readouterr().err


def test_results_of_other_models_are_not_shown(simulated, tmp_path):
    run = Run(shutil.copytree(simulated.path, tmp_path / "run"))
    assert trial.stored_trial(run)
    arrays, facts = run.load("models/hgru4rec")
    run.save("models/hgru4rec", arrays | {"items": arrays["items"] * 2}, facts)
    assert trial.stored_trial(run) is None


def test_a_users_own_file_and_a_bad_reward_are_refused_before_any_work(boost_run, tmp_path, capsys):
    path = shutil.copytree(boost_run.path, tmp_path / "run")
    assert main(["simulate", str(path), "--reward=value"]) == 1
    assert "has no values" in capsys.readouterr().err
    (path / "simulation.json").write_text("mine")
    assert main(["simulate", str(path)]) == 1
    assert (path / "simulation.json").read_text() == "mine"
    assert not Run(path).has("models/second-user")


@pytest.mark.parametrize(
    ("length", "loss", "notices"),
    [(10.9, 0.3, []), (11.2, 0.3, ["+12%"]), (8.0, 0.4, ["-20%", "Nothing but the step"])],
)
def test_a_poor_fit_and_ends_that_nothing_steers_are_named(length, loss, notices):
    results = {"calibration": {"session_length": {"log": 10.0, "simulated": length}}}
    found = trial._notices(results | {"end_log_loss": {"step_alone": 0.4, "fitted": loss}})
    assert all(part in text for part, text in zip(notices, found, strict=True))
