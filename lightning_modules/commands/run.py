"""`hgru run` and `hgru study`."""

from collections.abc import Callable, Sequence
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from lightning_modules.commands.parsing import add_show_ids_flag, fitter_of, parse_run


def _add_run_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--seeds",
        type=int | None,
        help="Make this many runs, from --seed on, in OUT/seed-N, and report them together.",
    )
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


def _add_study_flags(parser: ArgumentParser) -> None:
    from hgru_gym.agent.settings import AgentSettings
    from lightning_modules.presets import STUDY_SEEDS, thesis_agent

    _add_run_flags(parser)
    parser.set_defaults(seeds=STUDY_SEEDS)
    parser.add_argument("--no-ablations", action="store_true", help="Leave out Table 5's agents.")
    parser.add_argument("--thesis", type=AgentSettings, default=thesis_agent("noise"))


def _pipeline_arguments(options: Namespace) -> dict[str, Any]:
    """What those flags say, for `run_pipeline`."""
    from lightning_modules.pipeline import OPTIONAL_METHODS

    tracker = None
    if options.wandb or options.wandb_run_folder:
        from lightning_modules.tracking.wandb_tracker import WandbTracker

        tracker = WandbTracker(options.out, options.quiet, options.wandb_run_folder)
    return {
        "items": options["items"],
        "methods": OPTIONAL_METHODS if options.all_methods else options.methods,
        "fitter": fitter_of(options),
        "tracker": tracker,
        "overwrite": options.overwrite,
        "show_ids": options.show_ids,
    }


def main(command: str, arguments: Sequence[str]) -> None:
    is_study = command == "study"
    options, settings = parse_run(
        command, arguments, _add_study_flags if is_study else _add_run_flags
    )

    from hgru_gym.evaluation.results import results_table
    from lightning_modules.pipeline import run_pipeline
    from lightning_modules.study import run_seeds, run_study

    job: Callable[..., dict[str, Any]] = run_pipeline
    given = _pipeline_arguments(options)
    if options.seeds is not None:
        job, given["seeds"] = run_seeds, options.seeds
    if is_study:
        job, given["thesis"], given["ablations"] = (
            run_study,
            options.thesis,
            not options.no_ablations,
        )
    results = job(options.log, options.out, settings, **given)
    log = " on the synthetic demo log" * (options.log is None)
    seeds = f", the mean of {len(results['seeds'])} seeds" if "seeds" in results else ""
    print(f"\nTest results{log}{seeds}, in {options.out}:\n{results_table(results)}")
