"""`hgru run` and `hgru study`."""

from collections.abc import Sequence
from functools import partial

from jsonargparse import ArgumentParser

from hgru_gym.agents.settings import AgentSettings
from lightning_modules.cli.parsing import add_show_ids_flag, fitter_of, parse_run
from lightning_modules.presets import STUDY_SEEDS, thesis_agent


def _add_flags(command: str, parser: ArgumentParser) -> None:
    parser.add_argument(
        "--seeds",
        type=int if command == "study" else int | None,
        default=STUDY_SEEDS if command == "study" else None,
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
    if command == "study":
        parser.add_argument("--no-ablations", action="store_true", help="Skip Table 5's agents.")
        parser.add_argument("--thesis", type=AgentSettings, default=thesis_agent("noise"))


def main(command: str, arguments: Sequence[str]) -> None:
    options, settings = parse_run(command, arguments, partial(_add_flags, command))

    from hgru_gym.evaluation.results import results_table
    from lightning_modules.pipeline import OPTIONAL_METHODS, run_pipeline
    from lightning_modules.study import run_seeds, run_study

    tracker = None
    if options.wandb or options.wandb_run_folder:
        from lightning_modules.tracking.wandb_tracker import WandbTracker

        tracker = WandbTracker(options.out, options.quiet, options.wandb_run_folder)
    job = partial(run_pipeline)
    if command == "study":
        ablations = not options.no_ablations
        job = partial(run_study, seeds=options.seeds, thesis=options.thesis, ablations=ablations)
    elif options.seeds is not None:
        job = partial(run_seeds, seeds=options.seeds)
    results = job(
        options.log,
        options.out,
        settings,
        items=options["items"],
        methods=OPTIONAL_METHODS if options.all_methods else options.methods,
        fitter=fitter_of(options),
        tracker=tracker,
        overwrite=options.overwrite,
        show_ids=options.show_ids,
    )
    log = " on the synthetic demo log" * (options.log is None)
    seeds = f", the mean of {options.seeds} seeds" * (options.seeds not in (None, 1))
    print(f"\nTest results{log}{seeds}, in {options.out}:\n{results_table(results)}")
