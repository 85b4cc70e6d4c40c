"""What `hgru simulate` does: train a second user, hold the trial, and add it to the report."""

from dataclasses import replace
from typing import Any

from hgru_gym._support.files import require_unused, write_json
from hgru_gym._support.threads import sharing_cores
from hgru_gym.data.log import NO_TIMES
from hgru_gym.envs.rewards import require_usable
from hgru_gym.errors import require
from hgru_gym.model.backbone import backbone_class
from hgru_gym.model.settings import ModelSettings
from hgru_gym.report.outputs import write_outputs
from hgru_gym.runs import Run
from hgru_gym.runs.claim import locked
from hgru_gym.runs.methods import ENVIRONMENT, FINAL, SECOND_USER
from hgru_gym.runs.ownership import SIMULATION
from hgru_gym.runs.settings import parse_settings
from hgru_gym.simulation.settings import SimulationSettings
from hgru_gym.simulation.trial import run_trial
from lightning_modules.fitting.fitter import Fitter
from lightning_modules.stages.model_module import HGRU4RECModule

# At most, as it has to be another plausible user, and not the best.
_SECOND_EPOCHS, _SECOND_EVENTS = 4, 1_500_000


def run_simulation(
    run: Run,
    settings: SimulationSettings | None = None,
    *,
    fitter: Fitter | None = None,
    show_ids: bool = False,
) -> dict[str, Any]:
    """Returns `simulation.json`. The users are stored in the run, and reused.

    Args:
        run: A finished run.
        settings: What is assumed, and how much is trained and played.
        fitter: Where to train.
        show_ids: As for `run_pipeline`.
    """
    settings, fitter = settings or SimulationSettings(), fitter or Fitter()
    run.require_held_out()
    run.require_finished()
    run.require(f"models/{FINAL}")
    require(not settings.signals or run.log.event_times is not None, NO_TIMES)
    require_usable(settings.reward, run.log)

    with locked(run.path), sharing_cores():
        require_unused(run.path / SIMULATION)
        if not run.has(f"models/{SECOND_USER}"):
            _train_second_user(run, fitter)
        results = run_trial(run, settings, fitter.device, fitter.say)
        write_json(run.path / SIMULATION, results)
        if (run.path / "results.json").exists():
            write_outputs(run, show_ids)
    return results


def _train_second_user(run: Run, fitter: Fitter) -> None:
    """The run's kind of model, on the same sessions, from other random weights."""
    facts = run.facts(f"models/{ENVIRONMENT}")
    settings = parse_settings(ModelSettings, facts["settings"])
    backbone_class(settings)  # training allows the class that it is given, and a run names this one
    epochs = facts["best_epoch"] if settings.weights is None else _SECOND_EPOCHS
    epochs = min(epochs, _SECOND_EPOCHS, -(-_SECOND_EVENTS // len(run.log.items)))
    settings = replace(settings, epochs=epochs, weights=None, fine_tune=False)
    seed = facts["seed"] + 1
    fitter.fit(HGRU4RECModule(str(run.path), settings, "train", SECOND_USER, seed))
