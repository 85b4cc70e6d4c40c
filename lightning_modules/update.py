"""Going on from a run: take in a new log, and fit the served model on all that there is."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from hgru_gym._support.threads import sharing_cores
from hgru_gym.agent.settings import AgentSettings
from hgru_gym.agent.stored import served
from hgru_gym.data.log import NO_TIMES
from hgru_gym.data.settings import DataSettings
from hgru_gym.envs.rewards import REWARDS
from hgru_gym.errors import require
from hgru_gym.recommender.states import store_states
from hgru_gym.runs import Run
from hgru_gym.runs.claim import claimed, free_folder
from hgru_gym.runs.methods import AGENT, ENVIRONMENT, FINAL
from hgru_gym.runs.settings import parse_settings
from hgru_gym.runs.update import carry_over, copy_config, prepare_update, require_apart
from lightning_modules.fitting.fitter import Fitter
from lightning_modules.fitting.isolation import isolated_from_host
from lightning_modules.stages.agent_module import DDPGModule
from lightning_modules.stages.update_module import UpdateModule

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
    fitter: Fitter | None = None,
    overwrite: bool = False,
) -> str:
    """What `hgru update` does. It only reads `run`. Returns a summary for people.

    Args:
        run: The run to go on from.
        source: The new log's path or frame, or None.
        out: The new run folder.
        data: How to read `source`. By default, as the run's log was.
        items: A catalogue's path or frame, which replaces the run's.
        fitter: Where to train.
        overwrite: Replace a run that is in `out`.
    """
    fitter, out = fitter or Fitter(), free_folder(out)
    final, agent = f"models/{FINAL}", f"agents/{AGENT}"
    require_apart(run, out)
    require(run.log.event_times is not None, NO_TIMES)
    run.require_finished()
    run.require(final)
    require(
        served(run).base == FINAL,
        f"{run} serves {served(run)}, whose agent reads that model's states and can act on no "
        "other: make a new run from the whole log, or use the preset boost or memory.",
    )
    start = run.load_model(FINAL, "cpu")
    update = prepare_update(run, start.n_items, source, data or run.data_settings, items)
    with claimed(out, update.prepared, overwrite) as updated, sharing_cores():
        fitter.say(update.prepared.describe())
        copy_config(run, updated)
        carry_over(run, updated, f"models/{ENVIRONMENT}")
        held_back = update.renews_agent and _has_own_reward(run)
        if held_back or not update.renews_agent:
            carry_over(run, updated, agent)
        elif not updated.has(agent):
            settings = parse_settings(AgentSettings, run.facts(agent)["settings"])
            settings = replace(settings, cuda_graphs=None)  # this may be another machine
            fitter.fit(DDPGModule(str(updated.path), settings, seed=run.facts(agent)["seed"]))
        # The final model comes last: it marks the update as finished.
        if not (update.unlearnt.any() and start.network.settings.trains):
            carry_over(run, updated, final)
        elif not updated.has(final):
            module = UpdateModule(str(updated.path), run, start.network.settings, update.unlearnt)
            fitter.fit(module)
        store_states(updated, fitter.device)
    fitted = "fitted on" if start.network.settings.trains else "with the same weights, and knows"
    return (
        f"{updated} serves {served(updated)}, {fitted} all that it holds: "
        f"{len(updated.log.items):,} events of {updated.log.n_users:,} users. Nothing is held out, "
        "so it has no test results."
    ) + _HELD_BACK * held_back


def _has_own_reward(run: Run) -> bool:
    """Such an agent stays as it is: nothing is imported on a run folder's word."""
    return run.facts(f"agents/{AGENT}")["settings"]["env"]["reward"] not in REWARDS
