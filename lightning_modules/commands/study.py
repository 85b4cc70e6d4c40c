"""`hgru study`."""

from collections.abc import Sequence

from jsonargparse import ArgumentParser

from hgru_gym.agent.settings import AgentSettings
from lightning_modules.commands.parsing import parse_run
from lightning_modules.commands.run import (
    add_method_flags,
    add_wandb_flag,
    chosen_methods,
    chosen_tracker,
)
from lightning_modules.presets import thesis_agent


def _add_flags(parser: ArgumentParser) -> None:
    add_method_flags(parser)
    add_wandb_flag(parser)
    parser.add_argument("--seeds", type=int, default=5, help="How many seeds, from --seed on.")
    parser.add_argument("--no-ablations", action="store_true", help="Leave out Table 5's agents.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the runs of these seeds.")
    parser.add_argument("--thesis", type=AgentSettings, default=thesis_agent("noise"))


def main(command: str, arguments: Sequence[str]) -> None:
    options, settings = parse_run(command, arguments, _add_flags)

    from hgru_gym.evaluation.results import results_table
    from lightning_modules.study import run_study
    from lightning_modules.training import Fitter

    results = run_study(
        options.log,
        options.out,
        settings,
        seeds=options.seeds,
        thesis=options.thesis,
        ablations=not options.no_ablations,
        methods=chosen_methods(options),
        fitter=Fitter(options.accelerator, progress=not options.quiet),
        tracker=chosen_tracker(options),
        overwrite=options.overwrite,
    )
    log = " on the synthetic demo log" * (options.log is None)
    print(f"\nTest results{log}, the mean of {options.seeds} seeds, in {options.out}:")
    print(results_table(results))
