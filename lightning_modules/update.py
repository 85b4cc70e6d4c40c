"""Updating a run: add a new log, and warm-start the served model on all events."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from hgru_gym._support.files import write_json
from hgru_gym.agents.settings import AgentSettings
from hgru_gym.agents.stored import served
from hgru_gym.data.log import NO_TIMES
from hgru_gym.data.settings import DataSettings
from hgru_gym.envs.rewards import REWARDS
from hgru_gym.errors import require
from hgru_gym.recommender.states import store_states
from hgru_gym.runs import Run
from hgru_gym.runs.claim import claimed, free_folder
from hgru_gym.runs.methods import AGENT, ENVIRONMENT, FINAL
from hgru_gym.runs.ownership import own_files
from hgru_gym.runs.settings import parse_settings
from hgru_gym.runs.update import prepare_update
from lightning_modules.fitter import Fitter
from lightning_modules.isolation import isolated_from_host
from lightning_modules.modules.agent import DDPGModule
from lightning_modules.modules.update import UpdateModule

_FINAL_MODEL = f"models/{FINAL}"
_AGENT = f"agents/{AGENT}"
_HELD_BACK = (
    " Its agent is due to be trained again, but an update imports no reward function: make a new "
    "run from the whole log for that."
)


@isolated_from_host()
def run_update(
    run: Run,
    source: Any,
    out: str | Path,
    data: DataSettings | None = None,
    *,
    items: Any = None,
    fitter: Fitter = Fitter(),
    overwrite: bool = False,
) -> str:
    """Make an updated run as `hgru update` does, and return a summary. `run` is only read.

    Args:
        run: The run to start from.
        source: The new log's path or frame, or None.
        out: The new run folder.
        data: How to read `source`. By default, as the run's log was.
        items: A catalogue's path or frame, which replaces the run's.
        fitter: Where to train.
        overwrite: Replace a run that is in `out`.
    """
    out = free_folder(out)
    require(
        not out.resolve().is_relative_to(run.path),
        f"An update leaves {run.path} as it is: give a folder outside it as --out.",
    )
    require(run.log.event_times is not None, NO_TIMES)
    run.require_finished()
    run.require(_FINAL_MODEL)
    require(
        served(run).base == FINAL,
        f"{run} serves {served(run)}, whose agent reads that model's states and can act on no "
        "other: make a new run from the whole log, or use the preset boost or memory.",
    )
    start = run.load_model(FINAL, "cpu")
    model_settings = start.network.settings
    update = prepare_update(run, start.n_items, source, data or run.data_settings, items)
    agent = run.current_metadata(_AGENT)
    # Loading a run imports no reward function, so an agent that has one stays as it is.
    held_back = update.renews_agent and agent["settings"]["env"]["reward"] not in REWARDS
    with claimed(out, update.prepared, overwrite) as updated:
        fitter.say(update.prepared.describe())
        if "config.json" in own_files(run.path) and (run.path / "config.json").exists():
            write_json(out / "config.json", run.read_json("config.json"))
        _copy_weights(run, updated, f"models/{ENVIRONMENT}")
        if held_back or not update.renews_agent:
            _copy_weights(run, updated, _AGENT)
        elif not updated.has(_AGENT):
            settings = parse_settings(AgentSettings, agent["settings"])
            settings = replace(settings, cuda_graphs=None)  # this may be another machine
            fitter.fit(DDPGModule(str(out), settings, seed=agent["seed"]))
        # The final model comes last: it marks the update as finished.
        if not (update.unlearnt.any() and model_settings.trains):
            _copy_weights(run, updated, _FINAL_MODEL)
        elif not updated.has(_FINAL_MODEL):
            fitter.fit(UpdateModule(str(out), run, model_settings, update.unlearnt))
        store_states(updated, fitter.device)
    fitted = "fitted on" if model_settings.trains else "with the same weights, and knows"
    return (
        f"{updated} serves {served(updated)}, {fitted} all that it holds: "
        f"{len(updated.log.items):,} events of {updated.log.n_users:,} users. Nothing is held out, "
        "so it has no test results."
    ) + _HELD_BACK * held_back


def _copy_weights(run: Run, updated: Run, name: str) -> None:
    """Store unchanged weights in the updated run, under its catalogue."""
    if run.has(name) and not updated.has(name):
        updated.save(name, *run.load(name))
