"""`simulation.json`: the users checked against the log, and three policies compared on them."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from hgru_gym._support.seeding import derive_seed
from hgru_gym.envs.simulator.world import World, habits_of
from hgru_gym.model.trace import Trace
from hgru_gym.runs import Run
from hgru_gym.runs.methods import ENVIRONMENT, FINAL, SECOND_USER
from hgru_gym.runs.ownership import SIMULATION
from hgru_gym.simulation.calibration import calibrate
from hgru_gym.simulation.comparing import (
    AGENT,
    MYOPIC,
    NEUTRAL,
    Policy,
    compare_policies,
    neutral_policy,
    planner_policy,
)
from hgru_gym.simulation.settings import SimulationSettings
from hgru_gym.simulation.training import choose_liking, train_planner

_MODELS = (ENVIRONMENT, FINAL, SECOND_USER)
_CALIBRATED_SESSIONS, _VALID_EPISODES = 8000, 2000
_TOLERANCE = 0.1  # of the simulated sessions' length


def run_trial(
    run: Run, settings: SimulationSettings, device: torch.device, say: Callable[[str], None]
) -> dict[str, Any]:
    """Agents train from the `agent` sessions' starts, and are compared from those of `test`."""
    log, env = run.log, settings.env(settings.pull)
    environment = Trace(run.load_model(ENVIRONMENT, device), log)
    training, playing, choosing = (derive_seed(settings.seed, part) >> 1 for part in range(3))
    policies: dict[str, Policy] = {NEUTRAL: neutral_policy}
    results = {}
    everyone = log.with_targets(np.arange(len(log.session_lengths)))
    everyone = np.random.default_rng(0).permutation(everyone)[:_CALIBRATED_SESSIONS]
    for model in (FINAL, SECOND_USER):
        say(f"Fitting and checking the user who chooses as {model} does")
        trace = Trace(run.load_model(model, device), log)
        parts = environment, trace, habits_of(run, model, trace, store=True)
        test = World.of(*parts, log.sessions("test"), settings.signals)
        whole = World.of(*parts, np.sort(everyone), False)
        results[model] = own = {"end_log_loss": run.facts(f"users/{model}")["log_loss"]}
        for key, world in (("calibration", whole), ("calibration_on_test", test)):
            own[key] = calibrate(world, settings.episodes, playing)
        if model == FINAL:
            world = World.of(*parts, log.sessions("agent"), settings.signals)
            for name, gamma in ((MYOPIC, 0.0), (AGENT, settings.gamma)):
                say(f"Training {name}, with a discount of {gamma:g}")
                planner = train_planner(world, env, gamma, settings.steps, training)
                if gamma:
                    valid = World.of(*parts, log.sessions("valid"), settings.signals)
                    choose_liking(
                        planner, valid, env, min(settings.episodes, _VALID_EPISODES), choosing
                    )
                policies[name] = planner_policy(planner)

        def compare(pull: float, test: World = test) -> dict[str, Any]:
            say(f"Comparing the policies at pull {pull:g}")
            return compare_policies(test, settings.env(pull), policies, settings.episodes, playing)

        own |= compare(settings.pull)
        if model == FINAL:
            others = sorted(set(settings.other_pulls) - {settings.pull})
            own["other_pulls"] = {f"{pull:g}": compare(pull) for pull in others}
    about = {"simulated": True, "settings": asdict(settings), "models": _digests(run)}
    about["notices"] = _notices(results[FINAL])
    return about | results[FINAL] | {"second_user": results[SECOND_USER]}


def _notices(results: dict[str, Any]) -> list[str]:
    length, losses, notices = results["calibration"]["session_length"], results["end_log_loss"], []
    if abs(error := length["simulated"] / length["log"] - 1) > _TOLERANCE:
        notices.append(
            f"The user fits badly: their sessions are {error:+.0%} off the log's length. Do not "
            "trust these gains. A model that was trained longer, or on more events, fits better."
        )
    if losses.get("fitted") == losses.get("step_alone"):
        notices.append(
            "Nothing but the step tells when this log's sessions end, so no policy can change "
            "the number of events."
        )
    return notices


def stored_trial(run: Run) -> dict[str, Any] | None:
    """The run's results, unless a model has changed since."""
    if not (
        all(run.has(f"models/{name}") for name in _MODELS) and (run.path / SIMULATION).exists()
    ):
        return None
    results = run.read_json(SIMULATION)
    return results if results.get("models") == _digests(run) else None


def scenarios(results: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each comparison, under its title."""
    pull = f"{results['settings']['pull']:g}"
    others = {f"Pull {other}": one for other, one in results["other_pulls"].items()}
    trained, second = f"Pull {pull}, as in training", f"Pull {pull}, second user"
    return {trained: results, **others, second: results["second_user"]}


def trial_table(results: dict[str, Any]) -> str:
    """The gains in the reward and in clicks or events, and the check, as plain text."""
    reward = results["settings"]["reward"]
    measures = list(dict.fromkeys([reward, "events", "clicks"]))[:2]
    lines = [f"{'Simulated gain over neutral [95%]':<36}" + "".join(f"{m:<28}" for m in measures)]
    for title, scenario in scenarios(results).items():
        rows = {name: scenario["policies"][name] for name in (MYOPIC, AGENT)}
        lines.append(title)
        for name, gains in (rows | {f"{AGENT} less {MYOPIC}": scenario["lead"]}).items():
            lines.append(f"  {name:<34}" + "".join(f"{share_text(gains[m]):<28}" for m in measures))
    lines.append(f"\n{'At pull 1':<20}{'log':>10}{'simulated':>12}")
    for name, both in results["calibration"].items():
        lines.append(f"  {name:<18}{both['log']:>10.3f}{both['simulated']:>12.3f}")
    note = "The log cannot tell `pull`: it is assumed. No real user has met these policies."
    return "\n".join([*map(str.rstrip, lines), *results["notices"], note])


def share_text(gain: dict[str, float | None]) -> str:
    if gain["low"] is None:
        return "none to compare" if gain["gain"] is None else f"{gain['gain']:+.1%}"
    return f"{gain['gain']:+.1%} [{gain['low']:+.1%}, {gain['high']:+.1%}]"


def _digests(run: Run) -> dict[str, str]:
    return {name: run.digest(f"models/{name}") for name in _MODELS}
