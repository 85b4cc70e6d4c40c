"""`hgru run`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jsonargparse import ArgumentParser, Namespace

from lightning_modules.commands.parsing import parse_run

if TYPE_CHECKING:
    from lightning_modules.tracking import Tracker


def add_method_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--all-methods",
        action="store_true",
        help="Add the controls, GRU4Rec and the baselines that are tuned on `valid`.",
    )
    parser.add_argument("--methods", nargs="+", default=[], help="Add only these of them.")


def chosen_methods(options: Namespace) -> Sequence[str]:
    from lightning_modules.scoring import OPTIONAL_METHODS

    return OPTIONAL_METHODS if options.all_methods else options.methods


def add_wandb_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--wandb",
        action="store_true",
        help="Send curves, results and the run folder, with its prepared log, to Weights & Biases.",
    )


def chosen_tracker(options: Namespace) -> "Tracker | None":
    if not options.wandb:
        return None
    from lightning_modules.tracking_wandb import WandbTracker

    return WandbTracker(options.out, options.quiet)


def _add_flags(parser: ArgumentParser) -> None:
    add_method_flags(parser)
    add_wandb_flag(parser)
    parser.add_argument("--overwrite", action="store_true", help="Replace a run that is in --out.")


def main(command: str, arguments: Sequence[str]) -> None:
    options, settings = parse_run(command, arguments, _add_flags)

    from hgru_gym.evaluation.results import results_table
    from lightning_modules.pipeline import run_pipeline
    from lightning_modules.training import Fitter

    results = run_pipeline(
        options.log,
        options.out,
        settings,
        methods=chosen_methods(options),
        fitter=Fitter(options.accelerator, progress=not options.quiet),
        tracker=chosen_tracker(options),
        overwrite=options.overwrite,
    )
    print(
        f"\nTest results{' on the synthetic demo log' * (options.log is None)}, in {options.out}:"
    )
    print(results_table(results))
