"""`hgru run`."""

from collections.abc import Sequence
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from lightning_modules.commands.parsing import add_show_ids_flag, parse_run


def add_pipeline_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--all-methods",
        action="store_true",
        help="Add the controls, GRU4Rec and the baselines that are tuned on `valid`.",
    )
    parser.add_argument("--methods", nargs="+", default=[], help="Add only these of them.")
    parser.add_argument(
        "--wandb",
        action="store_true",
        help="Send curves and results to Weights & Biases. They hold no id and no event.",
    )
    parser.add_argument(
        "--wandb-run-folder",
        action="store_true",
        help="As --wandb, and send the run folder too, with your users' ids and events.",
    )
    add_show_ids_flag(parser)
    parser.add_argument(
        "--overwrite", action="store_true", help="Replace the runs in --out that this would write."
    )


def pipeline_arguments(options: Namespace) -> dict[str, Any]:
    """What those flags say, for `run_pipeline` and `run_study`."""
    from lightning_modules.fitting.fitter import Fitter
    from lightning_modules.pipeline import OPTIONAL_METHODS

    tracker = None
    if options.wandb or options.wandb_run_folder:
        from lightning_modules.tracking.wandb_tracker import WandbTracker

        tracker = WandbTracker(options.out, options.quiet, options.wandb_run_folder)
    return {
        "items": options["items"],
        "methods": OPTIONAL_METHODS if options.all_methods else options.methods,
        "fitter": Fitter(options.accelerator, progress=not options.quiet),
        "tracker": tracker,
        "overwrite": options.overwrite,
        "show_ids": options.show_ids,
    }


def print_results(results: dict[str, Any], options: Namespace, remark: str = "") -> None:
    from hgru_gym.evaluation.results import results_table

    log = " on the synthetic demo log" * (options.log is None)
    print(f"\nTest results{log}{remark}, in {options.out}:\n{results_table(results)}")


def main(command: str, arguments: Sequence[str]) -> None:
    options, settings = parse_run(command, arguments, add_pipeline_flags)

    from lightning_modules.pipeline import run_pipeline

    results = run_pipeline(options.log, options.out, settings, **pipeline_arguments(options))
    print_results(results, options)
