"""`hgru simulate`."""

from collections.abc import Sequence
from dataclasses import fields
from typing import cast

from hgru_gym._support.files import require_unused
from hgru_gym.agents.normalizer import RewardNormalizer
from hgru_gym.envs.rewards import require_usable
from hgru_gym.errors import require
from hgru_gym.evaluation.simulated import digests, read_simulation, update_simulation
from hgru_gym.report.outputs import write_outputs
from hgru_gym.runs import Run
from hgru_gym.runs.claim import locked
from hgru_gym.runs.ownership import SIMULATION
from hgru_gym.runs.settings import differences
from hgru_gym.simulation.experiment import (
    ExperimentSettings,
    compare_policies,
    simulation_table,
    twin_agents,
)
from lightning_modules.cli.parsing import add_fitter_flags, add_show_ids_flag, fitter_of, new_parser
from lightning_modules.modules.agent import DDPGModule
from lightning_modules.tracking import Tracker


def main(command: str, arguments: Sequence[str]) -> None:
    """Train and store the two agents, compare them with the controls, and update the report."""
    parser = new_parser(command)
    parser.add_argument("run", help="The run folder. It gets two agents, and simulation.json.")
    add_fitter_flags(parser)
    add_show_ids_flag(parser)
    parser.add_argument("--wandb", action="store_true", help="Send curves to Weights & Biases.")
    parser.add_class_arguments(ExperimentSettings)
    options = parser.parse_args(arguments)
    given = {field.name: options[field.name] for field in fields(ExperimentSettings)}
    settings = ExperimentSettings(**given)
    run = Run(options.run)
    fitter = fitter_of(options)
    run.require_held_out()
    run.require_finished()
    settings = settings.for_run(run)
    require_usable(str(settings.reward), run.log)
    tracker = Tracker()
    if options.wandb:
        from lightning_modules.tracking.wandb_tracker import WandbTracker

        tracker = WandbTracker(options.run, options.quiet)

    with locked(run.path):
        require_unused(run.path / SIMULATION)
        # Modules that are given the `Run` itself share its loaded log.
        modules = [
            DDPGModule(cast(str, run), agent, name, settings.seed)
            for name, agent in twin_agents(run, settings).items()
        ]
        # The twins have one reward, which is measured once.
        normalizer = RewardNormalizer.of(modules[0].settings.env, run.log, fitter.device)
        for module in modules:
            module.normalizer = normalizer
        for module in list(filter(_needs_training, modules)):
            with tracker.stage(module) as loggers:
                fitter.fit(module, loggers)
            trained = read_simulation(run).get("trained", {})
            update_simulation(run, trained=trained | digests(run, [f"agents/{module.name}"]))
        results = compare_policies(run, settings, fitter.device, fitter.say)
        update_simulation(run, **results)
        if (run.path / "results.json").exists():
            write_outputs(run, options.show_ids)
    print(*simulation_table(results), sep="\n")


def _needs_training(module: DDPGModule) -> bool:
    """Return whether to train an agent, and let it replace one that this command stored before."""
    run = module.run
    name = f"agents/{module.name}"
    if not run.has(name):
        return True
    settings = module.settings
    wanted = {
        "seed": module.seed,
        "settings": settings,
        "cut_short": False,
        "reward": module.normalizer.digest,
        "base_digest": settings.base and run.digest(f"agents/{settings.base}"),
    }
    if (difference := next(differences(run.metadata(name), wanted), None)) is None:
        return False
    require(
        read_simulation(run).get("trained", {}).get(name) == run.digest(name),
        f"{run.file(name)} has {difference}, and `hgru simulate` did not make it: delete it, or "
        "move it out of the run.",
    )
    module.replaces = True
    return True
