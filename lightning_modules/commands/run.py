"""`hgru run`."""

from collections.abc import Sequence

from jsonargparse import ArgumentParser, Namespace

from lightning_modules.commands.parsing import parse_run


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


def _add_flags(parser: ArgumentParser) -> None:
    add_method_flags(parser)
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
        overwrite=options.overwrite,
    )
    print(
        f"\nTest results{' on the synthetic demo log' * (options.log is None)}, in {options.out}:"
    )
    print(results_table(results))
